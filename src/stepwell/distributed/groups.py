"""Process groups that can be copied and pickled, and the gloo group for counts and votes."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from stepwell.compat.groups import existing_group, gloo_backend, timeout_of
from stepwell.errors import TrainingError, listing

T = TypeVar("T")
U = TypeVar("U")
_REMEMBERED = 16
_FRAME = 1024
"""A message begins with so many bytes, which hold its length. Most need no more."""

_PATIENCE = timedelta(days=7)
_MADE: Counter[tuple[int, ...]] = Counter()
_SHARED: "WeakKeyDictionary[Any, dict[object, SideGroup]]" = WeakKeyDictionary()
"""By default group, so that `destroy_process_group` ends them too."""


class Failure(NamedTuple):
    """What a rank sends in place of a value when its work has raised."""

    message: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(f"{type(error).__name__}: {error}")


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
        self._users, self._exchanges = 1, 0
        self._replies: dict[int, tuple[int, Any]] = {}
        """By the hash of what this rank sent: the number of that exchange, and its reply."""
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

    def gather(self, vector: Tensor) -> Tensor:
        """A row for each rank's `vector`, which is on the CPU and as long on all of them."""
        if self.size == 1:
            return vector[None]
        rows = vector.new_empty((self.size, len(vector)))
        with self._connected() as gloo:
            gloo.allgather(list(rows.unbind()), vector, self.timeout).wait()
        return rows

    def exchange(
        self, value: T, reply: Callable[[list[T]], Sequence[U]], *, patient: bool = False
    ) -> U:
        """Send `value` to rank 0, which works out a `reply` for each rank. Both must pickle.

        This raises if another rank's value is a `Failure`, or if `reply` raises.

        The timeout applies only to the ranks' arrival, and not at all with `patient`: use that to
        wait for long work that every rank is known to have begun. A rank that dies still ends the
        wait, as its sockets close.
        """
        if self.size == 1:
            return reply([value])[0]
        timeout, others = _PATIENCE if patient else self.timeout, range(1, self.size)
        if self.rank:
            self._send({0: value}, timeout)
            (answer,) = self._receive([0], _PATIENCE)
        else:
            values = [value, *self._receive(others, timeout)]
            failed = [(rank, v.message) for rank, v in enumerate(values) if isinstance(v, Failure)]
            try:
                answers = [_blame(*failed[0])] * self.size if failed else reply(values)
            except BaseException as error:
                self._send(dict.fromkeys(others, _blame(0, Failure.of(error).message)), timeout)
                raise
            self._send({rank: answers[rank] for rank in others}, timeout)
            answer = answers[0]
        if isinstance(answer, Failure) and not isinstance(value, Failure):
            raise PeerError(answer.message)
        return cast(U, answer)

    def decide(self, value: T, combine: Callable[[list[T]], U]) -> U:
        """As `exchange`, with one reply for all."""
        return self.exchange(value, lambda values: [combine(values)] * self.size)

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's `value`."""
        return self.decide(value, list)

    def exchange_once(self, value: T, reply: Callable[[list[T]], Sequence[U]]) -> U:
        """As `exchange`, but if no rank's value has changed since an earlier call, none is sent."""
        key = xxhash.xxh3_128_intdigest(pickle.dumps((reply, value)))
        known = self._replies.pop(key, None)
        if not self.decide(known and known[0], lambda numbers: all(numbers) and _agree(numbers)):
            self._exchanges += 1
            known = self._exchanges, self.exchange(value, reply)
        assert known is not None
        self._replies = dict([*self._replies.items(), (key, known)][-_REMEMBERED:])
        return cast(U, known[1])

    def close(self) -> None:
        """Call this once for each time that the group was made or shared."""
        self._users -= 1
        if not self._users:
            self._gloo = None

    def _send(self, values: Mapping[int, object], timeout: timedelta) -> None:
        distinct = {id(value): value for value in values.values()}
        messages = {key: _framed(pickle.dumps(value)) for key, value in distinct.items()}
        with self._connected() as gloo:
            parts = ((r, *part) for r, v in values.items() for part in enumerate(messages[id(v)]))
            for each in [gloo.send([part], rank, tag) for rank, tag, part in parts]:
                each.wait(timeout)

    def _receive(self, ranks: Iterable[int], timeout: timedelta) -> list[Any]:
        def fill(buffers: Mapping[int, bytearray], tag: int) -> None:
            with self._connected() as gloo:
                parts = {r: torch.frombuffer(b, dtype=torch.uint8) for r, b in buffers.items() if b}
                for each in [gloo.recv([part], rank, tag) for rank, part in parts.items()]:
                    each.wait(timeout)

        fill(heads := {rank: bytearray(_FRAME) for rank in ranks}, 0)
        rests = {rank: bytearray(int.from_bytes(head[:8])) for rank, head in heads.items()}
        fill(rests, 1)
        return [pickle.loads(heads[rank][8:] + rests[rank]) for rank in heads]

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        if self._gloo is None:
            raise TrainingError("the ranks' side group has been closed")
        try:
            yield self._gloo
        except RuntimeError as cause:
            raise TrainingError(f"lost contact with another rank ({cause})") from cause


def _framed(data: bytes) -> list[Tensor]:
    """pickle ignores what follows its end."""
    head, rest = data[: _FRAME - 8].ljust(_FRAME - 8), data[_FRAME - 8 :]
    parts = len(rest).to_bytes(8) + head, rest
    return [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts if part]


def _blame(rank: int, message: str) -> Failure:
    return Failure(f"rank {rank} failed with {message}")


def _agree(values: Iterable[object]) -> bool:
    return len(set(values)) == 1
