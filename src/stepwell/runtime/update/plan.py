"""The launches of a step, prepared once for as long as its tensors and options stay the same.

A plan covers every parameter that has state. One without a gradient is a zero in a table, so
experts that come and go need no new plan.
"""

from array import array
from collections.abc import Container, Sequence
from itertools import accumulate, chain, compress, groupby, pairwise, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.distributed.shards import local, settled_gradient
from stepwell.distributed.topology import Topology
from stepwell.kernels.backends import backend_for
from stepwell.kernels.layout import is_walkable
from stepwell.kernels.protocol import Measure
from stepwell.kernels.uploads import AddressTable
from stepwell.runtime.grad_stats import GradStats, replicas_of
from stepwell.runtime.settings import Settings
from stepwell.runtime.update.batch import Batch, States
from stepwell.runtime.update.passes import Passes, Progress
from stepwell.runtime.update.sorting import Member
from stepwell.runtime.update.tensor_checks import FixedGuard, GradientGuard

_GRAD = attrgetter("grad")


class Tensors(NamedTuple):
    """One step's tensors, checked against the plan."""

    grads: tuple[Any, ...]
    """This rank's part of each gradient, or None."""
    addresses: "array[int]"
    fixed: list[list[list[Tensor]]]
    """For each batch, its weights and then each kind of state."""


class Measured(NamedTuple):
    stats: GradStats
    tables: list[tuple[Tensor, Tensor]]
    """For each launch that measured, the gradients' addresses and sizes on its device."""


class _Meter(NamedTuple):
    rows: slice
    table: AddressTable
    measure: Measure


