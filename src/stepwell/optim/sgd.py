"""SGD with momentum (Polyak 1964), and Nesterov's form of it (Sutskever et al. 2013)."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.errors import OptimizerError
from stepwell.rule import Element, Ignored, Rule, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class SGDRule(Rule):
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    foreach: Ignored = None
    fused: Ignored = None

    def __post_init__(self) -> None:
        if self.nesterov and (self.dampening or not self.momentum):
            raise OptimizerError("nesterov needs a momentum and no dampening; change one of them")

    def state(self) -> Mapping[str, State]:
        return {"momentum_buffer": State(beta=self.momentum)} if self.momentum else {}

    def update(self, e: Element) -> Update:
        grad = e.grad + self.weight_decay * e.weight if self.weight_decay else e.grad
        if not self.momentum:
            return {"weight": e.weight - self.lr * grad}
        gain = 1 - self.dampening * (e.step - 1).clamp(max=1)  # not dampened on the first step
        velocity = self.momentum * e["momentum_buffer"] + gain * grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return {"weight": e.weight - self.lr * direction, "momentum_buffer": velocity}


@register_optimizer("sgd")
class SGD(Optimizer):
    """A drop-in for `torch.optim.SGD`, with optional momentum in its plain or Nesterov form.

    It has torch's arguments and defaults, and the options that all of stepwell's optimizers take.
    """

    rule = SGDRule
    _NEEDS_STEP = False
    _TORCH_KEYS = "foreach", "fused", "maximize", "differentiable"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))
