"""When to save."""

import math
import signal
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any

from stepwell.checkpoint.retention import check_count
from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1")]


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

    def restart(self) -> None:
        """After a save or a resume."""
        self._since, self._period = time.monotonic(), self._epoch_period()

    def by_progress(self, step: int) -> bool:
        """The same on every rank."""
        by_steps = self.steps is not None and step > 0 and step % self.steps == 0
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


class Signals:
    """Notes SIGTERM and SIGUSR1, so that the run can save between two steps."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("only the main thread can have on_signal; leave it out here")
        self._received: set[int] = set()
        self._earlier: dict[int, Any] = {each: signal.signal(each, self._note) for each in _SIGNALS}

    def take(self) -> set[int]:
        received, self._received = self._received, set()
        return received

    def pass_on(self, received: set[int]) -> None:
        """Call the handlers that were there before. Without one, SIGTERM ends the run."""
        for number in sorted(received):
            if callable(earlier := self._earlier[number]):
                earlier(number, None)
            elif number == signal.SIGTERM:
                raise SystemExit(128 + number)

    def close(self) -> None:
        for number, earlier in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
