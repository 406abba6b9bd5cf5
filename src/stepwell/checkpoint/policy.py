"""When to save, and which checkpoints to keep. Nothing here touches a store."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper

Metrics = Mapping[str, float | None]

IS_BEST = "is_best"
"""Not a user's metric: with it a trainer that picks the best checkpoint itself tells retention."""


@dataclass(frozen=True)
class Best:
    """Which checkpoints `keep_best` keeps, as in `Best("eval_loss", "min")`.

    Args:
        metric: The name of one of the metrics that are given to `save` or `save_if_due`.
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


class BestSoFar:
    """What `trainer_state.json` says of the best checkpoint. Its name is relative."""

    def __init__(self, best: Best | None) -> None:
        self._best = best
        self._leader: dict[int, Metrics] = {}

    def after(self, step: int, metrics: Metrics) -> dict[str, object]:
        candidates = {**self._leader, step: metrics}
        if self._best is None or not (ranked := self._best.among(candidates)):
            return {}
        self._leader = {(step := ranked[0]): candidates[step]}
        return {
            "best_metric": candidates[step][self._best.metric],
            "best_global_step": step,
            "best_model_checkpoint": f"checkpoint-{step}",
        }

    def restore(self, progress: Mapping[str, object]) -> None:
        step, value = progress.get("best_global_step"), progress.get("best_metric")
        self._leader = {}
        if self._best is not None and isinstance(step, int) and isinstance(value, int | float):
            self._leader = {step: {self._best.metric: value}}


@dataclass(frozen=True)
class Retention:
    keep: int | None
    best: Best | None
    every: int | None
    """Multiples of this are milestones."""

    def __post_init__(self) -> None:
        for name, value in (("keep", self.keep), ("keep_every", self.every)):
            if value is not None:
                check_count(name, value)

    @property
    def keeps_all(self) -> bool:
        return self.every == 1 or (self.keep, self.best, self.every) == (None, None, None)

    def outranked(self, checkpoints: Mapping[int, Metrics]) -> list[int]:
        """The steps that are neither among the newest nor the best, and never will be again."""
        steps = sorted(checkpoints)
        kept = {*steps[-(self.keep or 1) :], *(self.best.among(checkpoints) if self.best else ())}
        return [step for step in steps if step not in kept]

    def is_milestone(self, step: int) -> bool:
        return self.keeps_all or (self.every is not None and step % self.every == 0)


@dataclass
class SavePolicy:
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


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"{name}={value!r} is not a count; give a whole number from 1 up")
