"""Lion (Chen et al. 2023, algorithm 2), with the arguments and defaults that it has in optimi."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.optim.common.decoupled import DecoupledOptimizer, DecoupledRule
from stepwell.rule import Beta, Element, Ignored, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class LionRule(DecoupledRule):
    lr: float
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: float = 0.0
    decouple_lr: bool = False
    max_lr: float | None = None
    kahan_sum: Ignored = None
    foreach: Ignored = None
    triton: Ignored = None

    def state(self) -> Mapping[str, State]:
        # Taking the sign turns rounding noise into shorter steps, which 4 bits would all but stop.
        return {"exp_avg": State(beta=self.betas[1], min_bits=8)}

    def update(self, e: Element) -> Update:
        beta1, beta2 = self.betas
        direction = (beta1 * e["exp_avg"] + (1 - beta1) * e.grad).sign()
        return {
            "weight": (1 - self.decay_rate()) * e.weight - self.lr * direction,
            "exp_avg": beta2 * e["exp_avg"] + (1 - beta2) * e.grad,
        }


@register_optimizer("lion", aliases=["lion_32bit"])
class Lion(DecoupledOptimizer):
    """Moves each weight by the sign of a blend of its momentum and its gradient (Chen et al. 2023).

    Args:
        betas: The momentum's share in that blend, and the momentum's decay rate.
        decouple_lr: Shrink the weights by `weight_decay * lr / max_lr` at each step, in place of
            `weight_decay * lr`.
        max_lr: The peak rate, for `decouple_lr`. By default, the `lr` that is given here.
    """

    rule = LionRule
    _NEEDS_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))
