"""Where the Trainer's loop stands, beyond its step count."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from stepwell.checkpoint.host import Generators

Batch = TypeVar("Batch")


class Position:
    """Accelerate's loaders make each batch ahead, while they hand over the one before it.

    So if a collator draws random numbers, as to mask tokens, the batch after a checkpoint has drawn
    them already. A resume fetches the last used batch again, with the generators as they were then,
    and only afterwards restores them.
    """

    def __init__(self) -> None:
        self._before_fetch: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None
        self._repeated = 0
        self.is_training: bool | None = None
        """The model's mode, for a trainer that generates with it as it fetches."""
        self.owes_evaluation = False
        """Whether an epoch's last step is over, and the epoch's evaluation is still to come."""

    def state_dict(self) -> dict[str, Any]:
        flags = {"is_training": self.is_training, "owes_evaluation": self.owes_evaluation}
        return {"before_fetch": self._before_fetch, **flags}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_fetch, self.is_training = state["before_fetch"], state["is_training"]
        self.owes_evaluation = state["owes_evaluation"]

    def note_resume(self) -> None:
        self._resumed = Generators().state_dict()

    def restore_generators(self) -> None:
        """Once, to what the resume had made them."""
        if self._resumed is not None:
            Generators().load_state_dict(self._resumed)
            self._resumed = None

    def to_skip(self, used: int) -> int:
        """How many of the `used` batches the loader is to leave out. `fetching` drops the rest."""
        self._repeated = 0 if self._before_fetch is None else min(used, 2)
        return used - self._repeated

    def fetching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if self._repeated and self._before_fetch is not None:
            if self._repeated > 1:
                next(batches, None)
            Generators().load_state_dict(self._before_fetch)
            next(batches, None)
            self._repeated = 0
            self.restore_generators()
        self._before_fetch = Generators().state_dict()
        for batch in batches:
            self.restore_generators()  # before any override draws for this batch
            yield batch
            self._before_fetch = Generators().state_dict()
