"""Checking parameters and sorting them into batches, and then making their state ready."""

import math
from collections.abc import Container, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stepwell.distributed.shards import Shard, block_of, is_dtensor, local
from stepwell.distributed.topology import Topology
from stepwell.kernels.backends import backend_for
from stepwell.names import canonical
from stepwell.rule import Rule
from stepwell.runtime.checks import check_idle, check_pair, readable_gradient
from stepwell.runtime.groups import Group, parameters_in, require
from stepwell.runtime.guarded import WriteFlag
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.fitting import StateDict, fitted, misfit
from stepwell.runtime.state.layout import Layout, layout_for, shard_for
from stepwell.runtime.state.placement import slab_for, wait_for_kernels
from stepwell.runtime.update.batch import ParamBatch
from stepwell.runtime.update.sharded import ShardedBatch

_SHAPED_ELEMENTS = 2**23
"""A shaped rule may need temporaries the size of its batch, so that is bounded."""

States = MutableMapping[Tensor, StateDict]


class Member(NamedTuple):
    param: Tensor
    group: int
    layout: Layout
    like: Tensor
    """What this rank holds of its gradient, or of itself if it has no gradient now."""


def members_of(
    settings: Sequence[Settings],
    lists: Sequence[Sequence[Tensor]],
    states: States,
    groups: Sequence[Group],
    ready: Container[int] | None,
    mesh: DeviceMesh | None,
) -> Iterator[Member]:
    """The parameters that have a gradient, and those that have state and may get one later.

    With `ready`, only the parameters with those ids count as having a gradient.
    `mesh` has the ranks that divide the state under `shard_state`.
    """
    seen: set[int] = set()
    for index, (each, params) in enumerate(zip(settings, lists, strict=False)):
        layouts = cache(partial(layout_for, each))
        for param in params:
            if id(param) in seen:  # a tied weight may be listed twice
                continue
            seen.add(id(param))
            grad = readable_gradient(param) if ready is None or id(param) in ready else None
            if grad is not None:
                require(groups, param, check_pair(param, grad))
            else:
                require(groups, param, check_idle(param))
                if not states.get(param) or check_pair(param, param):
                    continue
            dtype = (param.grad_dtype or param.dtype) if grad is None else grad.dtype
            layout = layouts(param.shape, param.dtype, dtype, shard_for(each, param, mesh))
            if (problem := misfit(layout, states.get(param, {}))) is None:
                yield Member(
                    param, index, layout, local(param).detach() if grad is None else local(grad)
                )
            elif grad is not None:
                require(groups, param, f"{problem}; delete its entry in optimizer.state")


def batches_of(
    members: Sequence[Member],
    settings: Sequence[Settings],
    states: States,
    groups: Sequence[Group],
    writing: WriteFlag,
    replicas: Topology | None,
) -> list[ParamBatch]:
    """Allocates whatever state is missing."""
    kinds: dict[Hashable, list[Member]] = {}
    any_shape = cache(_of_any_shape)
    for member in members:
        param, group, layout, like = member
        rule, extras = settings[group].rule.for_shape(layout.shape), settings[group].extras
        backend_for(extras.backend, like.device)  # it may refuse
        # A tensor that needs copies would slow its batch. But all ranks must have the same batches.
        direct = is_dtensor(param) or layout.program.can_walk([like, param])
        kind = group, rule, any_shape(layout), like.device, direct
        kinds.setdefault(kind, []).append(member)

    _fit_states(members, states)
    batches, labels = [], _labels(groups)
    for alike in kinds.values():
        _, group, layout, like = alike[0]
        each = settings[group]
        most = _batch_size(each.rule.for_shape(layout.shape), layout, replicas)
        for start in range(0, len(alike), most):
            some = alike[start : start + most]
            params = [member.param for member in some]
            scalars = _stack_scalars(layout, params, states)
            state = ([local(states[p][name]) for p in params] for name in layout.program.state)
            shards = [member.layout.shard for member in some]
            likes = [
                m.like if is_dtensor(m.param) else block_of(m.like, m.layout.shard) for m in some
            ]
            columns = [likes, list(map(block_of, params, shards)), *state]
            noise = (_noise_key(labels[id(param)], each.extras.seed) for param in params)
            pairs = list(zip(noise, map(_start, shards), strict=True))
            keys = torch.from_numpy(np.array(pairs).astype(np.int32)).to(like.device)
            make = ParamBatch if layout.shard is None else ShardedBatch
            batch = make(params, group, each, layout, columns, scalars, keys, writing, replicas)
            if not is_dtensor(params[0]):
                batch.own_rows = [shard.slices[0] for shard in shards if shard is not None]
            batches.append(batch)
    return batches


def _labels(groups: Sequence[Group]) -> dict[int, str]:
    """What seeds each parameter's noise, by its id. It is the same in every process."""
    params = parameters_in(groups)
    names = [name for group in groups for name in group.get("param_names", ())]
    labels = names if len(names) == len(params) else map(str, range(len(params)))
    return dict(zip(map(id, params), labels, strict=True))


def _stack_scalars(layout: Layout, params: Sequence[Tensor], states: States) -> dict[str, Tensor]:
    """Make each count a view of one vector, and likewise any other state of one number."""
    vectors = {}
    for name in ("step", *(name for name, shape in layout.statistics if not shape)):
        vectors[name] = vector = torch.stack([states[param][name] for param in params])
        for param, view in zip(params, vector.unbind(), strict=True):
            states[param][name] = view
    return vectors


def _start(shard: Shard | None) -> int:
    """The index in the whole parameter of this rank's first element."""
    if shard is None:
        return 0
    return sum(at * math.prod(shard.whole[dim + 1 :]) for dim, at in enumerate(shard.offset))


def _batch_size(rule: Rule, layout: Layout, replicas: Topology | None) -> int:
    most = max(1, _SHAPED_ELEMENTS // max(1, layout.shape.numel() * layout.program.shaped))
    ranks = layout.shard.mesh.size() if layout.shard else replicas.size if replicas else 1
    if not (matrices := rule.matrix_count(layout.shape)):
        return most
    enough = -(-ranks // matrices)  # for a matrix on every rank
    return -(-most // enough) * enough


def _fit_states(members: Sequence[Member], states: States) -> None:
    wait_for_kernels(m.param for m in members if _has_host_tensors(states.get(m.param, {})))
    taken: set[int] = set()
    with slab_for(member.layout for member in members) as slab:
        for param, _, layout, _ in members:
            state = states[param]
            places = [local(v).data_ptr() for v in state.values() if isinstance(v, Tensor)]
            places = [place for place in places if place]
            shared = len(set(places)) < len(places) or not taken.isdisjoint(places)
            states[param] = fitted(layout, state, param, slab, copy=shared)
            taken.update(local(tensor).data_ptr() for tensor in states[param].values())


def _has_host_tensors(state: StateDict) -> bool:
    return any(isinstance(value, Tensor) and local(value).is_cpu for value in state.values())


def _of_any_shape(layout: Layout) -> Layout:
    if layout.program.shaped:
        return layout
    shard = layout.shard and replace(layout.shard, whole=torch.Size())
    return replace(layout, shape=torch.Size(), shard=shard)


def _noise_key(label: str, seed: int) -> int:
    return xxhash.xxh32_intdigest(f"{seed}:{canonical(label)}".encode()) - 2**31
