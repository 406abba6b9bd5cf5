"""Adafactor (Shazeer and Stern 2018, algorithms 4 and 5), with transformers' arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from stepwell.errors import OptimizerError
from stepwell.optim.common.factored import factor_shapes, inverse_root_factors, update_clip
from stepwell.rule import Batch, Beta, Element, Positive, Range, Rule, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments, number
from stepwell.runtime.registry import register_optimizer

_LARGEST_RELATIVE_STEP = 1e-2


@dataclass(frozen=True)
class _Options(Rule):
    scale_invariant = True

    lr: float = None  # type: ignore[assignment]  # the optimizer makes it 1 under relative_step
    eps: tuple[Positive, float] = (1e-30, 1e-3)
    clip_threshold: Positive = 1.0
    decay_rate: Annotated[float, Range(least=-math.inf, below=0)] = -0.8
    beta1: Beta | None = None
    weight_decay: float = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False

    def __post_init__(self) -> None:
        if self.warmup_init and not self.relative_step:
            raise OptimizerError(
                "warmup_init warms up the relative step; set relative_step=True, or use a schedule"
            )

    def state(self) -> Mapping[str, State]:
        return {} if self.beta1 is None else {"exp_avg": State(beta=self.beta1)}

    def rate(self, shape: torch.Size) -> float:
        return float(self.lr) * (_LARGEST_RELATIVE_STEP if self.relative_step else 1)

    def _beta2(self, step: Tensor) -> Tensor:
        return 1 - step**self.decay_rate

    def _weight_scale(self, batch: Batch) -> Tensor | float:
        if not self.scale_parameter:
            return 1.0
        return batch.mean(self._weight_square).sqrt().clamp(min=self.eps[1])

    def _weight_square(self, e: Element) -> Tensor:
        return e.weight.square()

    def _stepped(self, e: Element, direction: Tensor, size: Tensor, scale: Tensor) -> Update:
        """The update along `direction`, whose mean square is `size`."""
        rate = self.lr * scale
        if self.relative_step:
            ceiling = 1e-6 * e.step if self.warmup_init else _LARGEST_RELATIVE_STEP
            rate = rate * e.step.rsqrt().clamp(max=ceiling)
        change, state = direction * (rate * update_clip(size, self.clip_threshold)), {}
        if self.beta1 is not None:
            state["exp_avg"] = change = self.beta1 * e["exp_avg"] + (1 - self.beta1) * change
        return {"weight": (1 - rate * self.weight_decay) * e.weight - change, **state}


@dataclass(frozen=True)
class AdafactorRule(_Options):
    """For matrices, or stacks of them in the last two dimensions."""

    shaped = True

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        return factor_shapes("exp_avg_sq", shape)

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) >= 2 and shape.numel() else UnfactoredAdafactorRule(**vars(self))

    def apply(self, batch: Batch) -> None:
        squares, beta2 = batch.means(self._square), self._beta2(batch.step)
        row, column = inverse_root_factors(batch, "exp_avg_sq", squares, self.eps[0], beta2)
        size = batch.mean(self._scaled_square, row=row, column=column)
        scale = self._weight_scale(batch)
        batch.update(self.update, row=row, column=column, size=size, scale=scale)

    def _square(self, e: Element) -> Tensor:
        return e.grad.square()

    def _scaled_square(self, e: Element, row: Tensor, column: Tensor) -> Tensor:
        return (e.grad * row * column).square()

    def update(
        self, e: Element, row: Tensor, column: Tensor, size: Tensor, scale: Tensor
    ) -> Update:
        return self._stepped(e, e.grad * row * column, size, scale)


@dataclass(frozen=True)
class UnfactoredAdafactorRule(_Options):
    """For vectors and scalars, which have a whole second moment."""

    def state(self) -> Mapping[str, State]:
        return {**super().state(), "exp_avg_sq": State(signed=False)}

    def apply(self, batch: Batch) -> None:
        size = batch.mean(self._scaled_square)
        batch.update(self.update, size=size, scale=self._weight_scale(batch))

    def _square(self, e: Element) -> Tensor:
        beta2 = self._beta2(e.step)
        return beta2 * e["exp_avg_sq"] + (1 - beta2) * (e.grad.square() + self.eps[0])

    def _scaled_square(self, e: Element) -> Tensor:
        return e.grad.square() / self._square(e)

    def update(self, e: Element, size: Tensor, scale: Tensor) -> Update:
        square = self._square(e)
        return {**self._stepped(e, e.grad / square.sqrt(), size, scale), "exp_avg_sq": square}


@register_optimizer("adafactor")
class Adafactor(Optimizer):
    """A drop-in for transformers' `Adafactor` (Shazeer and Stern 2018).

    For a matrix it keeps the row and column means of the squared gradient, not a whole moment.
    In a recipe the defaults are those of transformers' Trainer: `lr` is 1e-3, and `relative_step`
    and `scale_parameter` are off.

    Args:
        lr: The learning rate. Under `relative_step` leave it out: it starts at 1, and is a factor
            on the rule's own rate, which a schedule can change.
        eps: What is added to the squared gradient, and the least RMS for `scale_parameter`.
        clip_threshold: The largest RMS that an update may have, before the rate is applied.
        decay_rate: The second moment's beta at step t is `1 - t**decay_rate`.
        beta1: The momentum's beta. None keeps no momentum.
        scale_parameter: Multiply each parameter's rate by the RMS of its weights.
        relative_step: Use the rate `min(1e-2, 1 / sqrt(t))`.
        warmup_init: Under `relative_step`, use `1e-6 * t` in place of 1e-2.
    """

    rule = AdafactorRule
    _RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "lr": 1e-3,
        "relative_step": False,
        "scale_parameter": False,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 0.001),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        if defaults["lr"] is None and defaults["relative_step"]:
            defaults["lr"] = 1.0
        elif defaults["lr"] is None and groups and all("lr" in group for group in groups):
            defaults["lr"] = groups[0]["lr"]

    def _complete_group(self, group: Group) -> None:
        if group["lr"] is None and not group["relative_step"]:
            raise OptimizerError("relative_step=False leaves Adafactor without a rate; give lr")
        if group["lr"] is None:
            group["lr"] = 1.0
        if group["relative_step"] and number("lr", group["lr"]) != group.get("lr_scale", 1):
            raise OptimizerError(
                f"lr={group['lr']} cannot go with relative_step, which picks the rate itself; set "
                "relative_step=False, or leave lr out (in a recipe, make it 1)"
            )

    def load_state_dict(self, state_dict: StateDict, *, assign: bool = False) -> None:
        """Load this optimizer's state dict, or transformers', whose `lr` may be None."""
        groups = [
            {**group, "lr": 1.0} if group.get("lr", 1.0) is None else group
            for group in state_dict["param_groups"]
        ]
        super().load_state_dict({**state_dict, "param_groups": groups}, assign=assign)
