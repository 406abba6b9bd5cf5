"""AdEMAMix (Pagliardini et al. 2024, algorithm 1), with bitsandbytes' arguments and defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Unpack, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from stepwell.errors import OptimizerError
from stepwell.optim.adam import adam_state, next_square
from stepwell.rule import Beta, Element, Rule, Scope, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments, choice
from stepwell.runtime.registry import register_optimizer


@dataclass(frozen=True)
class AdEMAMixRule(Rule):
    lr: float = 1e-3
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    alpha: float = 5.0
    t_alpha: int | None = None
    t_beta3: int | None = None
    eps: float = 1e-8
    weight_decay: float = 1e-2
    optim_bits: Annotated[int, Scope.IGNORED] = 32
    min_8bit_size: Annotated[int, Scope.IGNORED] = 4096
    is_paged: Annotated[bool, Scope.IGNORED] = False

    def __post_init__(self) -> None:
        if self.t_beta3 and not 0 < self.betas[0] <= self.betas[2]:
            raise OptimizerError(
                f"t_beta3 raises the third beta from the first, and betas={self.betas}; make the "
                "first above 0 and at most the third, or leave t_beta3 out"
            )

    def state(self) -> Mapping[str, State]:
        # At a beta of 0.9999, 8 bits would collect more rounding noise than gradient.
        slow = State(beta=self.betas[2], divided_by="exp_avg_sq", min_bits=16)
        return adam_state(self.betas[0]) | {"exp_avg_slow": slow}

    def update(self, e: Element) -> Update:
        (beta1, beta2, _), beta3 = self.betas, self._beta3(e.step)
        alpha = self.alpha * (e.step / self.t_alpha).clamp(max=1) if self.t_alpha else self.alpha
        fast = beta1 * e["exp_avg"] + (1 - beta1) * e.grad
        slow = beta3 * e["exp_avg_slow"] + (1 - beta3) * e.grad
        square = next_square(e, e.grad, beta2)
        mixed = self.lr / (1 - beta1**e.step) * fast + self.lr * alpha * slow
        root = square.sqrt() * (1 - beta2**e.step).rsqrt() + self.eps
        weight = (1 - self.lr * self.weight_decay) * e.weight - mixed / root
        return {"weight": weight, "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": square}

    def _beta3(self, step: Tensor) -> Tensor | float:
        """The slow average's half-life grows linearly from the fast one's, over `t_beta3` steps."""
        if not self.t_beta3:
            return self.betas[2]
        first, last = (1 / cast(Tensor, beta).log() for beta in self.betas[::2])  # traced options
        return first.lerp(last, (step / self.t_beta3).clamp(max=1)).reciprocal().exp()


@register_optimizer("ademamix")
class AdEMAMix(Optimizer):
    """AdamW with a second, far slower average of the gradient (Pagliardini et al. 2024).

    Args:
        betas: The decay rates of the fast average, the squared gradient and the slow average.
        alpha: The factor by which the slow average is added to the fast one.
        t_alpha: The number of updates over which that factor rises from 0 to `alpha`.
        t_beta3: The number of updates over which the slow average's beta rises from `betas[0]`
            to `betas[2]`.
        optim_bits: 8 is the same as `state_bits=8`. `min_8bit_size` and `is_paged` have no effect.
    """

    rule = AdEMAMixRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        if choice("optim_bits", defaults["optim_bits"], (8, 32)) == 8:
            defaults["state_bits"] = min(8, defaults["state_bits"])

    def load_state_dict(self, state_dict: StateDict, *, assign: bool = False) -> None:
        """Load this optimizer's state dict, or bitsandbytes' at 32 or 8 bits."""
        states = {key: _from_bitsandbytes(each) for key, each in state_dict["state"].items()}
        super().load_state_dict({**state_dict, "state": states}, assign=assign)


def _from_bitsandbytes(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """There `state1` stacks the two averages, and 8-bit codes have a scale for each block."""
    theirs = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
    if "state1" not in theirs:
        return state

    def decoded(codes: Tensor, number: int, *row: int) -> Tensor:
        if codes.is_floating_point():
            return codes
        scales = theirs[f"absmax{number}"][row].repeat_interleave(256)[: codes.numel()]
        return cast(Tensor, theirs[f"qmap{number}"][codes.long()] * scales.view_as(codes))

    fast, slow = (decoded(codes, 1, row) for row, codes in enumerate(theirs["state1"]))
    moments = {"exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": decoded(theirs["state2"], 2)}
    return {key: theirs[key] for key in theirs.keys() & {"step", "master_copy"}} | moments
