"""Process groups that can be copied and pickled, and the gloo group for counts and votes."""

import pickle
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from stepwell.compat.groups import existing_group, gloo_backend, timeout_of
from stepwell.errors import TrainingError, listing

T = TypeVar("T")

_PATIENCE = timedelta(days=7)
_MADE: Counter[tuple[int, ...]] = Counter()
_SHARED: "WeakKeyDictionary[Any, dict[object, SideGroup]]" = WeakKeyDictionary()
"""By default group, so that `destroy_process_group` ends them too."""


class Failure(NamedTuple):
    """What a rank sends in place of a value when its work has raised."""

    message: str


class PeerError(TrainingError):
    """Another rank has sent a `Failure`, and will join no further exchange of this work."""


class Group:
    """A process group. A pickled one keeps only its ranks, and finds their group when used."""

    def __init__(self, ranks: tuple[int, ...], handle: dist.ProcessGroup | None = None) -> None:
        self.ranks, self._handle = ranks, handle

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> Self:
        return cls(tuple(dist.get_process_group_ranks(handle)), handle)

    @property
    def handle(self) -> dist.ProcessGroup:
        if self._handle is None and dist.is_initialized():
            self._handle = existing_group(self.ranks)
        if self._handle is None:
            raise TrainingError(
                f"the topology was pickled in a run on ranks {listing(map(str, self.ranks))}, and "
                "this process is in no such group; make that group, or state a new topology"
            )
        return self._handle

    def __len__(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[tuple[int, ...]]]:
        return type(self), (self.ranks,)


class SideGroup:
    """A gloo group over a run's ranks, for what the host needs to know. It never uses a device.

    Only the run's own ranks take part in making it, and all must make their side groups in the
    same order. One thread at a time may use it. `close` frees its sockets and threads.
    With one rank it holds nothing.

    Args:
        ranks: Global ranks, of which this process is one.
        timeout: How long to wait for a rank. By default, the default group's timeout.
    """

    def __init__(self, ranks: tuple[int, ...], timeout: timedelta | None = None) -> None:
        self.ranks, self.size = ranks, len(ranks)
        self.rank = ranks.index(dist.get_rank()) if self.size > 1 else 0
        self._gloo: Any = None
        self._users = 1
        if self.size > 1:
            assert dist.group.WORLD is not None
            self.timeout = timeout or timeout_of(dist.group.WORLD)
            _MADE[ranks] += 1
            name = f"stepwell/{xxhash.xxh64_hexdigest(repr(ranks).encode())}/{_MADE[ranks]}"
            try:
                self._gloo = gloo_backend(name, self.rank, self.size, self.timeout)
                # A rank that closed the group at once would fail a peer that is still connecting.
                self._gloo.barrier().wait()
            except RuntimeError as cause:
                raise TrainingError(
                    f"ranks {listing(map(str, ranks))} could not connect over gloo ({cause}). All "
                    "of them must make this call; if they do, set GLOO_SOCKET_IFNAME"
                ) from cause

    @classmethod
    def shared(cls, ranks: tuple[int, ...], timeout: timedelta | None = None) -> "SideGroup":
        """The training thread's side group. It is freed once every caller has closed it.

        Garbage collection never frees it: ranks collect at different times, and one would then
        wait for a new group while another used the old one.
        """
        if len(ranks) == 1:
            return cls(ranks)
        groups = _SHARED.setdefault(dist.group.WORLD, {})
        if (group := groups.get((ranks, timeout))) is not None and group._users:
            group._users += 1
        else:
            group = groups[ranks, timeout] = cls(ranks, timeout)
        return group

    def gather(self, vector: Tensor, *, patient: bool = False) -> Tensor:
        """A row for each rank's `vector`, which is on the CPU and as long on all of them.

        With `patient`, the timeout does not apply: use that to wait for long work that every rank
        is known to have begun. A rank that dies still ends the wait, as its sockets close.
        """
        if self.size == 1:
            return vector[None]
        if self._gloo is None:
            raise TrainingError("the ranks' side group has been closed")
        rows = vector.new_empty((self.size, len(vector)))
        try:
            timeout = _PATIENCE if patient else self.timeout
            self._gloo.allgather(list(rows.unbind()), vector, timeout).wait()
        except RuntimeError as cause:
            raise TrainingError(f"lost contact with another rank ({cause})") from cause
        return rows

    def gather_objects(self, value: T, *, patient: bool = False) -> list[T]:
        """Each rank's `value`, which must pickle. Raises if another rank's is a `Failure`."""
        if self.size == 1:
            return [value]
        data = bytearray(pickle.dumps(value))
        lengths = self.gather(torch.tensor([len(data)], device="cpu"), patient=patient)
        data.extend(bytes(int(lengths.max()) - len(data)))  # pickle ignores what follows its end
        rows = self.gather(torch.frombuffer(data, dtype=torch.uint8))
        values = [pickle.loads(row.numpy().tobytes()) for row in rows]
        for rank, each in enumerate(() if isinstance(value, Failure) else values):
            if isinstance(each, Failure):
                raise PeerError(f"rank {rank} failed with {each.message}")
        return values

    def close(self) -> None:
        """Call this once for each time that the group was made or shared."""
        self._users -= 1
        if not self._users:
            self._gloo = None
