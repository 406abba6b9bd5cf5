"""Adam (Kingma and Ba 2015), AdamW (Loshchilov and Hutter 2019), AMSGrad (Reddi et al. 2018)."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.rule import Beta, Element, Ignored, Rule, Scope, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer


def adam_state(beta1: float) -> dict[str, State]:
    return {
        "exp_avg": State(beta=beta1, divided_by="exp_avg_sq"),
        "exp_avg_sq": State(signed=False),
    }


def next_square(e: Element, grad: Tensor, beta2: float) -> Tensor:
    """The next second moment, `beta2 * exp_avg_sq + (1 - beta2) * grad**2`.

    Denormal numbers are slow, so a tiny nonzero gradient is raised until its term is normal.
    Rounding it to 0 would leave a first moment that is divided by eps alone, which may be tiny.
    """
    size, least = grad.abs(), (2 * torch.finfo(e.dtype).tiny / (1 - beta2)) ** 0.5
    size = size.clamp(min=least).masked_fill(size == 0, 0)
    return beta2 * e["exp_avg_sq"] + (1 - beta2) * size * size


def adam_update(
    e: Element,
    weight: Tensor,
    grad: Tensor,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float | Tensor,
    amsgrad: bool = False,
) -> Update:
    """Adam's step from `weight`. Any decay is in `weight` or in `grad` already."""
    beta1, beta2 = betas
    mean = beta1 * e["exp_avg"] + (1 - beta1) * grad
    square = next_square(e, grad, beta2)
    state = {"exp_avg": mean, "exp_avg_sq": square}
    if amsgrad:
        state["max_exp_avg_sq"] = square = square.maximum(e["max_exp_avg_sq"])
    bias = (1 - beta2**e.step).sqrt()
    step_size = lr * bias / (1 - beta1**e.step)
    return {"weight": weight - step_size * mean / (square.sqrt() + eps * bias), **state}


@dataclass(frozen=True)
class AdamRule(Rule):
    lr: float = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    foreach: Ignored = None
    fused: Ignored = None
    decoupled_weight_decay: Annotated[bool, Scope.CONSTRUCTOR] = False

    def state(self) -> Mapping[str, State]:
        largest = {"max_exp_avg_sq": State(signed=False)} if self.amsgrad else {}
        return adam_state(self.betas[0]) | largest

    def update(self, e: Element) -> Update:
        weight, grad = (1 - self.lr * self.weight_decay) * e.weight, e.grad
        if self.weight_decay and not self.decoupled_weight_decay:
            weight, grad = e.weight, e.grad + self.weight_decay * e.weight
        return adam_update(
            e, weight, grad, lr=self.lr, betas=self.betas, eps=self.eps, amsgrad=self.amsgrad
        )


@dataclass(frozen=True)
class AdamWRule(AdamRule):
    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: Annotated[bool, Scope.GROUP] = True


@register_optimizer("adam")
class Adam(Optimizer):
    """A drop-in for `torch.optim.Adam`. Weight decay is added to the gradient, as an L2 penalty.

    It has torch's arguments and defaults, and the options that all of stepwell's optimizers take.
    """

    rule = AdamRule
    _TORCH_KEYS = (
        *("foreach", "fused", "maximize", "capturable", "differentiable"),
        "decoupled_weight_decay",
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))


@register_optimizer(
    "adamw",
    aliases={
        **{name: {} for name in ("adamw_torch", "adamw_torch_fused", "adamw_hf", "fused_adamw")},
        "adamw_32bit": {},
        "adamw_anyprecision": {"state_bits": 16},
    },
)
class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`. Weight decay shrinks the weight, apart from the gradient.

    It has torch's arguments and defaults, and the options that all of stepwell's optimizers take.
    """

    rule = AdamWRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch, even if the state was Adam's
            group["decoupled_weight_decay"] = True
