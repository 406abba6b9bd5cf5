"""The options that every optimizer has, and checks for those of its own."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, listing, suggestion
from stepwell.kernels.backends import BACKENDS
from stepwell.precision.codecs import STATE_BITS
from stepwell.precision.masters import MASTER_BITS

Group = dict[str, Any]


class Extras(TypedDict, total=False):
    """The keyword arguments that stepwell adds to each original's."""

    max_grad_norm: float | None
    """Clip the global L2 norm of all groups' gradients. None or 0 is off."""
    max_grad_value: float | None
    """Clip each gradient element, after the norm. None or 0 is off."""
    state_bits: int
    """32, 16, 8 or 4: the precision of the moments."""
    master_bits: int
    """32, 24 or 16: the precision of the value behind a bf16 weight."""
    seed: int
    """For rounding noise and random projections."""
    gradient_release: bool
    """Update each parameter during backward, and free its gradient."""
    backend: str
    """"numba" (CPU), "triton" (CUDA), "reference" (plain torch, any device), or "auto"."""
    topology: Topology | None
    """What the parameters do not show about the run's ranks. It holds for all groups."""


DEFAULT_EXTRAS: Extras = {
    "max_grad_norm": None,
    "max_grad_value": None,
    "state_bits": 32,
    "master_bits": 32,
    "seed": 0,
    "gradient_release": False,
    "backend": "auto",
}


def common_options(group: Group) -> dict[str, Any]:
    """What every rule reads, as plain numbers. They may be edited, so each step checks them."""
    for name in ("capturable", "differentiable"):
        if group.get(name):
            raise OptimizerError(f"{name}=True is not supported; use torch.optim for that")
    choice("state_bits", group["state_bits"], STATE_BITS)
    choice("master_bits", group["master_bits"], MASTER_BITS)
    choice("backend", group["backend"], BACKENDS)
    _limit("max_grad_norm", group)
    return {
        # torch's recursive schedulers can undershoot zero by a rounding error.
        "lr": number("lr", group["lr"], slack=1e-15),
        "weight_decay": number("weight_decay", group.get("weight_decay", 0)),
        "max_grad_value": _limit("max_grad_value", group),
        "maximize": bool(group.get("maximize")),
        "seed": whole_number("seed", group["seed"]),
    }


def global_clip(groups: Sequence[Group]) -> float:
    """The limit on the norm, having checked all that belongs to the whole optimizer."""
    shared: Mapping[str, set[Any]] = {
        "max_grad_norm": {_limit("max_grad_norm", group) for group in groups},
        "backend": {group["backend"] for group in groups},
        "gradient_release": {bool(group["gradient_release"]) for group in groups},
    }
    for name, values in shared.items():
        if len(values) > 1:
            raise OptimizerError(
                f"{name} holds for all groups at once, but they have "
                f"{listing(sorted(map(str, values)))}; give every group the same value"
            )
    limit: float = shared["max_grad_norm"].pop()
    if limit and shared["gradient_release"].pop():
        raise OptimizerError(
            "gradient_release frees each gradient before the global norm is known, so it cannot "
            "clip by norm; clip by value, use StableAdamW, or turn gradient_release off"
        )
    return limit


def number(
    name: str,
    value: object,
    *,
    below: float = math.inf,
    positive: bool = False,
    slack: float = 0.0,
) -> float:
    """The option `name` as a float from 0 up, from a number or a tensor of one element."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, float | numbers.Real):
        raise OptimizerError(f"{name}={value!r} is a {type(value).__name__}; give a number")
    result = float(value)
    if not -slack <= result < below or (positive and result == 0):
        lower = "above 0" if positive else "0 or more"
        upper = f"below {below:g}" if below < math.inf else "finite"
        raise OptimizerError(f"{name}={value!r} is out of range; make it {lower}, and {upper}")
    return result


def limit(name: str, value: object) -> float:
    """A clipping limit, where 0 stands for None and for infinity too."""
    return 0.0 if value is None or value == math.inf else number(name, value)


def whole_number(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise OptimizerError(f"{name}={value!r} is not a whole number from {least} up; give one")
    return int(value)


def several(name: str, values: object, count: int, **bounds: Any) -> list[float]:
    if not isinstance(values, Sequence | Tensor) or isinstance(values, str) or len(values) != count:
        raise OptimizerError(f"{name}={values!r} is not {count} numbers; give a tuple of {count}")
    return [number(f"{name}[{index}]", values[index], **bounds) for index in range(count)]


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        hint = suggestion(str(value), map(str, choices))
        if not isinstance(value, str) or str(value).isdecimal():
            hint = f"choose from {', '.join(map(repr, choices))}"
        raise OptimizerError(f"{name}={value!r} is not available; {hint}")
    return value


def _limit(name: str, group: Group) -> float:
    return limit(name, group[name])
