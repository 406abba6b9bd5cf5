"""When to save."""

import math
import time
from dataclasses import dataclass

from stepwell.checkpoint.retention import check_count
from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper


@dataclass
class Cadence:
    steps: int | None
    epochs: float | None
    seconds: float | None
    at_end: bool
    stepper: Stepper | None

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_count("every", self.steps)
        for name, value in (("every_epochs", self.epochs), ("every_seconds", self.seconds)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise CheckpointError(f"{name}={value!r} is not a length; give a number above 0")
        if self.epochs and (self.stepper is None or self.stepper.epoch is None):
            raise CheckpointError(
                "saving by epochs needs a Stepper with batches_per_epoch= in the state; add one"
            )
        if self.at_end and self.stepper is None:
            raise CheckpointError("at_end needs a Stepper in the state; add one, or call save()")
        self.restart()

    def restart(self, step: int = 0) -> None:
        """After a save or a resume."""
        self._last_step = step
        self._since, self._period = time.monotonic(), self._epoch_period()

    def by_progress(self, step: int) -> bool:
        """Whether `step` is at a multiple, or has jumped past one. The same on every rank."""
        last, self._last_step = self._last_step, step
        passed = max(0, min(last, step - 1))
        by_steps = self.steps is not None and step // self.steps > passed // self.steps
        ended = self.at_end and self.stepper is not None and self.stepper.done
        return by_steps or ended

    def by_clocks(self) -> bool:
        """Ranks may differ on this, as their clocks and their epochs' lengths do."""
        late = self.seconds is not None and time.monotonic() - self._since >= self.seconds
        return late or self._epoch_period() > self._period

    def _epoch_period(self) -> int:
        if self.epochs is None or self.stepper is None:
            return 0
        return math.floor(round((self.stepper.epoch or 0) / self.epochs, 9))
