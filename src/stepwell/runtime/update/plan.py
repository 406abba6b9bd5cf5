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

from stepwell.distributed.rows import replica_mesh
from stepwell.distributed.shards import is_dtensor, local, settled_gradient
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.backends import backend_for
from stepwell.kernels.layout import is_walkable
from stepwell.kernels.protocol import Measure
from stepwell.kernels.uploads import AddressTable, is_capturing
from stepwell.runtime.grad_stats import GradStats, WeightSquares, replicas_of
from stepwell.runtime.groups import Group
from stepwell.runtime.guarded import WriteFlag
from stepwell.runtime.settings import Settings
from stepwell.runtime.update.batch import ParamBatch
from stepwell.runtime.update.divided import DividedWork
from stepwell.runtime.update.group_state import Transition, advance_groups, has_group_state
from stepwell.runtime.update.sorting import States, batches_of, members_of
from stepwell.runtime.update.tensor_checks import FixedTensorCheck, GradientCheck

_GRAD = attrgetter("grad")
_STALE_GRAPH = (
    "stepwell: the optimizer's state or groups have changed since this CUDA graph was captured; "
    "capture the step again"
)

_captured_flags: list[Tensor] = []
"""A graph reads its plan's flag at every replay, and nothing tells when the graph is gone."""


class _Meter(NamedTuple):
    """One launch that measures gradients."""

    rows: slice
    table: AddressTable
    measure: Measure


