"""Options, as the fields of a dataclass declare them, and the checks that their types imply."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypedDict, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, suggestion
from stepwell.rule import Beta, Positive, Range, Rule, Scope

REQUIRED = dataclasses.MISSING
MAX_SPIKE_WINDOW = 10**6

_Count = Annotated[int, Range(least=1)]


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    """The options of the guarded step. A recipe has sections of its own for them."""

    max_grad_norm: Annotated[float | None, Scope.CONSTRUCTOR] = None
    max_grad_value: Annotated[float | None, Scope.CONSTRUCTOR] = None
    max_skips: Annotated[_Count | None, Scope.CONSTRUCTOR] = 10
    spike_sigmas: Annotated[Positive | None, Scope.CONSTRUCTOR] = None
    spike_window: Annotated[int, Range(2, MAX_SPIKE_WINDOW + 1), Scope.CONSTRUCTOR] = 128
    monitor_every: Annotated[_Count | None, Scope.CONSTRUCTOR] = None


@dataclass(frozen=True, kw_only=True)
class Extras(GuardOptions):
    """The options that stepwell adds to every rule's own. docs/optimizers.md describes them."""

    state_bits: Literal[32, 16, 8, 4] = 32
    master_bits: Literal[32, 24, 16] = 32
    seed: int = 0
    gradient_release: bool = False
    backend: Literal["auto", "reference", "numba", "triton"] = "auto"
    maximize: bool = False
    ema_decay: Beta | None = None
    ema_warmup: bool = False
    ema_power: Positive = 2 / 3
    cautious_decay: bool = False
    adaptive_clip: Annotated[float, Range(least=1)] | None = None
    state_device: Literal["cpu"] | None = None
    shard_state: bool = False
    capturable: bool = False
    differentiable: Annotated[bool, Scope.CONSTRUCTOR] = False

    def __post_init__(self) -> None:
        if self.differentiable:
            raise OptimizerError("differentiable=True is not supported; use torch.optim for that")


WHOLE_OPTIMIZER = (
    *("max_grad_norm", "max_skips", "spike_sigmas", "spike_window", "monitor_every"),
    *("backend", "gradient_release", "shard_state", "capturable"),
)
"""The options on which all groups must agree."""


class GuardArguments(TypedDict, total=False):
    """`GuardOptions`, as a type checker sees them in a call."""

    max_grad_norm: float | None
    max_grad_value: float | None
    max_skips: int | None
    spike_sigmas: float | None
    spike_window: int
    monitor_every: int | None


class SharedArguments(GuardArguments, total=False):
    """The keyword arguments that every optimizer has."""

    state_bits: int
    master_bits: int
    seed: int
    gradient_release: bool
    backend: Literal["auto", "reference", "numba", "triton"]
    maximize: bool
    ema_decay: float | None
    ema_warmup: bool
    ema_power: float
    cautious_decay: bool
    adaptive_clip: float | None
    state_device: Literal["cpu"] | torch.device | None
    shard_state: bool
    capturable: bool
    differentiable: bool
    topology: Topology | None


@dataclass(frozen=True)
class Option:
    name: str
    hint: Any
    default: Any
    """`REQUIRED` if it has none."""
    keyword_only: bool
    scope: Scope | None

    def checked(self, value: object) -> Any:
        """`value` as plain, immutable data of the option's type."""
        if self.scope is Scope.IGNORED:
            return None
        if self.name == "lr":  # torch's recursive schedulers can undershoot 0 by a rounding error
            return number("lr", value, slack=1e-15)
        if self.name in ("max_grad_norm", "max_grad_value"):
            return min(limit(self.name, value), torch.finfo(torch.float32).max) or None
        return _checked(self.name, self.hint, value)


@cache
def options_of(kind: type) -> Mapping[str, Option]:
    """The fields of a rule or of `Extras`, in the order of the constructor's arguments."""
    hints, options = get_type_hints(kind, include_extras=True), {}
    for field in sorted(dataclasses.fields(kind), key=lambda field: field.kw_only is True):
        hint, marks = unwrapped(hints[field.name])
        scope = next((mark for mark in marks if isinstance(mark, Scope)), None)
        _check_type(f"{kind.__name__}.{field.name}", hint)
        options[field.name] = Option(
            field.name, hints[field.name], field.default, field.kw_only is True, scope
        )
    return options


