"""CAME (Luo et al. 2023, algorithm 2), with came-pytorch's arguments and defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.optim.common.factored import factor_shapes, inverse_root_factors, update_clip
from stepwell.rule import Batch, Beta, Element, Positive, Rule, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class _Options(Rule):
    scale_invariant = True

    lr: float
    eps: tuple[Positive, Positive] = (1e-30, 1e-16)
    clip_threshold: Positive = 1.0
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    weight_decay: float = 0.0

    def _mean(self, e: Element, direction: Tensor) -> Tensor:
        return self.betas[0] * e["exp_avg"] + (1 - self.betas[0]) * direction

    def _decayed(self, e: Element) -> Tensor:
        return (1 - self.lr * self.weight_decay) * e.weight


@dataclass(frozen=True)
class CAMERule(_Options):
    """For matrices, or stacks of them in the last two dimensions."""

    shaped = True

    def state(self) -> Mapping[str, State]:
        return {"exp_avg": State(beta=self.betas[0])}

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        return factor_shapes("exp_avg_sq", shape) | factor_shapes("exp_avg_res", shape)

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) >= 2 and shape.numel() else UnfactoredCAMERule(**vars(self))

    def apply(self, batch: Batch) -> None:
        (_, beta2, beta3), (eps1, eps2) = self.betas, self.eps
        squares = batch.means(self._square)
        row, column = inverse_root_factors(batch, "exp_avg_sq", squares, eps1, beta2)
        size = batch.mean(self._scaled_square, row=row, column=column)
        instability = batch.means(self._instability, row=row, column=column, size=size)
        trust = inverse_root_factors(batch, "exp_avg_res", instability, eps2, beta3)
        batch.update(
            self.update,
            row=row,
            column=column,
            size=size,
            row_trust=trust[0],
            column_trust=trust[1],
        )

    def _square(self, e: Element) -> Tensor:
        return e.grad * e.grad

    def _scaled_square(self, e: Element, row: Tensor, column: Tensor) -> Tensor:
        return (e.grad * row * column).square()

    def _instability(self, e: Element, row: Tensor, column: Tensor, size: Tensor) -> Tensor:
        direction = e.grad * row * column * update_clip(size, self.clip_threshold)
        return (direction - self._mean(e, direction)).square()

    def update(
        self,
        e: Element,
        row: Tensor,
        column: Tensor,
        size: Tensor,
        row_trust: Tensor,
        column_trust: Tensor,
    ) -> Update:
        mean = self._mean(e, e.grad * row * column * update_clip(size, self.clip_threshold))
        weight = self._decayed(e) - self.lr * (mean * row_trust * column_trust)
        return {"weight": weight, "exp_avg": mean}


@dataclass(frozen=True)
class UnfactoredCAMERule(_Options):
    """For vectors and scalars, which have a whole second moment and no confidence term."""

    def state(self) -> Mapping[str, State]:
        return {"exp_avg": State(beta=self.betas[0]), "exp_avg_sq": State(signed=False)}

    def apply(self, batch: Batch) -> None:
        batch.update(self.update, size=batch.mean(self._scaled_square))

    def _square(self, e: Element) -> Tensor:
        beta2 = self.betas[1]
        return beta2 * e["exp_avg_sq"] + (1 - beta2) * (e.grad * e.grad + self.eps[0])

    def _scaled_square(self, e: Element) -> Tensor:
        return e.grad * e.grad / self._square(e)

    def update(self, e: Element, size: Tensor) -> Update:
        square = self._square(e)
        mean = self._mean(e, e.grad / square.sqrt() * update_clip(size, self.clip_threshold))
        return {"weight": self._decayed(e) - self.lr * mean, "exp_avg": mean, "exp_avg_sq": square}


@register_optimizer("came", aliases=["came_pytorch"])
class CAME(Optimizer):
    """Adafactor with momentum, slowed where the update strays from that momentum (Luo et al. 2023).

    For a matrix it keeps the whole momentum, and row and column means of two averages: the squared
    gradient, and the instability, which is the squared difference of update and momentum.

    Args:
        eps: What is added to the squared gradient, and to the instability.
        clip_threshold: The largest RMS that an update may have, before the rate is applied.
        betas: The decay rates of the momentum, the squared gradient and the instability.
    """

    rule = CAMERule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))
