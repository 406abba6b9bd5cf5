"""CAME (Luo et al. 2023, algorithm 2), with came-pytorch's arguments and defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rule import Batch, Beta, BroadcastInput, Element, Positive, Rule, State, Update
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class _Options(Rule):
    scale_invariant = True

    lr: float
    eps: tuple[Positive, Positive] = (1e-30, 1e-16)
    clip_threshold: Positive = 1.0
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    weight_decay: float = 0.0

    def _clip(self, mean_square: Tensor) -> Tensor:
        """The factor that keeps an update's RMS within `clip_threshold`."""
        return (mean_square.sqrt() / self.clip_threshold).clamp(min=1).reciprocal()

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
        sides = {"row": tuple(shape[:-1]), "col": (*shape[:-2], shape[-1])}
        return {f"exp_avg_{kind}_{side}": sides[side] for kind in ("sq", "res") for side in sides}

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) >= 2 and shape.numel() else UnfactoredCAMERule(**vars(self))

    def apply(self, batch: Batch) -> None:
        (_, beta2, beta3), (eps1, eps2) = self.betas, self.eps
        row, column = _factors(batch, "exp_avg_sq", batch.means(self._square), eps1, beta2)
        size = batch.mean(self._scaled_square, row=row, column=column)
        instability = batch.means(self._instability, row=row, column=column, size=size)
        trust = _factors(batch, "exp_avg_res", instability, eps2, beta3)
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
        direction = e.grad * row * column * self._clip(size)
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
        mean = self._mean(e, e.grad * row * column * self._clip(size))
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
        mean = self._mean(e, e.grad / square.sqrt() * self._clip(size))
        return {"weight": self._decayed(e) - self.lr * mean, "exp_avg": mean, "exp_avg_sq": square}


def _factors(
    batch: Batch, name: str, means: Sequence[Tensor], eps: float, beta: float
) -> tuple[BroadcastInput, BroadcastInput]:
    """Advance a rank-1 estimate of a matrix, and return the factors of its inverse root."""
    averages = []
    for statistic, mean in zip((f"{name}_row", f"{name}_col"), means, strict=True):
        averages.append(beta * batch.read(statistic) + (1 - beta) * (mean + eps))
        batch.write(statistic, averages[-1])
    rows, columns = averages
    # Beside a huge row, an idle one would underflow to 0, whose inverse root is infinite.
    rows = (rows / rows.mean(dim=-1, keepdim=True)).clamp(min=torch.finfo(rows.dtype).tiny)
    return BroadcastInput(rows.rsqrt().unsqueeze(-1)), BroadcastInput(columns.rsqrt().unsqueeze(-2))


@register_optimizer("came", aliases=["came_pytorch"])
class CAME(Optimizer):
    """Adafactor, steered by its confidence in the momentum: one full moment, and factored ones.

    `eps` is added to the squared gradient and to the instability. `betas` are those of the
    momentum, the squared gradient and the instability.
    """

    rule = CAMERule
