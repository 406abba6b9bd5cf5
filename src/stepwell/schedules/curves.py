"""Shapes, and the phases that put them together into a curve."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

Shape = Callable[[float], float]
"""Maps the fraction of a decay that has passed to a height, from 1 at its start."""

Curve = Callable[[int], float]
"""Maps an update to a value."""


def constant(progress: float) -> float:
    return 1.0


def polynomial(progress: float, power: float = 1.0) -> float:
    return math.pow(1 - progress, power)


def cosine(progress: float, cycles: float = 0.5) -> float:
    return (1 + math.cos(2 * math.pi * cycles * progress)) / 2


def cosine_with_restarts(progress: float, cycles: float = 1.0) -> float:
    return cosine(cycles * progress % 1) if progress < 1 else 0.0


def sqrt(progress: float) -> float:
    return 1 - math.sqrt(progress)


def exponential(progress: float) -> float:
    return math.pow(2, 1 - progress) - 1


def falling(shape: Shape, start: int, steps: int) -> Curve:
    """1 until update `start`, then `shape` for `steps` updates, and then its last height."""
    return lambda k: 1.0 if k < start else shape(min(1.0, (k - start) / steps) if steps else 1.0)


def rising(shape: Shape, steps: int) -> Curve:
    """A fall, backwards: it reaches 1 at update `steps`."""
    return lambda k: shape(1 - k / steps)


def logarithmic(steps: int) -> Curve:
    return lambda k: math.log(k + 1) / math.log(max(steps, 2))


def inverse_sqrt(start: int, timescale: float) -> Curve:
    return lambda k: math.sqrt(timescale / (max(0, k - start) + timescale))


def level(value: float) -> Curve:
    return lambda k: value


def between(low: float, high: float, height: Curve) -> Curve:
    return lambda k: low + (high - low) * height(k)


def at_least(floor: float, curve: Curve) -> Curve:
    return lambda k: max(floor, curve(k))


def shifted(curve: Curve, offset: int) -> Curve:
    return lambda k: curve(max(0, k + offset))


def joined(first: Curve, boundary: int, second: Curve) -> Curve:
    """`second` takes over at update `boundary`."""
    return lambda k: first(k) if k < boundary else second(k)


def staircase(milestones: Sequence[int], factor: float) -> Curve:
    """1, and `factor` times as much from each milestone on."""
    ordered = sorted(milestones)
    return lambda k: factor ** bisect_right(ordered, k)
