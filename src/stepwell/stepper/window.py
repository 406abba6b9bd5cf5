"""The micro-batches of one update, and each one's share of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self, SupportsFloat, TypeVar

import torch
from torch import Tensor

from stepwell.engines.base import Engine
from stepwell.errors import TrainingError

Batch = TypeVar("Batch")
Count = Callable[[Batch], SupportsFloat]


@dataclass
class Window:
    weights: list[float]
    mean_total: float
    """The weight of a rank's window, on average. The engines average the ranks' gradients."""
    tokens: int
    """In all ranks' windows."""
    position: int = 0

    @classmethod
    def of(
        cls,
        batches: Sequence[Batch],
        weight: Count[Batch] | None,
        tokens: Count[Batch] | None,
        engine: Engine,
    ) -> Self:
        """Every rank calls this, and a problem on any of them raises on all."""
        given = [float(weight(batch)) for batch in batches] if weight else []
        counted = [float(tokens(batch)) for batch in batches] if tokens else given
        weights, problem = given or [1.0] * len(batches), _problem(batches, given, counted)
        rows = [[len(batches), sum(weights), sum(counted), problem is not None]]
        if engine.ranks > 1:
            own = torch.tensor(rows[0], dtype=torch.float64)
            rows = engine.topology.side_group().gather(own).tolist()
        lengths, totals, counts, failed = zip(*rows, strict=True)
        if any(failed):
            raise TrainingError(problem or f"accumulate() failed on rank {failed.index(True)}")
        if engine.lockstep and len(set(lengths)) > 1:
            raise TrainingError(
                f"the ranks have {list(map(int, lengths))} micro-batches, and under {engine.name} "
                "each takes part in every pass; pad the short windows with batches of weight 0"
            )
        return cls(weights, math.fsum(totals) / len(rows), round(sum(counts) / engine.copies))

    @property
    def on_last(self) -> bool:
        return self.position == len(self.weights) - 1

    def share(self, reduction: str) -> float:
        """The factor on the current micro-batch's loss. It is 0 only if that counts for nothing."""
        weight = self.weights[self.position]
        return weight and (weight if reduction == "mean" else 1.0) / self.mean_total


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


def _problem(batches: Sequence[object], weights: list[float], tokens: list[float]) -> str | None:
    if not batches:
        return "accumulate() got no batches; start the next epoch, or stop"
    for name, values in (("weight", weights), ("tokens", tokens)):
        for index, value in enumerate(values):
            if not 0 <= value < math.inf:
                return (
                    f"{name}(batch) gave {value} for micro-batch {index}; make it finite, from 0 up"
                )
    return None
