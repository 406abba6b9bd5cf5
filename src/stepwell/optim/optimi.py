"""Lion and StableAdamW, with the arguments and defaults that they have in optimi."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from stepwell.rule import is_slow
from stepwell.rules.lion import LionRule
from stepwell.rules.stable_adamw import StableAdamWRule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, number, several


class _OptimiOptions(Optimizer):
    def _completed(self, group: Group) -> Group:
        if "beta1" in group or "beta2" in group:  # as optimi's groups spell them
            first, second = several("betas", group["betas"], 2)
            group["betas"] = group.pop("beta1", first), group.pop("beta2", second)
        return group

    def _rule_options(self, group: Group) -> dict[str, Any]:
        options: dict[str, Any] = {"betas": several("betas", group["betas"], 2, below=1)}
        if group["decouple_lr"]:
            options |= {
                "decouple_lr": True,
                "max_lr": number("max_lr", group["max_lr"], positive=True),
            }
        return options


class Lion(_OptimiOptions):
    """Steps by the sign of a blend of momentum and gradient. It takes stepwell's `Extras`.

    With `decouple_lr`, decay is `weight_decay * lr / max_lr` a step; `max_lr` defaults to `lr`.
    """

    _NEEDS_STEP = False
    _IS_ELEMENTWISE = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, _defaults(lr, betas, weight_decay, decouple_lr, max_lr), extras)

    def _rule(self, options: Mapping[str, Any]) -> LionRule:
        return LionRule(is_slow(options["betas"][1]))


class StableAdamW(_OptimiOptions):
    """AdamW that slows a tensor whose gradient outruns its second moment. See also `Lion`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = _defaults(lr, betas, weight_decay, decouple_lr, max_lr)
        super().__init__(params, {**defaults, "eps": eps}, extras)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {**super()._rule_options(group), "eps": number("eps", group["eps"])}

    def _rule(self, options: Mapping[str, Any]) -> StableAdamWRule:
        return StableAdamWRule(is_slow(options["betas"][0]))


def _defaults(
    lr: float, betas: tuple[float, float], decay: float, decouple_lr: bool, max_lr: float | None
) -> Group:
    return {
        "lr": lr,
        "betas": betas,
        "weight_decay": decay,
        "decouple_lr": decouple_lr,
        "max_lr": number("lr", lr) if max_lr is None else max_lr,
    }
