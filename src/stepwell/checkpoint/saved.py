"""What every reader of a checkpoint offers, whichever tool wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.stores.manifest import DamagedError
from stepwell.checkpoint.stores.paths import ChangedError, Location
from stepwell.distributed.ranks import ALONE, Ranks
from stepwell.errors import listing

T = TypeVar("T")

Check = Callable[[], object]
"""Reads one file, and raises `DamagedError` if it is not whole."""


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, LazyTensor]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names under which the module knows a tensor that is stored under another."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    frozen: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints of the tensors that were left out."""


class Reader(ABC):
    kind: str

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        """Where to read its files."""
        self.path = folder
        """Its place in the run's folder."""

    @property
    def step(self) -> int | None:
        return None

    @property
    def metrics(self) -> Mapping[str, float | None]:
        """The metrics that the checkpoint was saved with."""
        return {}

    @abstractmethod
    def weights(self) -> Weights:
        """The model's weights, in its own dtypes."""

    def masters(self) -> Mapping[str, LazyTensor]:
        """The full-precision values of those weights that have them."""
        return {}

    def optimizer_states(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each parameter's name or position, and the optimizer's state for it."""
        return iter(())

    @abstractmethod
    def checks(self) -> Sequence[Check]: ...

    def checks_before_loading(self, *, alone: bool) -> Sequence[Check]:
        """The checks that loading does not make by itself. `alone` says that there is one rank."""
        return self.checks()

    def deferring_errors(self) -> AbstractContextManager[None]:
        """In this block, a reader that can do so raises a failed read's error only at the end."""
        return nullcontext()

    def holds(self) -> list[str]:
        """What can be resumed from it."""
        return ["weights"]

    def why_weights_only(self) -> str | None:
        """Why a run cannot go on from this checkpoint, or None if it can."""
        return f"{self.folder} is a {self.kind} checkpoint, of which only the weights are read"

    def files(self) -> list[Location]:
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def damage(self, ranks: Ranks = ALONE, *, to_load: bool = False) -> list[str]:
        """A sentence for each file that is not whole. The ranks share the reading."""

        def share() -> list[str]:
            try:
                alone = ranks.size == 1
                checks = self.checks_before_loading(alone=alone) if to_load else self.checks()
            except DamagedError as damage:
                return [str(damage)]
            own = checks[ranks.rank :: ranks.size]
            return [problem for check in own if (problem := _problem(check))]

        return list(dict.fromkeys(each for found in read_on_each(ranks, share) for each in found))

    def check_placeholders(self) -> None:
        check_placeholders(self.weights().tensors, self.folder)


def read_on_each(ranks: Ranks, read: Callable[[], T]) -> list[T]:
    """`ranks.each`, but all raise the same kind of error, so all go on to the same checkpoint."""
    if ranks.size == 1:
        return [read()]

    def outcome() -> Any:
        try:
            return read()
        except (ChangedError, DamagedError) as error:
            return type(error)(str(error))

    outcomes = ranks.each(outcome)
    for kind in (ChangedError, DamagedError):
        if errors := [each for each in outcomes if isinstance(each, kind)]:
            raise errors[0]
    return outcomes


def check_placeholders(tensors: Mapping[str, LazyTensor], where: Location) -> None:
    """Refuse ZeRO-3's empty placeholders. A few empty buffers are allowed, as models have them."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    if 2 * len(empty) > len(tensors) or any(name.endswith(("weight", "bias")) for name in empty):
        raise DamagedError(
            f"{where} has zero-sized placeholders for {listing(empty)}, as a ZeRO-3 model does "
            "that was saved without gathering; export from the engine's own shards"
        )


def _problem(check: Check) -> str | None:
    try:
        check()
    except DamagedError as damage:
        return str(damage)
    return None
