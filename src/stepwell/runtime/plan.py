"""A step's tensors, checked and sorted into batches once, for as long as they stay the same.

Checking a parameter costs more than updating a small one. So later steps only compare a
fingerprint, which is gathered a whole column at a time. A plan keeps no gradient or state tensor
alive, so that they can be freed or offloaded between steps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from stepwell.distributed.shards import settled_gradient
from stepwell.distributed.topology import Topology
from stepwell.kernels.backends import backend_for
from stepwell.rule import Options
from stepwell.runtime.batch import Batch, States
from stepwell.runtime.checks import check_idle, check_pair
from stepwell.runtime.gradients import Controls, Meter, Reading
from stepwell.runtime.state import Demand, Layout

_SHAPED_ELEMENTS = 2**23
"""A shaped rule may need temporaries the size of its batch, so that is bounded."""


class Plan:
    def __init__(
        self,
        demands: Sequence[Demand],
        groups: Sequence[Sequence[Tensor]],
        states: States,
        labels: Mapping[Tensor, str],
        require: Callable[[Tensor, str | None], None],
        topology: Topology,
    ) -> None:
        """Check everything, and only then allocate whatever state is missing.

        `labels` seed each parameter's noise. `require` is given each parameter and what is wrong
        with it, and raises if anything is.
        """
        kinds: dict[tuple[int, Layout, torch.device, bool], dict[Tensor, Layout]] = {}
        seen: set[Tensor] = set()
        for index, (demand, params) in enumerate(zip(demands, groups, strict=True)):
            for param in params:
                if (grad := settled_gradient(param)) is None:
                    require(param, check_idle(param))
                if grad is None or param in seen:
                    continue
                seen.add(param)  # a tied weight may be listed twice
                require(param, check_pair(param, grad))
                layout = demand.layout(param, grad.dtype)
                if problem := layout.misfit(states.get(param, {})):
                    require(param, f"{problem}; delete its entry in optimizer.state")
                backend_for(demand.backend, param.device)
                kind = layout if layout.program.rule.shaped else _of_any_shape(layout)
                # Others would slow their batch. But all ranks must have the same batches.
                direct = layout.shard is not None or layout.program.can_walk([grad, param])
                kinds.setdefault((index, kind, param.device, direct), {})[param] = layout

        self._demands, self._active = demands, _active(groups, _gradients(groups))
        self._batches: list[tuple[int, Batch]] = []
        for (index, kind, device, _), layouts in kinds.items():
            for param, layout in layouts.items():
                states[param] = layout.conformed(states[param], param, copy=False)
            demand, params = demands[index], list(layouts)
            most = max(1, _SHAPED_ELEMENTS // max(1, kind.shape.numel()))
            for start in range(0, len(params), most):
                keys = {p: _key(labels[p], demand.seed) for p in params[start : start + most]}
                batch = Batch(kind, backend_for(demand.backend, device), keys, states)
                self._batches.append((index, batch))
        params = [param for _, batch in self._batches for param in batch.params]
        backend = demands[0].backend if demands else "auto"
        self._meter = Meter(params, self._grads(), backend, topology)

    def refresh(
        self, demands: Sequence[Demand], groups: Sequence[Sequence[Tensor]], states: States
    ) -> bool:
        """Fetch this step's tensors, and say whether the plan still holds."""
        if demands != self._demands:
            return False
        grads = _gradients(groups)
        if _active(groups, grads) != self._active:
            return False
        if len(grads) > 1:  # a tensor's hash is a Python method, and slow to call for thousands
            by_id = dict(zip(map(id, states), states.values(), strict=True))
        else:  # as under gradient release
            by_id = {id(p): states.get(p, {}) for params in groups for p in params}
        return all(batch.refresh(by_id, grads) for _, batch in self._batches)

    def run(self, options: Sequence[Options], max_norm: float, controls: Controls) -> Reading:
        """Measure and update, then let go of the tensors. `options` are each group's."""
        try:
            reading = self._meter.read(self._grads(), controls)
            factor = reading.factor(max_norm)
            for group, batch in reversed(self._batches):  # the last gradients read are still cached
                batch.update(options[group], factor, reading.skip)
        finally:
            for _, batch in self._batches:
                batch.let_go()
        return reading

    def _grads(self) -> list[Tensor]:
        return [grad for _, batch in self._batches for grad in batch.columns[0]]


def _of_any_shape(layout: Layout) -> Layout:
    shard = layout.shard and replace(layout.shard, whole=torch.Size())
    return replace(layout, shape=torch.Size(), shard=shard)


def _active(groups: Sequence[Sequence[Tensor]], grads: Mapping[int, object]) -> list[list[int]]:
    """Each group's parameters that have a gradient, by identity."""
    return [[key for key in map(id, params) if grads[key] is not None] for params in groups]


def _gradients(groups: Sequence[Sequence[Tensor]]) -> dict[int, Tensor | None]:
    return {id(param): param.grad for params in groups for param in params}


def _key(label: str, seed: int) -> int:
    return xxhash.xxh32_intdigest(f"{seed}:{label}".encode()) - 2**31
