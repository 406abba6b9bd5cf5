"""SGD, with torch's arguments and defaults."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.errors import OptimizerError
from stepwell.rule import is_slow
from stepwell.rules.sgd import SGDRule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, number


class SGD(Optimizer):
    """A drop-in for `torch.optim.SGD`, with stepwell's `Extras`."""

    _NEEDS_STEP = False
    _IS_ELEMENTWISE = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, extras)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        options = {name: number(name, group[name]) for name in ("momentum", "dampening")}
        if group["nesterov"] and (options["dampening"] or not options["momentum"]):
            raise OptimizerError("nesterov needs a momentum and no dampening; change one of them")
        return {**options, "nesterov": bool(group["nesterov"])}

    def _rule(self, options: Mapping[str, Any]) -> SGDRule:
        beta = options["momentum"]
        return SGDRule(beta > 0, is_slow(beta), options["nesterov"], options["weight_decay"] > 0)
