"""Resuming an optimizer's groups under a recipe that may have changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepwell.runtime.named import Names, group_names
from stepwell.runtime.optimizer import Optimizer

Options = dict[str, Any]


def group_options(optimizer: torch.optim.Optimizer) -> list[Options]:
    """Each group's options as they are now, but for the rate, which the schedule decides."""
    others = "params", "param_names", "lr", *_group_state_names(optimizer)
    return [
        {key: value for key, value in group.items() if key not in others}
        for group in optimizer.param_groups
    ]


def regrouped(
    optimizer: torch.optim.Optimizer,
    names: Names,
    saved: Mapping[str, Any],
    built_then: Sequence[Options],
    built_now: Sequence[Options],
) -> dict[str, Any]:
    """`saved`, a named state dict, with the optimizer's present groups.

    An option that the new recipe builds differently takes the new value. Any other keeps its saved
    value, which the run may have edited.
    """
    earlier = {
        frozenset(group["params"]): (group, _at(built_then, index))
        for index, group in enumerate(saved["param_groups"])
    }
    groups = []
    for index, params in enumerate(group_names(optimizer, names)):
        now = _at(built_now, index)
        if match := earlier.get(frozenset(params)):
            group, then = match
            groups.append({**group, **_changed(group, then, now)})
        else:
            first, live = saved["param_groups"][0], optimizer.param_groups[index]
            progress = _only(first, *_group_state_names(optimizer))
            groups.append({**first, **live, **now, **progress, "params": params})
    return {**saved, "param_groups": groups}


def reapply(
    optimizer: torch.optim.Optimizer, built_then: Sequence[Options], built_now: Sequence[Options]
) -> None:
    """The same for groups that an engine has loaded already."""
    for index, group in enumerate(optimizer.param_groups):
        group.update(_changed(group, _at(built_then, index), _at(built_now, index)))


def _changed(saved: Options, then: Options, now: Options) -> Options:
    changed = {key: now[key] for key in now if not _same(then.get(key), now[key])}
    if saved.get("scheduled_decay"):  # the saved value was the schedule's
        changed |= {"scheduled_decay": False} | _only(now, "scheduled_decay", "weight_decay")
    return changed


def with_schedules(
    optimizer: torch.optim.Optimizer, built_now: Sequence[Options], built_then: Sequence[Options]
) -> list[Options]:
    """`built_now`, but for the options that follow from the schedule and its peaks."""
    # Of other libraries' optimizers, optimi's have a peak rate.
    peaks = optimizer._PEAK_OPTIONS if isinstance(optimizer, Optimizer) else ("max_lr",)
    keys = "weight_decay", "scheduled_decay", *peaks
    return [now | _only(_at(built_then, index), *keys) for index, now in enumerate(built_now)]


def _group_state_names(optimizer: torch.optim.Optimizer) -> list[str]:
    return optimizer._group_state_names() if isinstance(optimizer, Optimizer) else []


def _only(options: Options, *keys: str) -> Options:
    return {key: options[key] for key in keys if key in options}


def _at(built: Sequence[Options], index: int) -> Options:
    """A group that was added during a run was never built by a recipe."""
    return built[index] if index < len(built) else {}


def _same(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return first == second
