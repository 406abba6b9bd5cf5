"""Adam and AdamW, with torch's arguments and defaults."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.rule import is_slow
from stepwell.rules.adam import AdamRule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, number, several


class Adam(Optimizer):
    """A drop-in for `torch.optim.Adam`, with stepwell's `Extras`. Decay joins the gradient."""

    _IS_ELEMENTWISE = True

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
        **extras: Unpack[Extras],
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
        }
        super().__init__(params, defaults, extras)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {
            "betas": several("betas", group["betas"], 2, below=1),
            "eps": number("eps", group["eps"]),
            "amsgrad": bool(group["amsgrad"]),
            "l2": not group["decoupled_weight_decay"] and bool(group["weight_decay"]),
        }

    def _rule(self, options: Mapping[str, Any]) -> AdamRule:
        return AdamRule(is_slow(options["betas"][0]), options["amsgrad"], options["l2"])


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
        **extras: Unpack[Extras],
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
            **extras,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch, even if the state was Adam's
            group["decoupled_weight_decay"] = True
