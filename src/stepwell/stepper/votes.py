"""The few numbers that ranks exchange during a window, over gloo, so that no device is waited for.

Every message has the same length and begins with what its rank is about to do. Ranks whose loops
have taken different paths therefore all raise, where they would otherwise wait for each other in
different collectives.
"""

from enum import IntEnum

import torch

from stepwell.distributed.groups import SideGroup
from stepwell.distributed.topology import Topology
from stepwell.errors import TrainingError

_NUMBERS = 4


class Event(IntEnum):
    BEGIN = 0
    FORWARD = 1
    BACKWARD = 2
    END = 3


_DOING = {
    Event.BEGIN: "begins a new window",
    Event.FORWARD: "runs the forward pass of micro-batch {}",
    Event.BACKWARD: "runs the backward pass of micro-batch {}",
    Event.END: "ends its window",
}


class Votes:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._group: SideGroup | None = None

    @property
    def group(self) -> SideGroup:
        if self._group is None:
            self._group = self._topology.side_group()
        return self._group

    def cast(self, event: Event, position: int, *numbers: float) -> list[list[float]]:
        """Each of `numbers`, as all ranks gave it. Raises on all unless they are at one event."""
        own = [event, position, *numbers, *[0] * (_NUMBERS - len(numbers))]
        rows = self.group.gather(torch.tensor(own, dtype=torch.float64, device="cpu"))
        events, positions, *columns = rows.T.tolist()
        doing = [_DOING[Event(e)].format(int(p)) for e, p in zip(events, positions, strict=True)]
        if other := next((r for r, each in enumerate(doing) if each != doing[0]), 0):
            raise TrainingError(
                f"the ranks' loops have come apart: rank 0 {doing[0]} while rank {other} "
                f"{doing[other]}. Call zero_grad() on all ranks to go on. To leave out a batch on "
                "one rank, run it with a weight of 0"
            )
        return columns[: len(numbers)]

    def close(self) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
