"""The numbers that a rule keeps for a whole group, such as Prodigy's step size.

They live in the group, under the rule's names, as tensors that are updated in place on the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.distributed.shards import shard_of
from stepwell.distributed.topology import Topology
from stepwell.kernels.decision import Slot
from stepwell.kernels.program import widest_float
from stepwell.rule import Rule
from stepwell.runtime.grad_stats import total
from stepwell.runtime.launches.batch import Batch
from stepwell.runtime.launches.passes import Passes, Progress
from stepwell.runtime.options import Group
from stepwell.runtime.settings import Settings


class Transition(NamedTuple):
    before: Mapping[str, Tensor]
    after: Mapping[str, Tensor]


def has_group_state(kind: type[Rule]) -> bool:
    return kind.group_state is not Rule.group_state


def advance_groups(
    groups: Sequence[Group],
    settings: Sequence[Settings],
    batches: Sequence[tuple[Batch, Passes]],
    topology: Topology,
    decision: Tensor,
    progress: Progress,
) -> list[Transition]:
    """Take each group's numbers one step on, unless the step is skipped."""
    before = [
        {name: value.clone() for name, value in _state(groups, index, each.rule, decision).items()}
        for index, each in enumerate(settings)
    ]
    sums: dict[str, Tensor] = {}
    for batch, passes in batches:
        for name, values in passes.rule.sums(
            replace(passes, group_state=before[batch.group])
        ).items():
            part = total(values / _copies(batch, topology, values)).to(decision)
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
        progress.begin_write()
        for name, value in after.items():
            group[name].copy_(value)
        transitions.append(Transition(state, after))
    return transitions


def _state(groups: Sequence[Group], index: int, rule: Rule, decision: Tensor) -> dict[str, Tensor]:
    """A group that joins a run starts afresh, or as the first group is if they share sums."""
    group, source = groups[index], groups[0] if type(rule).sums is not Rule.sums else {}
    dtype, device = widest_float(decision.device), decision.device
    for name, first in rule.group_state().items():
        value = group.get(name)
        if not isinstance(value, Tensor) or (value.dtype, value.device) != (dtype, device):
            value = source.get(name, first) if value is None else value
            group[name] = torch.as_tensor(value, dtype=dtype).to(device, copy=True)
    return {name: group[name] for name in rule.group_state()}


def _copies(batch: Batch, topology: Topology, values: Tensor) -> Tensor | int:
    """How many ranks have each parameter's sum. That of a DTensor is over all its shards."""
    if not topology.is_split:
        return 1
    shards = (
        torch.Size(s.cuts.values()).numel() if (s := shard_of(p)) else 1 for p in batch.params
    )
    return values.new_tensor(
        [topology.replicas(p) * n for p, n in zip(batch.params, shards, strict=True)]
    )


def _over_ranks(sums: dict[str, Tensor], topology: Topology, decision: Tensor) -> dict[str, Tensor]:
    """A rank without gradients has no sums, and must learn their names."""
    known = topology.side_group().gather_objects(sorted(sums))
    if not (names := max(known, key=len)):
        return {}
    own = torch.stack([sums.get(name, decision.new_zeros(())) for name in names])
    return dict(zip(names, total(topology.gather(own)), strict=True))
