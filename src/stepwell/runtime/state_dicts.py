"""Fitting a saved state dict to an optimizer, without changing either."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import OptimizerError, listing
from stepwell.precision.masters import HIDDEN_NAMES
from stepwell.runtime.options import Group
from stepwell.runtime.state.fitting import misfit
from stepwell.runtime.state.layout import AVERAGE, NORM_AVERAGE, Layout

_OWN_OPTIONS = (
    *("backend", "state_bits", "master_bits", "gradient_release", "param_names", "state_device"),
    *("foreach", "fused", "capturable", "differentiable", "triton", "kahan_sum"),
)
"""These say how this optimizer runs, not where a run has got to, so loading leaves them alone."""

_OPTIONAL = frozenset({"max_exp_avg_sq", "projection", "momentum_buffer", AVERAGE, NORM_AVERAGE})
"""State that an option switches on and off, and that can start afresh."""

_HARMLESS = frozenset({"step", "RMS", "kahan_comp", *HIDDEN_NAMES})


def merged_groups(groups: Sequence[Group], saved_groups: Sequence[Group]) -> list[Group]:
    """The saved groups, with the options that they lack or must not set taken from `groups`."""
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise OptimizerError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but this optimizer's "
            f"are {sizes}; build it with the same groups"
        )
    return [
        {**own, **saved, **{name: own[name] for name in _OWN_OPTIONS if name in own}}
        for own, saved in zip(groups, saved_groups, strict=True)
    ]


def foreign(state: Mapping[str, Any], layout: Layout, *, needs_step: bool) -> str | None:
    """Why one parameter's saved `state` is not this rule's, as the end of a sentence about it."""
    wanted = [*layout.moment_names, *(["step"] if needs_step else [])]
    tensors = {name.removesuffix("_scale") for name, v in state.items() if isinstance(v, Tensor)}
    missing = [name for name in wanted if name not in state and name not in _OPTIONAL]
    if missing or tensors - _HARMLESS - _OPTIONAL - set(wanted):
        return (
            f"needs {listing(wanted, 8) or 'no state'}, but the state dict holds "
            f"{listing(state, 8)}; was it saved by another kind of optimizer?"
        )
    if problem := misfit(layout, state):
        return f"{problem}; was the state dict saved for another model?"
    return None


def load_uncast(optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Load into any optimizer, and undo torch's cast of the state to each parameter's dtype."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    optimizer.load_state_dict(dict(state_dict))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for key, param in zip(keys, params, strict=True):
        loaded = optimizer.state.get(param, {})
        for name, saved in state_dict["state"].get(key, {}).items():
            if isinstance(now := loaded.get(name), Tensor) and isinstance(saved, Tensor):
                loaded[name] = now if now.dtype == saved.dtype else saved.to(now.device, copy=True)
