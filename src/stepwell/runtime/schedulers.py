"""Keeping torch's schedulers in line with an optimizer whose rates or groups a resume changed.

A scheduler's own state dict would bring the old base rates back, and it is loaded after the
optimizer's, by code that we never see. An optimizer has no link to its schedulers either.
"""

from weakref import WeakKeyDictionary

import torch
from torch.optim.lr_scheduler import LRScheduler

from stepwell.compat.instances import instances_of

_CHANGED: WeakKeyDictionary[torch.optim.Optimizer, list[int]] = WeakKeyDictionary()


def note_changed_groups(optimizer: torch.optim.Optimizer, sources: list[int]) -> None:
    """`sources` has, for each group, the index of the group that the program built it in."""
    if any("initial_lr" in group for group in optimizer.param_groups):
        _CHANGED[optimizer] = sources
        _realign(optimizer, sources)


def realign_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Call this once the schedulers have been loaded too."""
    if _CHANGED and (sources := _CHANGED.pop(optimizer, None)):
        _realign(optimizer, sources)


def _realign(optimizer: torch.optim.Optimizer, sources: list[int]) -> None:
    groups = optimizer.param_groups
    for each in instances_of(LRScheduler):
        # A host may have wrapped the optimizer, and a scheduler may have failed to be built.
        if "optimizer" in (own := vars(each)) and each.optimizer.param_groups is groups:
            if "base_lrs" in own:
                each.base_lrs = [group["initial_lr"] for group in groups]
            each._last_lr = [group["lr"] for group in groups]
            for key in own.keys() & {"lr_lambdas", "min_lrs", "max_lrs"}:
                own[key] = [own[key][min(index, len(own[key]) - 1)] for index in sources]
