"""StableAdamW (Wortsman et al. 2023), with the arguments and defaults that it has in optimi."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.optim.adam import adam_state, adam_update, next_square
from stepwell.optim.common.decoupled import DecoupledOptimizer, DecoupledRule
from stepwell.rule import Batch, Beta, Element, Ignored, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class StableAdamWRule(DecoupledRule):
    """Each tensor's rate is divided by the RMS of g / sqrt(v), where that is above 1."""

    lr: float
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: float = 1e-2
    eps: float = 1e-6
    decouple_lr: bool = False
    max_lr: float | None = None
    kahan_sum: Ignored = None
    foreach: Ignored = None
    triton: Ignored = None

    def state(self) -> Mapping[str, State]:
        return adam_state(self.betas[0])

    def apply(self, batch: Batch) -> None:
        batch.update(self.update, surprise=batch.mean(self._surprise))

    def _surprise(self, e: Element) -> Tensor:
        square = next_square(e, e.grad, self.betas[1]) * (1 / (1 - self.betas[1] ** e.step))
        return e.grad * e.grad / square.clamp(min=self.eps**2)

    def update(self, e: Element, surprise: Tensor) -> Update:
        rms = surprise.sqrt()
        damping = 1 / rms.where(rms > 1, 1.0)
        weight = (1 - damping * self.decay_rate()) * e.weight
        return adam_update(e, weight, e.grad, lr=damping * self.lr, betas=self.betas, eps=self.eps)


@register_optimizer("stableadamw", aliases=["stable_adamw"])
class StableAdamW(DecoupledOptimizer):
    """AdamW that lowers a tensor's rate when its gradient jumps (Wortsman et al. 2023).

    Each tensor's rate is divided by the RMS of `grad / sqrt(second moment)`, if that is above 1.

    Args:
        decouple_lr: Shrink the weights by `weight_decay * lr / max_lr` at each step, in place of
            `weight_decay * lr`.
        max_lr: The peak rate, for `decouple_lr`. By default, the `lr` that is given here.
    """

    rule = StableAdamWRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))
