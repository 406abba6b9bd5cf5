"""Parameters that one launch updates."""

import math
from collections.abc import Mapping, MutableMapping
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_not
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.distributed.shards import local, settled_gradient, shard_of
from stepwell.kernels.protocol import Backend, Columns, widest_float
from stepwell.rule import Options
from stepwell.runtime.passes import Passes
from stepwell.runtime.sharded import ShardedPasses
from stepwell.runtime.state import Layout, State

States = MutableMapping[Tensor, State]

GRAD, _DTYPE, _LAYOUT, _NBYTES = map(attrgetter, ("grad", "dtype", "layout", "nbytes"))


class Batch:
    """Its parameters have one program, and for a shaped rule one shape: those of `layout`."""

    def __init__(
        self, layout: Layout, backend: Backend, keys: dict[Tensor, int], states: States
    ) -> None:
        """`keys` has the parameters, whose state is ready, and the key of each one's noise."""
        self._layout, self.params, self._backend = layout, list(keys), backend
        device, program = self.params[0].device, layout.program
        self._keys = torch.tensor(list(keys.values()), dtype=torch.int32, device=device)
        sizes = [max(1, param.numel()) for param in keys]
        self._sizes = torch.tensor(sizes, dtype=widest_float(device), device=device)
        # Each count is a view of one vector, which a single operation reads or advances.
        self._steps = torch.stack([states[param]["step"] for param in keys])
        self._step_views = self._steps.unbind()
        for param, step in zip(keys, self._step_views, strict=True):
            states[param]["step"] = step
        self._starts = None
        if layout.shard is not None:
            self._starts = torch.tensor(list(map(_start, keys)), device=device).to(torch.int32)
        self._names = layout.names
        self._ids = list(map(id, keys))
        self._columns = self._gather([states[param] for param in keys], list(map(GRAD, keys)))
        self._launch = backend.prepare(program, self.columns)
        self._is_flat = not program.ordered and all(map(Tensor.is_contiguous, chain(*self.columns)))
        self._fingerprint = _fingerprint(self._columns, self._is_flat)

    @property
    def columns(self) -> Columns:
        """This step's tensors for the program's fields."""
        return self._columns[: len(self._layout.program.fields)]

    def refresh(self, states: Mapping[int, State], grads: Mapping[int, Tensor | None]) -> bool:
        """Take this step's tensors, by each parameter's id. Says whether the launch still fits."""
        own: list[State] = list(map(states.get, self._ids, repeat({})))
        self._columns = self._gather(own, list(map(grads.get, self._ids)))
        return (
            bool(self._columns) and _fingerprint(self._columns, self._is_flat) == self._fingerprint
        )

    def let_go(self) -> None:
        self._columns = []

    def update(self, options: Options, factor: Tensor, skip: Tensor) -> None:
        skip = skip.to(self._steps.device)
        shard = self._layout.shard
        passes = (Passes if shard is None else partial(ShardedPasses, shard=shard))(
            layout=self._layout,
            backend=self._backend,
            launch=self._launch,
            columns=self.columns,
            state=dict(zip(self._names, self._columns[2:], strict=True)),
            step=self._steps.to(self._sizes.dtype) + 1,
            sizes=self._sizes,
            keys=self._keys,
            starts=self._starts,
            scaling=(
                -factor if options["maximize"] else factor,
                options["max_grad_value"] or math.inf,
            ),
            skip=skip,
        )
        self._layout.program.rule.apply(passes, options)
        self._steps.add_(~skip)
        if shard is not None:  # the kernels have marked only the local tensors as written
            torch.autograd.graph.increment_version(self.params)

    def _gather(self, own: list[State], grads: list[Any]) -> Columns:
        steps, *state = (list(map(dict.get, own, repeat(name))) for name in ("step", *self._names))
        if sharded := self._layout.shard is not None:
            grads = list(map(settled_gradient, self.params))
        intact = (
            not any(map(is_not, steps, self._step_views))
            and all(issubclass(kind, Tensor) for kind in set(map(type, chain(*state))))
            and set(map(_LAYOUT, grads)) == {torch.strided}
        )
        columns = cast(Columns, [grads, self.params, *state]) if intact else []
        return [list(map(local, column)) for column in columns] if sharded else columns


def _start(param: Tensor) -> int:
    """The index in the whole parameter of this rank's first element."""
    shard = shard_of(param)
    assert shard is not None
    return sum(at * math.prod(shard.whole[dim + 1 :]) for dim, at in enumerate(shard.offset))


def _fingerprint(columns: Columns, is_flat: bool) -> list[list[object]]:
    """All that a launch assumes. Gradients may move, but not to address 0 (no memory).

    Strides are slow to fetch, and a launch that walks its tensors as vectors has no need of them.
    """
    grads, params, *state = columns
    seen, fixed = [*grads, *params], list(chain(params, *state))
    return [
        list(map(_DTYPE, seen)),
        list(map(Tensor.is_contiguous, seen) if is_flat else map(Tensor.stride, seen)),
        list(map(bool, map(Tensor.data_ptr, grads))),
        list(map(Tensor.data_ptr, fixed)),
        list(map(_NBYTES, seen)),
    ]
