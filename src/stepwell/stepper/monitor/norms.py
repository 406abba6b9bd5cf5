"""One step's norms for each parameter. Until they are read, they are only a table of squares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from torch import Tensor

from stepwell.kernels.decision import Slot
from stepwell.runtime.result import HostCopy, Outcome
from stepwell.stepper.monitor.roster import Roster


@dataclass(frozen=True, slots=True)
class ParameterStats:
    """The L2 norms of one whole parameter in one step, however it is sharded."""

    grad_norm: float
    """Before clipping, and without the loss scale. 0 if there was no gradient."""
    weight_norm: float | None = None
    """After the update. None unless the recipe's `monitor.every` picked this step."""
    update_norm: float | None = None
    """Of the change in the master weights, decay included. None likewise."""


@dataclass(slots=True)
class Norms:
    roster: Roster
    outcome: Outcome
    squares: HostCopy
    """The gradient's in the first column. If `monitored`, the weight's and the update's follow."""
    params: Sequence[Tensor] | None
    """The parameter of each row. Without them, the rows are the roster's."""
    monitored: bool = False
    _by_name: Mapping[str, ParameterStats] | None = None

    def by_name(self) -> Mapping[str, ParameterStats]:
        if self._by_name is None:
            names, rows = self.roster.names, self.squares.tolist()
            if self.params is not None:
                rows, given = [[0.0] for _ in names], rows
                for place, row in zip(self.roster.places(self.params), given, strict=False):
                    rows[place][0] += row[0]
            scale = self.outcome[Slot.LOSS_SCALE]
            stats = (
                ParameterStats(math.sqrt(grad) / scale, *map(math.sqrt, rest * self.monitored))
                for grad, *rest in rows
            )
            self._by_name = MappingProxyType(dict(zip(names, stats, strict=True)))
        return self._by_name

    def culprit(self, usual: "Norms | None") -> str | None:
        """The parameter behind a skip, as `StepReport.culprit` describes it."""
        now, before = self.by_name(), {} if usual is None else usual.by_name()
        if broken := [name for name, each in now.items() if not math.isfinite(each.grad_norm)]:
            return broken[-1]
        if (param := self.outcome.culprit) is not None:  # only another replica's copy is broken
            return self.roster.names[self.roster.places([param])[0]]

        def growth(name: str) -> float:
            new, old = now[name].grad_norm, before.get(name, ParameterStats(0)).grad_norm
            return (new - old) * (new + old)

        return max(now, key=growth, default=None)
