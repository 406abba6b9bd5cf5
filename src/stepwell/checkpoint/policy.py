"""When to save, and which checkpoints to keep. Nothing here touches a store."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper

Metrics = Mapping[str, float | None]

IS_BEST = "is_best"
"""Not a user's metric: the step of the best checkpoint, from a trainer that picks that itself."""


HALF_AN_HOUR = 1800.0


class Facts(NamedTuple):
    """What retention needs of a manifest."""

    metrics: Metrics
    not_finite: int = 0


@dataclass(frozen=True)
class Best:
    """Which checkpoints `keep_best` keeps, as in `Best("eval_loss", "min")`.

    Args:
        metric: The name of a metric that is given to `save`, `save_if_due` or `log`.
        mode: "min" if a lower value is better, or "max" if a higher one is.
        count: How many of the best checkpoints to keep.
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max"):
            raise CheckpointError(f"mode={self.mode!r} is unknown; use 'min' or 'max'")
        check_count("count", self.count)

    def among(self, checkpoints: Mapping[int, Metrics]) -> list[int]:
        """The `count` best steps, best first. In a tie the earlier step wins.

        A checkpoint that lacks the metric is left out.
        """
        sign = 1 if self.mode == "min" else -1
        values = {step: metrics.get(self.metric) for step, metrics in checkpoints.items()}
        ranked = sorted((sign * value, step) for step, value in values.items() if value is not None)
        return [step for _, step in ranked[: self.count]]


@dataclass(frozen=True)
class Retention:
    """What a run keeps, and what `prune` does. It goes by the committed manifests alone."""

    keep: int | None
    best: Best | None
    every: int | None
    is_total: bool = False
    """As with transformers' `save_total_limit`, `keep` counts the best and other tools' too."""

    def __post_init__(self) -> None:
        for name, value in (("keep", self.keep), ("keep_every", self.every)):
            if value is not None:
                check_count(name, value)
        if not isinstance(self.best, Best | None):
            raise CheckpointError(f"keep_best={self.best!r}; give a stepwell.Best")

    @property
    def keeps_all(self) -> bool:
        return self.every == 1 or (self.keep, self.best, self.every) == (None, None, None)

    def reasons(self, checkpoints: Mapping[int, Facts]) -> dict[int, str | None]:
        """Why each step stays, or None if it may go."""
        steps, reasons = sorted(checkpoints), dict[int, str]()
        metrics = {step: each.metrics for step, each in checkpoints.items()}
        if self.keeps_all:
            return dict.fromkeys(steps, "milestone")
        if self.best and not any(self.best.metric in each for each in metrics.values()):
            reasons = dict.fromkeys(steps, f"none has {self.best.metric} yet, so any may be best")
        if steps:  # a mask of -inf is in every checkpoint, so it is the fewest that count
            reasons[min(reversed(steps), key=lambda s: checkpoints[s].not_finite)] = "last finite"
        for before, step in pairwise([0, *steps]):
            if self.every and (step % self.every == 0 or step // self.every > before // self.every):
                reasons[step] = "milestone"
        picked = max((each.get(IS_BEST) or -1 for each in metrics.values()), default=-1)
        ranked = self.best.among(metrics) if self.best else []
        reasons |= (best := {step: "best" for step in steps if step == picked or step in ranked})
        if self.is_total:
            others = [step for step in reversed(steps) if step not in best]
            newest = [*steps[-1:], *others[: max(0, (self.keep or 1) - len(best))]]
        else:
            newest = steps[-(self.keep or 1) :]
        reasons |= dict.fromkeys(newest, "newest")
        return {step: reasons.get(step) for step in steps}


@dataclass
class SavePolicy:
    steps: int | None
    epochs: float | None
    seconds: float | None
    at_end: bool
    stepper: Stepper | None
    epoch: Callable[[], float | None]

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_count("every", self.steps)
        if (self.steps, self.epochs, self.seconds) == (None, None, None):
            self.seconds = HALF_AN_HOUR
        for name, value in (("every_epochs", self.epochs), ("every_seconds", self.seconds)):
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise CheckpointError(f"{name}={value!r} is not a length; give a number above 0")
        if self.epochs and self.epoch() is None:
            raise CheckpointError(
                "saving by epochs needs a Stepper with batches_per_epoch= in the state; add one"
            )
        self.restart()

    def restart(self, step: int = 0) -> None:
        """After a save or a resume."""
        self._last_step, self.last_saved, self._retry = step, step, math.inf
        self._since, self._period = time.monotonic(), self._epoch_period()

    def postpone(self, seconds: float) -> None:
        """A save was due and could not be made. It is due again after so long."""
        self._retry = time.monotonic() + seconds
        self._since, self._period = time.monotonic(), self._epoch_period()

    @property
    def saves_at_end(self) -> bool:
        return self.at_end or self._retry < math.inf

    @property
    def has_ended(self) -> bool:
        return self.at_end and self.stepper is not None and self.stepper.done

    def by_progress(self, step: int) -> bool:
        """Whether `step` is at a multiple, or has jumped past one. The same on every rank."""
        last, self._last_step = self._last_step, step
        passed = max(0, min(last, step - 1))
        by_steps = self.steps is not None and step // self.steps > passed // self.steps
        return by_steps or self.has_ended

    def regular(self, saved: list[int]) -> list[int]:
        """Without those that an unbroken run would lack, unless there is no other before them."""
        due = [step for step in saved if self.steps is not None and step % self.steps == 0]
        return [step for step in saved if not due or step in due or step < due[0]]

    def by_clocks(self) -> bool:
        """Ranks may differ on this, as their clocks and their epochs' lengths do."""
        late = self.seconds is not None and time.monotonic() - self._since >= self.seconds
        return late or time.monotonic() >= self._retry or self._epoch_period() > self._period

    def _epoch_period(self) -> int:
        if self.epochs is None:
            return 0
        return math.floor(round((self.epoch() or 0) / self.epochs, 9))


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"{name}={value!r} is not a count; give a whole number from 1 up")
