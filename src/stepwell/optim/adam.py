"""Adam and AdamW, with torch's arguments and defaults."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.errors import OptimizerError
from stepwell.optim.base import Group, Optimizer
from stepwell.optim.checks import number
from stepwell.rules.adam import AdamRule


class Adam(Optimizer):
    """A drop-in for `torch.optim.Adam`: weight decay is added to the gradient.

    Beyond torch's arguments:

    Args:
        max_grad_norm: Clip the global L2 norm of all groups' gradients. None or 0 is off.
        max_grad_value: Clip each gradient element, after the norm. None or 0 is off.
        state_bits: The precision of the moments.
        master_bits: The precision of the value behind a bf16 weight.
        backend: "numba" (CPU), "reference" (plain torch, any device), or "auto" for the faster.

    `foreach` and `fused` have no effect. A step whose gradients are not all finite is skipped.
    """

    _REQUIRED_STATE = ("step", "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        state_bits: int = 32,
        master_bits: int = 32,
        backend: str = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_grad_norm": max_grad_norm,
            "max_grad_value": max_grad_value,
            "state_bits": state_bits,
            "master_bits": master_bits,
            "backend": backend,
        }
        super().__init__(params, defaults)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        betas = group["betas"]
        if not isinstance(betas, Sequence | Tensor) or len(betas) != 2:
            raise OptimizerError(f"betas={betas!r} is not a pair; give two, such as (0.9, 0.999)")
        return {
            "betas": [number(f"betas[{index}]", betas[index], below=1) for index in (0, 1)],
            "eps": number("eps", group["eps"]),
        }

    def _rule(self, group: Group) -> AdamRule:
        l2 = not group["decoupled_weight_decay"] and bool(group["weight_decay"])
        return AdamRule(amsgrad=bool(group["amsgrad"]), l2=l2)


class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`: weight decay shrinks the weight. See `Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        state_bits: int = 32,
        master_bits: int = 32,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            max_grad_value=max_grad_value,
            state_bits=state_bits,
            master_bits=master_bits,
            backend=backend,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch, even if the state was Adam's
            group["decoupled_weight_decay"] = True
