"""The micro-batches of one update, and each one's share of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, TypeVar

from stepwell.errors import TrainingError

Batch = TypeVar("Batch")


@dataclass
class Window:
    weights: list[float]
    position: int = 0

    @property
    def on_last(self) -> bool:
        return self.position == len(self.weights) - 1

    def share(self, reduction: str) -> float:
        """The factor on the current micro-batch's loss. It is 0 only if that counts for nothing."""
        weight = self.weights[self.position]
        return weight and (weight if reduction == "mean" else 1.0) / math.fsum(self.weights)


def counts(
    name: str, count: Callable[[Batch], SupportsFloat], batches: Sequence[Batch]
) -> list[float]:
    """`count(batch)` for each, checked."""
    values = [float(count(batch)) for batch in batches]
    for index, value in enumerate(values):
        if not 0 <= value < math.inf:
            raise TrainingError(
                f"{name}(batch) gave {value} for micro-batch {index}; make it finite, from 0 up"
            )
    return values
