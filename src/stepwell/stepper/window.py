"""The micro-batches of one update, and each one's share of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import Tensor

Batch = TypeVar("Batch")
Count = Callable[[Batch], SupportsFloat]


@dataclass(slots=True)
class Tally:
    """What all ranks together made of a window."""

    weight: float
    """Of the micro-batches that had a backward pass, for the average rank."""
    tokens: float
    synced: bool
    """Whether every rank ran the last backward pass, in which the engine averages."""


@dataclass(slots=True)
class Window:
    weights: list[float]
    tokens: list[float]
    mean_total: float
    """The weight of a rank's window, on average. The engines average the ranks' gradients."""
    stacked: bool
    """Whether there were gradients before the window began."""
    position: int = 0
    used: set[int] = field(default_factory=set)
    """The micro-batches whose gradients are held."""
    running: bool = True
    """Whether the user's loop may still ask for a micro-batch."""
    dropped: bool = False
    """Whether `zero_grad` was the last thing that happened."""
    tally: Tally | None = None

    @property
    def on_last(self) -> bool:
        return self.position == len(self.weights) - 1

    def share(self, reduction: str) -> float:
        """The factor on the current micro-batch's loss. It is 0 only if that counts for nothing."""
        weight = self.weights[self.position]
        return weight and (weight if reduction == "mean" else 1.0) / self.mean_total


def weigh(
    batches: Sequence[Batch], weight: Count[Batch] | None, tokens: Count[Batch] | None
) -> tuple[list[float], list[float], str | None]:
    """Each micro-batch's weight and tokens, and what is wrong with them, if anything."""
    if not batches:
        return [], [], "accumulate() got no batches; start the next epoch, or stop"
    if weight is None and tokens is None:
        return [1.0] * len(batches), [0.0] * len(batches), None
    given = [float(weight(batch)) for batch in batches] if weight else []
    counted = [float(tokens(batch)) for batch in batches] if tokens else given
    for name, values in (("weight", given), ("tokens", counted)):
        for index, value in enumerate(values):
            if not 0 <= value < math.inf:
                problem = f"gave {value} for micro-batch {index}; make it finite, from 0 up"
                return [], [], f"{name}(batch) {problem}"
    return given or [1.0] * len(batches), counted, None


@contextmanager
def nullified(loss: Tensor) -> Iterator[None]:
    """A backward pass from `loss` gives zeros, even if that is the NaN of a mean over nothing.

    The pass must still run, since the other ranks wait for this one's gradients.
    """
    waiting, seen = [loss.grad_fn], set()
    with ExitStack() as hooks:
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                hooks.enter_context(node.register_prehook(_zeros))
                waiting += [following for following, _ in node.next_functions]
        yield


def _zeros(grads: Any) -> Any:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)
