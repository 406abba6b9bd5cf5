"""Each parameter's sums of squares, from the sums that a step takes anyway, with no wait."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import is_

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.compat.devices import widened
from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.kernels.uploads import uploaded
from stepwell.runtime.checks import check_parameter
from stepwell.runtime.grad_stats import Measurement, WeightSquares
from stepwell.runtime.gradients import measure
from stepwell.runtime.groups import Group, descriptions, parameters_in
from stepwell.runtime.result import HostCopy, Squares


class Monitor:
    """Keeps a row for each trained parameter's name, in an order that all ranks share.

    Ranks that hold different tensors under one name, such as their own experts, share its row.
    """

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._model_names: Mapping[Tensor, str] | None = None
        self._names: list[str] = []
        self._rows: dict[int, int] = {}
        """By each parameter's id."""
        self._replicas: Tensor | None = None
        self._measured: Sequence[Tensor] | None = None
        """The parameters of the latest step's statistics. Most steps have the same ones."""
        self._places: list[int] = []
        self._uploaded: Tensor | None = None

    def squares(
        self, groups: Sequence[Group], names: Mapping[Tensor, str], step: Measurement, *, live: bool
    ) -> Squares:
        """For the update that has just been made. All ranks call this."""
        assert step.stats is not None
        (params, sizes), topology, moves = step.stats, step.topology, step.moves
        is_split = topology.is_split
        if params is not self._measured or names is not self._model_names or is_split:
            self._renew(groups, names, topology, sizes.device)
            if self._measured is None or not _same(params, self._measured):
                self._places, self._uploaded = self._places_of(params), None
            self._measured = params
        if moves is None and not is_split:
            return Squares(self._names, self._places, HostCopy(sizes, live=live), False)

        if self._uploaded is None or self._uploaded.device != sizes.device:
            self._uploaded = self._places_on(params, sizes.device)
        table = sizes.new_zeros(len(self._names), 1 if moves is None else 3)
        table[:, 0].index_add_(0, self._uploaded, sizes[: len(params), 0])
        if moves is not None:
            self._add_moves(table[:, 1:], moves)
        if is_split and self._replicas is not None:
            shares = table / self._replicas.to(table.device)
            table = topology.add_up(shares.flatten()).view_as(table)
        return Squares(
            self._names, self._places, HostCopy(table, live=live), True, moves is not None
        )

    def _renew(
        self,
        groups: Sequence[Group],
        names: Mapping[Tensor, str],
        topology: Topology,
        device: torch.device,
    ) -> None:
        params = parameters_in(groups)
        is_stale = names is not self._model_names or not _same(params, self._params)
        if has_own_parts := topology.is_split and topology.has_own_parts:  # one may change alone
            votes = topology.host_group.gather(torch.tensor([int(is_stale)], device="cpu"))
            is_stale = bool(votes.any())
        if not is_stale:
            return
        # A group may also hold what can never be trained, such as a quantised base.
        own = {p: n for p, n in descriptions(groups).items() if _is_trainable(p)}
        own = {param: name for param, name in names.items() if param in own} | {
            param: name for param, name in own.items() if param not in names
        }
        everyones, own = _agreed(own, topology) if has_own_parts else (list(own.values()), own)
        self._params, self._model_names, self._measured = params, names, None
        self._names = list(dict.fromkeys(everyones))
        rows = {name: row for row, name in enumerate(self._names)}
        self._rows = {id(param): rows[name] for param, name in own.items()}
        if topology.is_split:
            replicas = {name: topology.replicas(param) for param, name in own.items()}
            self._replicas = uploaded([replicas.get(n, 1.0) for n in self._names], device)[:, None]

    def _places_of(self, params: Sequence[Tensor]) -> list[int]:
        return list(map(self._rows.__getitem__, map(id, params)))

    def _places_on(self, params: Sequence[Tensor], device: torch.device) -> Tensor:
        return uploaded(np.array(self._places_of(params), np.int64), device)

    @torch.no_grad()
    def _add_moves(self, table: Tensor, moves: Sequence[WeightSquares]) -> None:
        """An update reads no weight that it leaves alone, so those are read here."""
        if moves:
            places = self._places_on([p for each in moves for p in each.params], table.device)
            table.index_add_(0, places, torch.cat([widened(m.squares).to(table) for m in moves]))
        unread = table[:, 0] == 0
        if unread.is_cpu and not unread.any():  # to ask a GPU would be to wait for it
            return
        weights = {p: local(p) for p in self._params if id(p) in self._rows and not is_lazy(p)}
        params, sizes = measure(weights, lambda some: unread[self._places_on(some, table.device)])
        places = self._places_on(params, table.device)
        squares = sizes[: len(params), 0].to(table)
        table[:, 0].index_add_(0, places, squares.where(unread[places], 0))


def _is_trainable(param: Tensor) -> bool:
    return param.requires_grad or check_parameter(param) is None


def _same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _agreed(own: dict[Tensor, str], topology: Topology) -> tuple[list[str], dict[Tensor, str]]:
    """All ranks' names, and this rank's. Stages that use the same names get their numbers too."""
    stages: dict[int, dict[str, None]] = {}
    for stage, names in topology.host_group.gather_objects((topology.stage, list(own.values()))):
        stages.setdefault(stage, {}).update(dict.fromkeys(names))
    uses = Counter(name for names in stages.values() for name in names)
    pattern = "stage{}.{}" if max(uses.values(), default=1) > 1 else "{1}"
    everyones = [pattern.format(stage, name) for stage in sorted(stages) for name in stages[stage]]
    return everyones, {param: pattern.format(topology.stage, name) for param, name in own.items()}
