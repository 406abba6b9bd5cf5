"""Agreement between the ranks of a run. In one process there is nothing to agree on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from stepwell.distributed.groups import Failure, PeerError, SideGroup
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, TrainingError
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.stepper.stepper import Stepper

T = TypeVar("T")


def topology_of(state: Mapping[str, object], stated: Topology | None = None) -> Topology:
    """The topology of a run's state: the stated one, or else a Stepper's or an optimizer's."""
    if not isinstance(stated, Topology | None):
        raise CheckpointError(f"topology={stated!r}; give a stepwell.Topology")
    known = [
        each.topology for each in state.values() if isinstance(each, Stepper | GuardedOptimizer)
    ]
    topology = stated or Topology.joined(filter(None, known))
    return topology.including(
        (each for each in state.values() if isinstance(each, nn.Module)),
        *(
            parameters_of(each)
            for each in state.values()
            if isinstance(each, torch.optim.Optimizer)
        ),
    )


class Ranks:
    """Runs work on the ranks of a run, and shares the results and the errors over gloo.

    Args:
        topology: The run. By default, all the ranks of the default group.
        alone: Take this process for the whole run.
        shared: Use the training thread's side group, which the Stepper uses too. Without this it
            has its own, which another thread can use while training goes on.
    """

    def __init__(
        self, topology: Topology | None = None, *, alone: bool = False, shared: bool = False
    ) -> None:
        self.topology = topology or Topology()
        self.rank, self.size = (0, 1) if alone else (self.topology.rank, self.topology.size)
        self._shared = shared
        self._group: SideGroup | None = None
        self.connect()

    def connect(self) -> None:
        """Take up the side group again after `close`, as any other call would.

        Call this on the training thread before handing the object to another thread.
        """
        if self._group is None and self.size > 1:
            with _contact():
                self._group = self.topology.side_group(private=not self._shared)

    def close(self) -> None:
        """Give back the side group's sockets and threads."""
        if self._group is not None:
            self._group.close()
            self._group = None

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` raises on any rank, this raises on all.

        The timeout applies to the ranks' arrival here. The work itself may take any time.
        """
        if self.size == 1:
            return [work()]
        self.connect()
        assert self._group is not None
        with _contact():
            self._group.gather(torch.zeros(1, device="cpu"))
        try:
            result = work()
        except PeerError as cause:  # the work had an exchange of its own, which brought the news
            raise CheckpointError(str(cause)) from None
        except BaseException as error:
            self._gather(Failure(f"{type(error).__name__}: {error}"))
            raise
        return self._gather(result)

    def first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work, and every rank gets its result or its error."""
        result: Any = self.each(lambda: None if self.rank else work())[0]
        return result  # type: ignore[no-any-return]

    def require_one_root(self, root: str) -> None:
        """Raise on all ranks unless they all name the same folder."""
        roots = self.each(lambda: root)
        if (
            other := next((r for r, each in enumerate(roots) if each != roots[0]), None)
        ) is not None:
            raise CheckpointError(
                f"rank 0 saves to {roots[0]} and rank {other} to {roots[other]}, but they are one "
                "run; give all the same folder, or state separate runs with "
                "topology=stepwell.Topology(group)"
            )

    def _gather(self, outcome: object) -> list[Any]:
        assert self._group is not None
        with _contact():
            return self._group.gather_objects(outcome, patient=True)


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except PeerError as cause:
        raise CheckpointError(str(cause)) from None
    except TrainingError as cause:
        raise CheckpointError(
            f"{cause}. Committed checkpoints are whole; restart the run"
        ) from cause


ALONE = Ranks(alone=True)
