"""Any torch optimizer's state dict, keyed by parameter name rather than by position."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.compat import zero_redundancy
from stepwell.errors import CheckpointError, listing
from stepwell.runtime.groups import parameters_in, parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.resume import Rules, resumed
from stepwell.runtime.state_dicts import load_uncast, unpack

Names = Mapping[Tensor, str]


def group_names(optimizer: torch.optim.Optimizer, names: Names) -> list[list[str]]:
    """Each group's parameters by name. One that `names` lacks is named for its place."""
    known = dict(names)
    return [
        [known.setdefault(p, f"group{g}.param{i}") for i, p in enumerate(group["params"])]
        for g, group in enumerate(optimizer.param_groups)
    ]


def has_torchs_layout(optimizer: torch.optim.Optimizer, state_dict: object) -> bool:
    """Whether the state dict has "state", and the optimizer's own groups with their "params"."""
    if not isinstance(state_dict, dict) or not isinstance(state_dict.get("state"), Mapping):
        return False
    groups = state_dict.get("param_groups", ())
    sizes = [len(group.get("params", ())) if isinstance(group, dict) else -1 for group in groups]
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


def named_state_dict(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Any]:
    return by_names(optimizer, optimizer.state_dict(), names)


def by_names(
    optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any], names: Names
) -> dict[str, Any]:
    state_dict = unpack(state_dict)
    by_key: dict[object, str] = {}
    groups = []
    for group, named in zip(state_dict["param_groups"], group_names(optimizer, names), strict=True):
        by_key.update(zip(group["params"], named, strict=True))
        options = {key: group[key] for key in sorted(group) if key != "param_names"}
        groups.append({**options, "params": named})
    state = {by_key.get(key, key): value for key, value in state_dict["state"].items()}
    return {**state_dict, "state": state, "param_groups": groups}


def check_same_names(now: set[str], saved: Mapping[str, Any]) -> None:
    """Raise unless `saved`, a named state dict, covers exactly these parameters."""
    then = {name for group in saved["param_groups"] for name in group["params"]}
    problems = [f"has no state for {listing(sorted(now - then))}"] if now - then else []
    problems += [f"trained {listing(sorted(then - now))} as well"] if then - now else []
    if problems:
        raise CheckpointError(
            f"the saved optimizer {' and '.join(problems)}; train the same parameters, or start "
            "a new run from these weights with weights_only=True"
        )


def load_named_state_dict(
    optimizer: torch.optim.Optimizer,
    names: Names,
    saved: Mapping[str, Any],
    *,
    assign: bool,
    quiet: bool = False,
) -> None:
    """Load a named state dict of the same parameters, however it grouped them.

    If `quiet`, the caller tells the user which options the program has changed.
    """
    saved = unpack(saved)
    rules = optimizer.resume_rules() if isinstance(optimizer, GuardedOptimizer) else Rules()
    with resumed(optimizer, group_names(optimizer, names), saved, rules, quiet=quiet) as groups:
        load_exactly(optimizer, {**saved, "param_groups": groups}, assign=assign)


def load_exactly(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], *, assign: bool = False
) -> None:
    """Load an unpacked state dict by position into any optimizer, with no cast of its tensors."""
    if isinstance(optimizer, Optimizer):
        optimizer.load_state_dict(state_dict, assign=assign)
    elif isinstance(optimizer, GuardedOptimizer):
        optimizer.load_state_dict(state_dict)
    elif zero_redundancy.is_wrapper(optimizer):
        inner, groups = zero_redundancy.inner_of(optimizer), state_dict["param_groups"]
        keys = dict(zip(parameters_of(optimizer), parameters_in(groups), strict=True))
        own = [
            {**saved, "params": [keys[param] for param in group["params"]]}
            for saved, group in zip(groups, inner.param_groups, strict=True)
        ]
        states = {k: state_dict["state"][k] for k in parameters_in(own) if k in state_dict["state"]}
        load_exactly(inner, {**state_dict, "state": states, "param_groups": own}, assign=assign)
        zero_redundancy.take_inner_options(optimizer)
    else:
        load_uncast(optimizer, state_dict)
