"""Collecting each parameter's sums of squares after an update, with no wait for the device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.distributed.shards import local
from stepwell.engines.base import Engine
from stepwell.engines.updates import parameters_of
from stepwell.optim.copies import MasterCopies
from stepwell.runtime.gradients import measured
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import HostCopy, Outcome
from stepwell.runtime.update.planner import Moves
from stepwell.stepper.monitor.norms import Norms
from stepwell.stepper.monitor.roster import Roster, trained_names
from stepwell.stepper.votes import Votes

_PARAMS = itemgetter("params")


class Monitor:
    """The gradients' sums come from the pass that clips, and the others from the update itself.

    Another library's optimizer gives no sums, so a monitored step copies its weights first.

    Args:
        every: The steps between monitored ones.
        names: Gives the model's parameters, as another object whenever they have changed.
    """

    def __init__(
        self,
        engine: Engine,
        every: int | None,
        names: Callable[[], Mapping[Tensor, str]],
        votes: Votes,
    ) -> None:
        self._engine, self._every, self._names, self._votes = engine, every, names, votes
        self._optimizer = engine.optimizer
        self._roster: Roster | None = None
        self._listed: tuple[object, list[int]] = None, []
        """The model's names and the groups' lengths, when the roster was last checked."""
        self._has_outsiders = False
        """Whether the optimizer has parameters outside the model, whose changes nothing shows."""
        self._moves: list[Moves] | None = None
        self._before: dict[Tensor, Tensor] = {}
        self._expected = 0
        self.usual: Norms | None = None
        """Those of the latest step that is known not to have been skipped."""

    @property
    def is_due(self) -> bool:
        """Whether the next step is monitored."""
        return self._moves is not None

    def expect(self, step: int) -> None:
        """Say which step comes next. Under gradient release, its backward pass needs to know."""
        if self._every is not None and step != self._expected:
            self._expected = step
            self._collect(None if step % self._every else [])

    @contextmanager
    def paused(self) -> Iterator[None]:
        moves = self._moves
        self._collect(None)
        try:
            yield
        finally:
            self._collect(moves)

    def before_update(self) -> None:
        if self._moves is not None and not isinstance(self._optimizer, Optimizer):
            params = [param for param in parameters_of(self._optimizer) if param.grad is not None]
            self._before = dict(zip(params, self._masters(params, copy=True), strict=True))

    def norms(self, outcome: Outcome) -> Norms | None:
        """Those of the update that has just been made. All ranks call this."""
        engine, (params, sizes) = self._engine, outcome.stats
        if engine.owns_optimizer:
            return None
        is_split = engine.ranks > 1 and engine.topology.is_split
        roster = self._current_roster(is_split=is_split)
        if self._moves is None and not is_split:
            return Norms(roster, outcome, HostCopy(sizes), params)
        table = sizes.new_zeros(len(roster.names), 3 if self.is_due else 1)
        table[:, 0].index_add_(0, roster.places_on(params, table.device), sizes[: len(params), 0])
        if self._moves is not None:
            self._add_moves(table[:, 1:], roster, self._moves or self._moves_from_copies())
            self._collect([])
        if is_split:
            table = engine.topology.add_up(roster.shares(table).double().flatten()).view_as(table)
        return Norms(roster, outcome, HostCopy(table), None, self.is_due)

    def _collect(self, moves: list[Moves] | None) -> None:
        self._moves = moves
        if isinstance(self._optimizer, Optimizer):
            self._optimizer._moves = moves

    def _current_roster(self, *, is_split: bool) -> Roster:
        groups, names = self._optimizer.param_groups, self._names()
        lengths, topology = list(map(len, map(_PARAMS, groups))), self._engine.topology
        stale = False
        if names is not self._listed[0] or lengths != self._listed[1] or self._has_outsiders:
            own, self._listed = trained_names(groups, names), (names, lengths)
            self._has_outsiders = not own.keys() <= names.keys()
            stale = self._roster is None or not self._roster.lists(own)
        if is_split and topology.has_own_parts:  # such a model can change on one rank alone
            stale = bool(self._votes.group.gather(torch.tensor([int(stale)], device="cpu")).any())
        if stale or self._roster is None:
            ranks = self._votes.group if is_split else None
            self._roster = Roster(trained_names(groups, names), topology, ranks)
        return self._roster

    @torch.no_grad()
    def _add_moves(self, table: Tensor, roster: Roster, moves: list[Moves]) -> None:
        """An update reads no weight that it leaves alone, so those are read here."""
        if moves:
            places = roster.places_on([p for each in moves for p in each.params], table.device)
            table.index_add_(0, places, torch.cat([each.squares.to(table) for each in moves]))
        unread = table[:, 0] == 0
        if unread.is_cpu and not unread.any():  # to ask a GPU would be to wait for it
            return
        weights = {param: local(param) for param in roster.params if not is_lazy(param)}
        params, sizes = measured(weights, lambda some: unread[roster.places_on(some, table.device)])
        places = roster.places_on(params, table.device)
        table[:, 0].index_add_(
            0, places, sizes[: len(params), 0].to(table).where(unread[places], 0)
        )

    @torch.no_grad()
    def _moves_from_copies(self) -> list[Moves]:
        before, self._before, moves = self._before, {}, []
        for param, new in zip(before, self._masters(list(before), copy=False), strict=True):
            old = before[param].to(wide := torch.promote_types(new.dtype, torch.float32))
            norms = [torch.linalg.vector_norm(each, dtype=wide) for each in (new, old.sub_(new))]
            moves.append(Moves([param], torch.stack(norms).square()[None]))
        return moves

    def _masters(self, params: list[Tensor], *, copy: bool) -> list[Tensor]:
        if isinstance(self._optimizer, MasterCopies):
            params = self._optimizer._current(params)
        values = [local(param).detach() for param in params]
        return [value.clone() for value in values] if copy else values
