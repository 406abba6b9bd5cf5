"""Prodigy (Mishchenko and Defazio 2024, algorithm 4), with prodigyopt's arguments and defaults.

Two details follow the package rather than the paper, since published settings assume them. The
numerator and `s` are kept in units of `d0`, without the factor 1 - beta3. And `eps` is multiplied
by the new `d`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.errors import OptimizerError
from stepwell.optim.adam import adam_state, next_square
from stepwell.rule import Batch, Beta, Element, Positive, Range, Rule, Scope, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer
from stepwell.runtime.settings import Settings


@dataclass(frozen=True)
class ProdigyRule(Rule):
    lr: float = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    beta3: Beta | None = None
    eps: Positive = 1e-8
    weight_decay: float = 0.0
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[float, Range(least=1)] | None = math.inf
    fsdp_in_use: Annotated[bool | None, Scope.IGNORED] = False
    slice_p: int = 1

    def __post_init__(self) -> None:
        if self.slice_p != 1:
            raise OptimizerError(
                f"slice_p={self.slice_p} would estimate d from a sample of the weights, and this "
                "Prodigy uses them all; leave slice_p out, and save memory with state_bits=8"
            )

    def state(self) -> Mapping[str, State]:
        state = adam_state(self.betas[0])
        if not self.betas[0]:
            del state["exp_avg"]
        # Rounding noise would add to the L1 norm of s. And the weights' first moves away from p0
        # are of the size of d0, far below what 16 bits resolve.
        return state | {"s": State(min_bits=16), "p0": State(min_bits=32, from_weights=True)}

    def group_state(self) -> Mapping[str, float]:
        estimates = dict.fromkeys(("d", "d_max", "d_hat"), self.d0)
        return estimates | {"d_numerator": 0.0, "d_denom": 0.0, "k": 0.0}

    def sums(self, batch: Batch) -> Mapping[str, Tensor]:
        d, rate = batch.group_state["d"], self._rate(batch.group_state)
        return {
            "progress": d / self.d0 * rate * batch.sum(self._progress),
            "size": batch.sum(self._size, d=d, rate=rate),
        }

    def next_group_state(
        self, state: Mapping[str, Tensor], sums: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        numerator = self._beta3() * state["d_numerator"] + sums["progress"]
        d, d_hat = state["d"], self.d_coef * numerator / sums["size"]
        d_max = state["d_max"].maximum(d_hat)
        limited = d_max
        if self.growth_rate is not None:  # the first move away from d0 has no limit
            limited = d_max.minimum(d.maximum(d_hat).where(d == self.d0, d) * self.growth_rate)
        changes = {"d": limited, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator}
        changes["k"] = state["k"] + 1
        moved = sums["size"] > 0  # until a gradient has met a rate above 0, nothing is known
        kept = {name: value.where(moved, state[name]) for name, value in changes.items()}
        return kept | {"d_denom": sums["size"]}

    def apply(self, batch: Batch) -> None:
        before, after = batch.group_state, batch.next_group_state
        rate = self._rate(before) * (after["d_denom"] > 0)
        batch.update(self.update, d=before["d"], next_d=after["d"], rate=rate)

    def update(self, e: Element, d: Tensor, next_d: Tensor, rate: Tensor) -> Update:
        (beta1, beta2), grad = self.betas, self._gradient(e)
        moments, mean = {"exp_avg_sq": next_square(e, d * grad, beta2)}, next_d * grad
        if beta1:
            moments["exp_avg"] = mean = beta1 * e["exp_avg"] + (1 - beta1) * d * grad
        weight = (1 - rate * self.weight_decay) * e.weight if self.decouple else e.weight
        weight = weight - rate * mean / (moments["exp_avg_sq"].sqrt() + next_d * self.eps)
        # As in prodigyopt, a step at a rate of 0 leaves the moments alone.
        kept = {name: value.where(rate > 0, e[name]) for name, value in moments.items()}
        return {"weight": weight, "s": self._gradient_sum(e, d, rate), **kept}

    def _beta3(self) -> float:
        return self.betas[1] ** 0.5 if self.beta3 is None else self.beta3

    def _rate(self, state: Mapping[str, Tensor]) -> Tensor:
        rate = state["d"] * self.lr
        if not self.use_bias_correction:
            return rate
        first, second = (1 - beta ** (state["k"] + 1) for beta in self.betas)
        return rate * torch.sqrt(second) / first

    def _gradient(self, e: Element) -> Tensor:
        coupled = self.weight_decay and not self.decouple
        return e.grad + self.weight_decay * e.weight if coupled else e.grad

    def _progress(self, e: Element) -> Tensor:
        return self._gradient(e) * (e["p0"] - e.weight)

    def _gradient_sum(self, e: Element, d: Tensor, rate: Tensor) -> Tensor:
        gain = d.where(rate > 0, 0) if self.safeguard_warmup else rate
        return self._beta3() * e["s"] + d / self.d0 * gain * self._gradient(e)

    def _size(self, e: Element, d: Tensor, rate: Tensor) -> Tensor:
        return self._gradient_sum(e, d, rate).abs()


@register_optimizer("prodigy")
class Prodigy(Optimizer):
    """AdamW that estimates its own learning rate (Mishchenko and Defazio 2024). Leave `lr` at 1.

    The estimate, `d`, grows with the distance that the weights have moved. All groups share it,
    and show it as `group["d"]`. A group's rate is `d * lr`.

    Args:
        beta3: The decay rate of the sums from which `d` is estimated. By default `sqrt(betas[1])`.
        decouple: Decay the weights as AdamW does, and not through the gradient.
        use_bias_correction: Apply Adam's bias correction to the rate.
        safeguard_warmup: Keep the low rates of a warm-up from inflating `d`.
        d0: The first value of `d`.
        d_coef: A factor on the estimate. This is the option to tune.
        growth_rate: The largest factor by which `d` may grow in one step.
    """

    rule = ProdigyRule
    _RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {"growth_rate": None}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float | None = math.inf,
        fsdp_in_use: bool | None = False,
        slice_p: int = 1,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        self._complete_group(defaults)

    def _complete_group(self, group: Group) -> None:
        if group["growth_rate"] == math.inf:
            group["growth_rate"] = None
        if group["cautious_decay"] and not group["decouple"]:
            raise OptimizerError(
                "Prodigy's cautious_decay needs decoupled decay; set decouple=True"
            )
        if "params" in group:
            first, own = _estimate_options(self.param_groups[0]), _estimate_options(group)
            if name := next((name for name in own if own[name] != first[name]), None):
                raise OptimizerError(
                    f"Prodigy's groups share one d, but have {name}={first[name]} and {own[name]}; "
                    "give every group the same value, and scale a group's rate with its lr"
                )


def _estimate_options(group: Group) -> Group:
    """The options that turn the sums into `d`."""
    rule = Settings.of(ProdigyRule, group).rule
    assert isinstance(rule, ProdigyRule)
    beta3 = rule._beta3()
    return {"d0": rule.d0, "d_coef": rule.d_coef, "growth_rate": rule.growth_rate, "beta3": beta3}
