"""Learning-rate curves, as a fraction of the peak rate."""

import math
from collections.abc import Callable

Shape = Callable[[float], float]
"""Maps the fraction of a decay that has passed to a height, from 1 at its start."""


def constant(progress: float) -> float:
    return 1.0


def linear(progress: float) -> float:
    return 1 - progress


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


SHAPES: dict[str, Shape] = {"constant": constant, "linear": linear, "cosine": cosine}


def warm_up_and_decay(
    k: int, shape: Shape, *, warmup: int, total: int | None, floor: float
) -> float:
    """Rises from 0 to 1 at update `warmup`, falls to `floor` at `total`, and then holds."""
    if k < warmup:
        return k / warmup
    if total is None:
        return 1.0
    progress = 1.0 if k >= total else (k - warmup) / (total - warmup)
    return floor + (1 - floor) * shape(progress)