class UpdatePlan:
    """A step is `fetch`, `measure`, `apply` and `finish`. Between steps it holds no state tensor.

    Args:
        groups: All the optimizer's groups.
        lists: The parameters that it covers, as a list for each group.
        stated: What the user has stated about the ranks.
        ready: The ids of the only parameters that count as having a gradient, under release.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        lists: Sequence[Sequence[Tensor]],
        states: States,
        stated: Topology | None,
        writing: WriteFlag,
        ready: Container[int] | None,
    ) -> None:
        if is_capturing():
            raise OptimizerError(
                "the optimizer must allocate its state and tables before a CUDA graph is "
                "captured; run one step with the same parameters and options first"
            )
        topology, self._all = (stated or Topology()).including(*lists), list(chain(*lists))
        mesh = replica_mesh(topology, self._all) if settings[0].extras.shard_state else None
        members = list(members_of(settings, lists, states, groups, ready, mesh))
        # Plain tensors do not show that their gradients were averaged, so it has to be stated.
        are_replicas = stated is not None and topology.size > 1 and not topology.is_split
        replicas = topology if are_replicas and ready is None else None
        batches = batches_of(members, settings, states, groups, writing, replicas)

        self._settings, self._writing = settings, writing
        self._positions: list[list[int]] = []
        self._owners: list[Tensor] = []
        self._structure, self.topology = [each.all_but_floats for each in settings], topology
        self._lengths = list(map(len, lists))
        likes = {id(member.param): member.like for member in members}
        self._outsiders = [param for param in self._all if id(param) not in likes]

        # Batches whose gradients one launch can measure are next to each other.
        def kind(batch: ParamBatch) -> tuple[str, str, bool]:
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

        self.divided = None if mesh is None else DividedWork(mesh, self.batches)
        self._has_shards = any(is_dtensor(batch.params[0]) for batch in batches)
        dtypes = [b.layout.program.grad_dtype for b in self.batches for _ in b.params]
        self._gradient_check = GradientCheck(ordered, dtypes)
        fixed = self._fixed_tensors(states)
        shaped = [
            batch.layout.program.ordered and column is columns[0]
            for batch, columns in zip(self.batches, fixed, strict=True)
            for column in columns
            for _ in column
        ]
        self._fixed_check = FixedTensorCheck(_flattened(fixed), shaped)
        device = self.batches[0].device if batches else torch.device("cpu")
        self.replicas = replicas_of(self.params, topology, device)
        self._is_current: Tensor | None = None
        if settings[0].extras.capturable:
            self._is_current = torch.ones((), dtype=torch.bool, device=device)
        self._tables: list[tuple[Tensor, Tensor]] = []
        self._addresses: array[int] = array("q")
        self._grads: tuple[Any, ...] = ()
        self._fixed: list[list[list[Tensor]]] = []

    def fetch(
        self,
        settings: Sequence[Settings],
        lists: Sequence[Sequence[Tensor]],
        states: States,
        ready: Container[int] | None = None,
    ) -> bool:
        """Take this step's tensors and options, and say whether the plan still holds for them.

        With `ready`, only the parameters with those ids count as having a gradient.
        """
        if list(map(len, lists)) != self._lengths or not all(map(is_, chain(*lists), self._all)):
            return False
        if settings is not self._settings and not self._adopt(settings):
            return False
        for param in self._outsiders:
            if param.grad is not None and (ready is None or id(param) in ready):
                return False
        fixed = self._fixed_tensors(states)
        if not self._fixed_check.holds(_flattened(fixed)):
            return False
        grads: tuple[Any, ...]
        if self._has_shards:
            grads = tuple(local(settled_gradient(param)) for param in self.params)  # type: ignore[arg-type]
        else:
            grads = tuple(map(_GRAD, self.params))
        if ready is not None:
            pairs = zip(self.params, grads, strict=True)
            grads = tuple(grad if id(param) in ready else None for param, grad in pairs)
        if (addresses := self._gradient_check.addresses(grads)) is None:
            return False
        if self.divided is not None:
            grads, addresses = self.divided.begin(grads, addresses)
        self._grads, self._addresses, self._fixed = grads, addresses, fixed
        return True

    def measure(self) -> GradStats:
        """This rank's gradients, in one pass."""
        if self.batches and is_capturing():
            self._capture()
        self._tables = tables = []
        for rows, table, measure in self._meters:
            addresses = table.holding(self._addresses[rows])
            if self.divided is None:
                tables.append((addresses, measure(self._grads[rows], addresses)))
            else:
                tables.append((addresses, self.divided.measure(measure, rows)))
        return GradStats.of(self.params, [sizes for _, sizes in tables])

    def apply(
        self,
        decision: Tensor,
        groups: Sequence[Group],
        transitions: list[Transition],
        moves: list[WeightSquares] | None,
    ) -> None:
        """Update every batch that has a gradient.

        Args:
            transitions: Each group's state before and after this step. It gains the groups that
                it lacks, so that a later bucket of the same step does not advance them again.
            moves: For a monitored step, the list to which each batch adds.
        """
        batches, settings = [], self._settings
        for batch, fixed, (meter, first) in zip(
            self.batches, self._fixed, self._places, strict=True
        ):
            if any(self._addresses[rows := self._rows[batch]]):
                batch.begin([self._grads[rows], *fixed], *self._tables[meter], first, decision)
                batches.append(batch)
        batches.reverse()  # the gradients that were measured last are still in the cache
        if has_group_state(type(settings[0].rule)) and (done := len(transitions)) < len(groups):
            transitions += advance_groups(
                groups[done:], settings[done:], batches, self.topology, decision, self._writing
            )
        for batch in batches:
            if transitions:
                batch.group_state, batch.next_group_state = transitions[batch.group]
            batch.monitored = moves is not None
            batch.rule.apply(batch)
            if batch.outputs is None:
                name = type(batch.rule).__name__
                raise OptimizerError(f"{name}.apply stored nothing; end it with batch.update()")
            if moves is not None:
                squares, shard = batch.outputs[0], batch.layout.shard
                squares = shard.add_up(squares) if shard and batch.own_rows else squares
                moves.append(WeightSquares(batch.params, squares))
        if self.divided is not None:
            self.divided.gather(self._addresses)

        # Autograd cannot see a write through a raw pointer. No graph holds the state.
        written = list(compress(self.params, self._addresses))
        if self._has_shards:
            written += map(local, written[:])
        torch.autograd.graph.increment_version(written)

    def finish(self) -> None:
        """Let go of the step's tensors, whether or not it was made."""
        self._grads, self._fixed = (), []
        for batch in self.batches:
            batch.end()
        if self.divided is not None:
            self.divided.end()

    def retire(self) -> None:
        """From now on, a CUDA graph that captured this plan fails when it is replayed."""
        if self._is_current is not None:
            self._is_current.zero_()

    def _adopt(self, settings: Sequence[Settings]) -> bool:
        if [each.all_but_floats for each in settings] != self._structure:
            return False
        self._settings = ()  # until every batch has them, as an interrupt may come first
        if not all(batch.adopt(settings[batch.group]) for batch in self.batches):
            return False
        self._settings = settings
        return True

    def _capture(self) -> None:
        if missed := [batch.device for batch in self.batches if not is_capturing(batch.device)]:
            raise OptimizerError(
                f"the graph that is being captured would miss the update on {missed[0]}; step "
                "outside it, or for a CUDA device, pass stream=torch.cuda.Stream(device) to "
                "torch.cuda.graph"
            )
        if self._is_current is None:
            raise OptimizerError("a CUDA graph is being captured; pass capturable=True")
        _captured_flags.append(self._is_current)
        torch._assert_async(self._is_current, _STALE_GRAPH)

    def _fixed_tensors(self, states: States) -> list[list[list[Tensor]]]:
        """For each batch, its weights and then each kind of state."""
        if len(states) > 2 * len(self.params):  # as for one bucket of many
            entries = [list(map(states.get, b.params, repeat({}))) for b in self.batches]
            return list(map(ParamBatch.tensors, self.batches, entries))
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
        return list(map(ParamBatch.tensors, self.batches, entries))


def _flattened(fixed: list[list[list[Tensor]]]) -> tuple[Tensor, ...]:
    return tuple(chain.from_iterable(chain.from_iterable(fixed)))
