"""The names of a run's trained parameters, in an order that all its ranks share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.distributed.groups import SideGroup
from stepwell.distributed.topology import Topology
from stepwell.kernels.uploads import uploaded
from stepwell.runtime.checks import check_parameter
from stepwell.runtime.update.planner import describe


def trained_names(
    groups: Sequence[dict[str, Any]], names: Mapping[Tensor, str]
) -> dict[Tensor, str]:
    """The groups' parameters, in the model's order. One that `names` lacks is named by its place.

    A group may also hold what can never be trained, such as a quantised base. That is left out.
    """
    params = (param for group in groups for param in group["params"])
    held = {p: None for p in params if p.requires_grad or check_parameter(p) is None}
    own = {param: name for param, name in names.items() if param in held}
    return own | {param: describe(groups, param) for param in held if param not in own}


class Roster:
    """A row for each name. Ranks that hold different tensors under one name share its row.

    Args:
        own: This rank's parameters.
        ranks: The group on which to agree on the rows, if no rank holds all the parameters.
    """

    def __init__(self, own: dict[Tensor, str], topology: Topology, ranks: SideGroup | None) -> None:
        self._own = own
        everyones = list(own.values())
        if ranks is not None:
            everyones, own = _agreed(own, topology.stage, ranks)
        self.names, self.params = list(dict.fromkeys(everyones)), list(own)
        rows = {name: row for row, name in enumerate(self.names)}
        self._places = {id(param): rows[name] for param, name in own.items()}
        self._replicas = [1.0] * len(rows)
        for param in own if ranks is not None else ():
            self._replicas[self._places[id(param)]] = topology.replicas(param)
        self._divisors: Tensor | None = None
        self._last: tuple[Sequence[Tensor], Tensor] | None = None

    def lists(self, own: dict[Tensor, str]) -> bool:
        """Whether it was made from these same parameters and names."""
        same_names = list(own.values()) == list(self._own.values())
        return same_names and all(map(is_, own, self._own))

    def places(self, params: Sequence[Tensor]) -> list[int]:
        """The row of each."""
        return list(map(self._places.__getitem__, map(id, params)))

    def places_on(self, params: Sequence[Tensor], device: torch.device) -> Tensor:
        """Most steps ask for the same ones as the last."""
        known, places = self._last or ((), None)
        is_same = params is known or (len(params) == len(known) and all(map(is_, params, known)))
        if places is None or not is_same or places.device != device:
            places = uploaded(np.array(self.places(params), np.int64), device)
            self._last = params, places
        return places

    def shares(self, table: Tensor) -> Tensor:
        """This rank's share of each row, so that a sum over the ranks counts no replica twice."""
        if self._divisors is None or self._divisors.device != table.device:
            self._divisors = table.new_tensor(self._replicas)[:, None]
        return table / self._divisors


def _agreed(
    own: dict[Tensor, str], stage: int, ranks: SideGroup
) -> tuple[list[str], dict[Tensor, str]]:
    """All ranks' names, and this rank's. Stages that use the same names get their numbers too."""
    stages: dict[int, dict[str, None]] = {}
    for other, names in ranks.gather_objects((stage, list(own.values()))):
        stages.setdefault(other, {}).update(dict.fromkeys(names))
    uses = Counter(name for names in stages.values() for name in names)
    pattern = "stage{}.{}" if max(uses.values(), default=1) > 1 else "{1}"
    everyones = [pattern.format(other, name) for other in sorted(stages) for name in stages[other]]
    return everyones, {param: pattern.format(stage, name) for param, name in own.items()}