class Plan:
    def __init__(
        self,
        settings: Sequence[Settings],
        groups: Sequence[Sequence[Tensor]],
        members: Sequence[Member],
        batches: Sequence[Batch],
        states: States,
        topology: Topology,
    ) -> None:
        self._positions: list[list[int]] = []
        self._owners: list[Tensor] = []
        self._forms, self.topology = [each.form for each in settings], topology
        self._lengths, self._all = list(map(len, groups)), list(chain(*groups))
        likes = {id(member.param): member.like for member in members}
        self._outsiders = [param for param in self._all if id(param) not in likes]

        # Batches whose gradients one launch can measure are next to each other.
        def kind(batch: Batch) -> tuple[str, str, bool]:
            walkable = all(is_walkable([likes[id(param)]]) for param in batch.params)
            return str(batch.device), str(batch.layout.program.grad_dtype), walkable

        kinds = dict(zip(batches, map(kind, batches), strict=True))
        order = list(dict.fromkeys(kinds.values()))
        self.batches = sorted(batches, key=lambda batch: order.index(kinds[batch]))
        self.params = [param for batch in self.batches for param in batch.params]
        edges = accumulate((len(batch.params) for batch in self.batches), initial=0)
        self._rows = dict(
            zip(self.batches, (slice(*pair) for pair in pairwise(edges)), strict=True)
        )
        ordered = [likes[id(param)] for param in self.params]
        self._meters: list[_Meter] = []
        self._places: list[tuple[int, int]] = []
        for _, run in groupby(self.batches, kinds.get):
            first, *_ = alike = list(run)
            rows = slice(self._rows[first].start, self._rows[alike[-1]].stop)
            self._places += [(len(self._meters), self._rows[b].start - rows.start) for b in alike]
            backend = backend_for(settings[first.group].extras.backend, first.device)
            measure = backend.prepare_measure(ordered[rows], first.layout.program.grad_dtype)
            table = AddressTable(rows.stop - rows.start, first.device)
            self._meters.append(_Meter(rows, table, measure))

        self._has_shards = any(batch.layout.shard is not None for batch in batches)
        dtypes = [b.layout.program.grad_dtype for b in self.batches for _ in b.params]
        self._gradient_guard = GradientGuard(ordered, dtypes)
        fixed = self._fixed(states)
        shaped = [
            batch.layout.program.ordered and column is columns[0]
            for batch, columns in zip(self.batches, fixed, strict=True)
            for column in columns
            for _ in column
        ]
        self._fixed_guard = FixedGuard(_flattened(fixed), shaped)
        device = self.batches[0].device if batches else torch.device("cpu")
        self.replicas = replicas_of(self.params, topology, device)

    def fetch(
        self,
        settings: Sequence[Settings],
        groups: Sequence[Sequence[Tensor]],
        states: States,
        ready: Container[int] | None = None,
    ) -> Tensors | None:
        """This step's tensors, or None if the plan no longer holds.

        With `ready`, only the parameters with those ids count as having a gradient.
        """
        if list(map(len, groups)) != self._lengths or not all(map(is_, chain(*groups), self._all)):
            return None
        if [each.form for each in settings] != self._forms:
            return None
        for batch in self.batches:
            if not batch.adopt(settings[batch.group]):
                return None
        for param in self._outsiders:
            if param.grad is not None and (ready is None or id(param) in ready):
                return None
        fixed = self._fixed(states)
        if not self._fixed_guard.holds(_flattened(fixed)):
            return None
        grads: tuple[Any, ...]
        if self._has_shards:
            grads = tuple(local(settled_gradient(param)) for param in self.params)  # type: ignore[arg-type]
        else:
            grads = tuple(map(_GRAD, self.params))
        if ready is not None:
            pairs = zip(self.params, grads, strict=True)
            grads = tuple(grad if id(param) in ready else None for param, grad in pairs)
        addresses = self._gradient_guard.addresses(grads)
        return None if addresses is None else Tensors(grads, addresses, fixed)

    def measure(self, tensors: Tensors) -> Measured:
        tables = []
        for rows, table, measure in self._meters:
            addresses = table.holding(tensors.addresses[rows])
            tables.append((addresses, measure(tensors.grads[rows], addresses)))
        return Measured(GradStats.of(self.params, [sizes for _, sizes in tables]), tables)

    def passes(
        self, tensors: Tensors, measured: Measured, decision: Tensor, progress: Progress
    ) -> list[tuple[Batch, Passes]]:
        """For each batch that has a gradient. Last first, as those gradients are still cached."""
        result = []
        for batch, fixed, (meter, first) in zip(
            self.batches, tensors.fixed, self._places, strict=True
        ):
            grads = tensors.grads[rows := self._rows[batch]]
            if any(tensors.addresses[rows]):
                tables = measured.tables[meter]
                passes = batch.passes([grads, *fixed], *tables, first, decision, progress)
                result.append((batch, passes))
        return result[::-1]

    def mark_written(self, tensors: Tensors) -> None:
        """Autograd cannot see a write through a raw pointer. No graph holds the state."""
        written = list(compress(self.params, tensors.addresses))
        if self._has_shards:
            written += map(local, written[:])
        torch.autograd.graph.increment_version(written)

    def _fixed(self, states: States) -> list[list[list[Tensor]]]:
        if len(states) > 2 * len(self.params):  # as for one bucket of many
            entries = [list(map(states.get, b.params, repeat({}))) for b in self.batches]
            return list(map(Batch.tensors, self.batches, entries))
        # A tensor's hash is a Python method, so the entries are found by their places instead.
        if (
            len(states) != len(self._owners)
            or not self._positions
            or not all(map(is_, states, self._owners))
        ):
            self._owners = list(states)
            places = {id(param): index for index, param in enumerate(self._owners)}
            self._positions = [[places.get(id(p), -1) for p in b.params] for b in self.batches]
        entry_at = [*states.values(), {}].__getitem__
        entries = [list(map(entry_at, positions)) for positions in self._positions]
        return list(map(Batch.tensors, self.batches, entries))


def _flattened(fixed: list[list[list[Tensor]]]) -> tuple[Tensor, ...]:
    return tuple(chain.from_iterable(chain.from_iterable(fixed)))