@cache
def all_options(kind: type[Rule]) -> Mapping[str, Option]:
    return {**options_of(kind), **options_of(Extras)}


def unwrapped(hint: Any) -> tuple[Any, tuple[object, ...]]:
    """A type without `Annotated`, and what that said about it."""
    return (hint.__origin__, hint.__metadata__) if get_origin(hint) is Annotated else (hint, ())


def range_of(marks: Sequence[object]) -> Range:
    return next((mark for mark in marks if isinstance(mark, Range)), Range())


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _check_type(name: str, hint: Any) -> None:
    if is_union(hint) or get_origin(hint) is tuple:
        for part in get_args(hint):
            _check_type(name, unwrapped(part)[0])
    elif hint not in (float, int, bool, str, NoneType, ...) and get_origin(hint) is not Literal:
        raise OptimizerError(
            f"the option {name} has the type {hint}; use float, int, bool, str, a Literal, or "
            "tuples and unions of those"
        )


def _checked(name: str, hint: Any, value: object) -> Any:
    hint, marks = unwrapped(hint)
    bounds, parts = range_of(marks), get_args(hint)
    if hint is float:
        return number(name, value, least=bounds.least, below=bounds.below, positive=bounds.positive)
    if hint is int:
        return whole_number(name, value, max(int(bounds.least), bounds.positive), bounds.below)
    if hint is bool:
        return bool(value)
    if get_origin(hint) is Literal:
        return choice(name, str(value) if isinstance(value, torch.device) else value, parts)
    if get_origin(hint) is tuple:
        return _several(name, parts, value)
    if is_union(hint):
        return _one_of(name, parts, value)
    if not isinstance(value, hint):
        raise OptimizerError(
            f"{name}={value!r} is a {type(value).__name__}; give a {hint.__name__}"
        )
    return value


def _several(name: str, parts: Sequence[Any], values: object) -> tuple[Any, ...]:
    is_sequence = isinstance(values, Sequence | Tensor) and not isinstance(values, str)
    items: Any = values if is_sequence else ()
    if parts[-1] is ...:
        if not is_sequence:
            raise OptimizerError(f"{name}={values!r} is no sequence; give a tuple or a list")
        parts = [parts[0]] * len(items)
    elif len(items) != (count := len(parts)):
        raise OptimizerError(f"{name}={values!r} is not {count} numbers; give a tuple of {count}")
    return tuple(_checked(f"{name}[{i}]", part, items[i]) for i, part in enumerate(parts))


def _one_of(name: str, parts: Sequence[Any], value: object) -> Any:
    """If no type fits, the error is the first type's."""
    if value is None and NoneType in parts:
        return None
    errors = []
    for part in parts:
        try:
            return _checked(name, part, value)
        except OptimizerError as error:
            errors.append(error)
    raise errors[0]


def number(
    name: str,
    value: object,
    *,
    least: float = 0,
    below: float = math.inf,
    positive: bool = False,
    slack: float = 0.0,
) -> float:
    """The option `name` as a float, from a number or a tensor of one element."""
    if type(value) is not float:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise OptimizerError(f"{name}={value!r} is a {type(value).__name__}; give a number")
    result = float(value)
    if not (least - slack <= result < below and result > (0 if positive else -math.inf)):
        lower = "above 0, and " if positive else f"{least:g} or more, and " * (least > -math.inf)
        upper = f"below {below:g}" if below < math.inf else "finite"
        raise OptimizerError(f"{name}={value!r} is out of range; make it {lower}{upper}")
    return result


def limit(name: str, value: object) -> float:
    """A clipping limit, where 0 stands for None and for infinity too."""
    return 0.0 if value is None or value == math.inf else number(name, value)


def whole_number(name: str, value: object, least: int = 0, below: float = math.inf) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= (result := int(value)) < below:  # type: ignore[call-overload]
        upper = "up" if below == math.inf else f"to {below - 1:,}"
        raise OptimizerError(
            f"{name}={value!r} is not a whole number from {least} {upper}; give one"
        )
    return int(result)


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        hint = suggestion(str(value), map(str, choices))
        if not isinstance(value, str) or str(value).isdecimal():
            hint = f"choose from {', '.join(map(repr, choices))}"
        raise OptimizerError(f"{name}={value!r} is not available; {hint}")
    return next(each for each in choices if each == value)
