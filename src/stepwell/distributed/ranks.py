"""Agreement between the ranks of a run. In one process there is nothing to agree on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from stepwell.distributed.groups import Failure, PeerError, SideGroup
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, TrainingError

T = TypeVar("T")
U = TypeVar("U")


class Ranks:
    """Runs work on the ranks of a run. If the work raises on any rank, the call raises on all.

    Each rank talks only to rank 0, so its cost does not depend on the number of ranks. The timeout
    applies to the ranks' arrival at a call, and the work itself may take any time.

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

    def exchange(self, value: T, reply: Callable[[list[T]], Sequence[U]]) -> U:
        """From every rank's `value`, rank 0 works out a `reply` for each."""
        return self._exchange(value, reply, patient=False)

    def decide(self, value: T, combine: Callable[[list[T]], U]) -> U:
        """As `exchange`, with one reply for all."""
        return self.exchange(value, lambda values: [combine(values)] * self.size)

    def first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work, and every rank gets its result."""
        return self.decide(None, lambda _: work())

    def each(self, work: Callable[[], T]) -> T:
        """Every rank does the work, and keeps its result to itself."""
        self.exchange(None, list)
        try:
            result = work()
        except PeerError as cause:  # the work had an exchange of its own, which brought the news
            raise CheckpointError(str(cause)) from None
        except BaseException as error:
            self._exchange(Failure.of(error), list, patient=True)
            raise
        self._exchange(None, list, patient=True)
        return result

    def _exchange(self, value: T, reply: Callable[[list[T]], Sequence[U]], *, patient: bool) -> U:
        if self.size == 1:
            return reply([value])[0]
        self.connect()
        assert self._group is not None
        with _contact():
            return self._group.exchange(value, reply, patient=patient)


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
