"""Counting the plateaus of a metric, by the rule of torch's `ReduceLROnPlateau`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Plateau:
    mode: Literal["min", "max"]
    patience: int
    threshold: float
    threshold_mode: Literal["rel", "abs"]
    cooldown: int

    best: float | None = None
    bad: int = 0
    """The observations since the best one."""
    cooling: int = 0
    reductions: int = 0

    def observe(self, metric: float) -> None:
        """A metric that is not a number counts as no improvement."""
        if self._improves(metric):
            self.best, self.bad = metric, 0
        else:
            self.bad += 1
        if self.cooling:
            self.cooling, self.bad = self.cooling - 1, 0
        if self.bad > self.patience:
            self.reductions, self.cooling, self.bad = self.reductions + 1, self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("best", "bad", "cooling", "reductions")}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """None, from a run that had another schedule, starts the count afresh."""
        vars(self).update(state or {"best": None, "bad": 0, "cooling": 0, "reductions": 0})

    def _improves(self, metric: float) -> bool:
        sign = 1 if self.mode == "min" else -1
        if self.best is None:
            return sign * metric < float("inf")
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return sign * metric < sign * self.best - margin
