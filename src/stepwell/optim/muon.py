"""Muon (Jordan et al. 2024): momentum, orthogonalised by a Newton-Schulz iteration.

It has torch's arguments and defaults, and runs AdamW on what is not a matrix.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from stepwell.distributed.shards import shape_of
from stepwell.errors import OptimizerError
from stepwell.optim.adam import adam_state, adam_update
from stepwell.rule import (
    Batch,
    Beta,
    BroadcastInput,
    Element,
    Finite,
    Positive,
    Rule,
    Scope,
    State,
    Update,
)
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Group, number
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class MuonRule(Rule):
    shaped = True
    scale_invariant = True

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[Finite, Finite, Finite] = (3.4445, -4.775, 2.0315)
    eps: Positive = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    _: KW_ONLY
    use_muon: bool = True
    adamw_lr: float = 3e-4
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adamw_eps: float = 1e-8
    peak_lr: Annotated[float | None, Scope.GROUP] = None
    """The `lr` at which AdamW's rate is `adamw_lr`."""

    def __post_init__(self) -> None:
        if self.peak_lr == 0 and self.lr:
            raise OptimizerError(
                "Muon was built with lr=0, so adamw_lr cannot follow it; build it at its peak rate"
            )

    def state(self) -> Mapping[str, State]:
        return {"momentum_buffer": State(beta=self.momentum)}

    def for_shape(self, shape: torch.Size) -> Rule:
        if self.use_muon and len(shape) == 2 and shape.numel():
            return self
        rates = self.lr, self.peak_lr or 1.0, self.adamw_lr
        return MuonAdamWRule(*rates, self.adamw_betas, self.adamw_eps, self.weight_decay)

    def rate(self, shape: torch.Size) -> float:
        return float(self.lr) * self._adjustment(shape)

    def apply(self, batch: Batch) -> None:
        direction = BroadcastInput(self._orthogonalised(batch.values(self._direction)))
        batch.update(self.update, direction=direction, adjustment=self._adjustment(batch.shape))

    def update(self, e: Element, direction: Tensor, adjustment: Tensor) -> Update:
        weight = (1 - self.lr * self.weight_decay) * e.weight - self.lr * adjustment * direction
        return {"weight": weight, "momentum_buffer": self._momentum(e)}

    def _momentum(self, e: Element) -> Tensor:
        return self.momentum * e["momentum_buffer"] + (1 - self.momentum) * e.grad

    def _direction(self, e: Element) -> Tensor:
        beta, momentum = self.momentum, self._momentum(e)
        return beta * momentum + (1 - beta) * e.grad if self.nesterov else momentum

    def _adjustment(self, shape: torch.Size) -> float:
        rows, columns = shape
        if self.adjust_lr_fn == "match_rms_adamw":  # Liu et al. 2025
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        """Each matrix with its singular values pushed towards 1."""
        a, b, c = self.ns_coefficients
        tall = matrices.shape[1] > matrices.shape[2]
        x: Tensor = matrices.mT if tall else matrices
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=self.eps)
        if x.is_cuda and x.dtype == torch.float32:
            x = x.bfloat16()  # precise enough, as the authors found; but slow on most CPUs
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if tall else x


@dataclass(frozen=True)
class MuonAdamWRule(Rule):
    """AdamW, under options of its own, for what Muon does not take."""

    lr: float
    peak_lr: float
    adamw_lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    def state(self) -> Mapping[str, State]:
        return adam_state(self.betas[0])

    def rate(self, shape: torch.Size) -> float:
        return self.adamw_lr * float(self.lr) / self.peak_lr

    def update(self, e: Element) -> Update:
        lr = self.adamw_lr * (self.lr / self.peak_lr)
        weight = (1 - lr * self.weight_decay) * e.weight
        return adam_update(e, weight, e.grad, lr=lr, betas=self.betas, eps=self.eps)


@register_optimizer("muon")
class Muon(Optimizer):
    """`torch.optim.Muon` for matrices, and AdamW for the rest.

    Anything else, and all of a group with `use_muon=False`, gets AdamW. Its rate is `adamw_lr`
    while the group's `lr` is as it began, and follows that in proportion, so one scheduler drives
    both.
    """

    rule = MuonRule
    _NEEDS_STEP = False
    _PEAK_OPTIONS = ("peak_lr",)

    def _complete_group(self, group: Group) -> None:
        # A group's lr_scale is a factor on both rates. With a scale of 0 its lr says nothing.
        rate, scale = number("lr", group["lr"]), group.get("lr_scale", 1)
        if group["peak_lr"] is None:
            group["peak_lr"] = rate / scale if scale else float(self.defaults["lr"])

    def _adopt_peak(self, group: Group, peak: float) -> None:
        group["peak_lr"] = peak

    @classmethod
    def _options_by_role(cls, *, embedding: bool, head: bool) -> Group:
        return {"use_muon": False} if embedding or head else {}

    @classmethod
    def _why_pointless(cls, groups: Sequence[Group]) -> str | None:
        if any(len(shape_of(p)) == 2 for g in groups if g["use_muon"] for p in g["params"]):
            return None
        return (
            "would update no matrix, and leave everything to AdamW; set use_muon for some in a "
            "group, or use adamw"
        )
