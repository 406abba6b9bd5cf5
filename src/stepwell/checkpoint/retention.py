"""Which checkpoints to keep. It decides without touching the disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from stepwell.errors import CheckpointError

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


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"{name}={value!r} is not a count; give a whole number from 1 up")
