"""The numbers that a rule keeps for a whole group, such as Prodigy's step size.

They live in the group, under the rule's names, as floats until the first step and then as tensors
on the device. Under `capturable` those are updated in place, where a CUDA graph finds them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.compat.devices import widened
from stepwell.distributed.shards import shard_of
from stepwell.distributed.topology import Topology
from stepwell.kernels.decision import Slot
from stepwell.kernels.uploads import uploaded
from stepwell.rule import Rule
from stepwell.runtime.grad_stats import total
from stepwell.runtime.groups import Group
from stepwell.runtime.guarded import WriteFlag
from stepwell.runtime.settings import Settings
from stepwell.runtime.update.batch import ParamBatch


class Transition(NamedTuple):
    """A group's numbers before and after one step."""

    before: Mapping[str, Tensor]
    after: Mapping[str, Tensor]


def has_group_state(kind: type[Rule]) -> bool:
    return kind.group_state is not Rule.group_state


def start_group_state(groups: Sequence[Group], rule: Rule) -> None:
    """The last group starts afresh, or as the first group is now if they share sums."""
    source = groups[0] if type(rule).sums is not Rule.sums else {}
    for name, first in rule.group_state().items():
        groups[-1].setdefault(name, float(source.get(name, first)))


def advance_groups(
    groups: Sequence[Group],
    settings: Sequence[Settings],
    batches: Sequence[ParamBatch],
    topology: Topology,
    decision: Tensor,
    writing: WriteFlag,
) -> list[Transition]:
    """Take each group's numbers one step on, unless the step is skipped."""
    before = [_copied(*pair, decision) for pair in zip(groups, settings, strict=True)]
    sums: dict[str, Tensor] = {}
    for batch in batches if type(settings[0].rule).sums is not Rule.sums else ():
        batch.group_state, batch.next_group_state = before[batch.group], {}
        for name, values in batch.rule.sums(batch).items():
            part = total(widened(values) / _copies(batch, topology)).to(decision)
            sums[name] = sums[name] + part if name in sums else part
    if type(settings[0].rule).sums is not Rule.sums:
        if topology.is_split:
            sums = _over_ranks(sums, topology, decision)
        if not sums:  # no parameter has a gradient
            return [Transition(state, state) for state in before]

    made, transitions = decision[Slot.SKIP] == 0, []
    for group, each, state in zip(groups, settings, before, strict=True):
        changes = each.rule.next_group_state(state, sums)
        after = {**state, **{n: v.to(state[n]).where(made, state[n]) for n, v in changes.items()}}
        writing.is_set = True
        for name, value in after.items():
            in_place = each.extras.capturable and _is_like(group.get(name), value)
            group[name] = group[name].copy_(value) if in_place else value
        transitions.append(Transition(state, after))
    return transitions


def _copied(group: Group, settings: Settings, decision: Tensor) -> dict[str, Tensor]:
    device = decision.device
    return {
        name: torch.as_tensor(group.get(name, first), dtype=torch.float64, device=device).clone()
        for name, first in settings.rule.group_state().items()
    }


def _is_like(old: object, new: Tensor) -> bool:
    return isinstance(old, Tensor) and (old.dtype, old.device) == (new.dtype, new.device)


def _copies(batch: ParamBatch, topology: Topology) -> Tensor | int:
    """How many ranks have each parameter's sum. That of a DTensor is over all its shards."""
    if not topology.is_split:
        return 1
    shards = (
        torch.Size(s.cuts.values()).numel() if (s := shard_of(p)) else 1 for p in batch.params
    )
    copies = [topology.replicas(p) * n for p, n in zip(batch.params, shards, strict=True)]
    return uploaded(copies, batch.device)


def _over_ranks(sums: dict[str, Tensor], topology: Topology, decision: Tensor) -> dict[str, Tensor]:
    """A rank without gradients has no sums, and must learn their names."""
    known = topology.side_group().gather_objects(sorted(sums))
    if not (names := max(known, key=len)):
        return {}
    own = torch.stack([sums.get(name, decision.new_zeros(())) for name in names])
    return dict(zip(names, total(topology.gather(own)), strict=True))
