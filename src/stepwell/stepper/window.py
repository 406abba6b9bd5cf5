"""The micro-batches of one update, and each one's share of it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from typing import Any, SupportsFloat, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from stepwell.compat.autograd import nodes_of
from stepwell.errors import TrainingError
from stepwell.kernels.uploads import is_capturing

IGNORED = -100  # the label that torch's losses leave out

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
    batches: Sequence[Batch],
    weight: Count[Batch] | None,
    tokens: Count[Batch] | None,
    *,
    alone: bool,
) -> tuple[list[float], list[float], str | None]:
    """Each micro-batch's weight and tokens, and what is wrong with them, if anything.

    Args:
        alone: Whether a single micro-batch would be the whole update, and so needs no counting.
    """
    if not batches:
        return [], [], "accumulate() got no batches; start the next epoch, or stop"
    if weight is None and alone and len(batches) == 1:
        given = [1.0]
    else:
        given = [float((weight or terms_in)(batch)) for batch in batches]
    if tokens is None:
        counted = given if weight else [0.0] * len(batches)
    else:
        counted = [float(tokens(batch)) for batch in batches]
    for name, values in (("weight", given), ("tokens", counted)):
        for index, value in enumerate(values):
            if not 0 <= value < math.inf:
                problem = f"gave {value} for micro-batch {index}; make it finite, from 0 up"
                return [], [], f"{name}(batch) {problem}"
    return given, counted, None


def terms_in(batch: object) -> int:
    """How many terms a mean loss over `batch` has: its target tokens, or else its rows."""
    if is_dataclass(batch) and not isinstance(batch, type):
        batch = dict(vars(batch))
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[0] if batch.ndim else 1
    if isinstance(batch, Mapping):
        ids, labels = batch.get("input_ids"), batch.get("shift_labels", batch.get("labels"))
        if _are_targets(labels):
            return _targets(labels, ids)
        arrays = (v for v in (ids, *batch.values()) if isinstance(v, Tensor | np.ndarray | Mapping))
        return terms_in(next(arrays, None))
    if not isinstance(batch, list | tuple):
        return 1
    if len(batch) == 2 and _are_targets(batch[1]) and terms_in(batch[0]) == len(batch[1]):
        return _targets(batch[1], batch[0])
    rows = {terms_in(part) for part in batch if isinstance(part, Tensor | np.ndarray)}
    return rows.pop() if len(rows) == 1 else len(batch)  # columns, or else one item for each row


def _are_targets(labels: object) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.dim() > 0


def _targets(labels: Tensor, inputs: object) -> int:
    """Labels that repeat the inputs are a causal model's, which shifts the first one out."""
    if is_capturing():
        raise TrainingError("a CUDA graph cannot count each batch's labels; give weight=")
    counts = labels != IGNORED
    if isinstance(inputs, Tensor) and inputs.shape == labels.shape and labels.dim() > 1:
        repeats = ((inputs.to(labels.device) == labels) | ~counts).all()
        return int(counts.sum() - repeats * counts[..., :1].sum())
    return int(counts.sum())


@contextmanager
def nullified(loss: Tensor) -> Iterator[None]:
    """A backward pass from `loss` gives zeros, even if that is the NaN of a mean over nothing.

    The pass must still run, since the other ranks wait for this one's gradients.
    """
    with ExitStack() as hooks:
        for node in nodes_of(loss):
            hooks.enter_context(node.register_prehook(_zeros))
        yield


def _zeros(grads: Any) -> Any:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)
