"""Reading a bucket's files by chunks, each fetched once, checked, and dropped when read.

Several requests are under way at once. obstore's `get_ranges` would join neighbouring chunks into
one request, and so have a single connection's rate.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from stepwell.checkpoint.stores.chunks import LONGEST, Chunks
from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.paths import DamagedError
from stepwell.threads import finished, start

AHEAD = 8 * LONGEST
"""The bytes that may be fetched before they are asked for. As many again serve one large read."""
_HALF_READ = 4 * LONGEST
_WASTE = 0.04
"""The share of the bytes read that wrong guesses may add."""
_SCALAR = 256


@dataclass(eq=False)
class ChunkedFile:
    key: str
    chunks: Chunks
    fetched: set[int] = field(default_factory=set)

    def length(self, index: int) -> int:
        return self.chunks.bounds[index + 1] - self.chunks.bounds[index]


Place = tuple[ChunkedFile, int]
Fetch = Future[dict[int, memoryview]]


class Fetcher:
    """For one thread at a time. It holds at most `2 * AHEAD + _HALF_READ` bytes."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._coming: dict[Place, Fetch] = {}
        """The chunks that were requested and not yet asked for, oldest first."""
        self._half_read: dict[Place, tuple[memoryview, int]] = {}
        """Each with the count of its unread bytes, least recently used first."""
        self._coming_bytes = self._half_read_bytes = self._read = self._wasted = 0
        self._requested_at: weakref.WeakKeyDictionary[Fetch, int] = weakref.WeakKeyDictionary()
        """How many bytes had been read when each request was made."""

    def preload(self, files: Iterable[ChunkedFile]) -> list[str]:
        """Fetch whole files, and keep them for reading. Gives a sentence for each damaged one."""
        fetches: list[Fetch] = []
        for file in files:
            index = 0
            while index < len(file.chunks.bounds) - 1 and file.length(index):
                if len(fetches) >= 8:
                    finished(fetches[-8])
                first, index = index, self._request(file, index, len(file.chunks.bounds) - 1)
                fetches.append(self._coming[file, first])
        problems = []
        for fetch in fetches:
            try:
                finished(fetch).result()
            except DamagedError as damage:
                problems.append(str(damage))
        return problems

    def fill(self, file: ChunkedFile, offset: int, buffer: memoryview) -> None:
        bounds = file.chunks.bounds
        first, stop = (
            bisect_right(bounds, offset) - 1,
            bisect_right(bounds, offset + len(buffer) - 1),
        )
        # A header or a step count may be all that this rank needs of another rank's file.
        guess = first > 0 and len(buffer) > _SCALAR
        for index in range(first, stop):
            self._look_ahead(file, index, stop, guess=guess)
            if not self._has((file, index)):  # an old guess, which has just made room for others
                self._request(file, index, index + 1)
            data, unread = self._take((file, index))
            part = data[max(0, offset - bounds[index]) :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, self._read = buffer[len(part) :], self._read + len(part)
            if unread > len(part) or not index:  # a header is read more than once
                self._keep((file, index), data, unread - len(part))

    def _look_ahead(self, file: ChunkedFile, index: int, stop: int, *, guess: bool) -> None:
        """Request the next chunks: those before `stop` are needed, and the rest are a guess."""
        bounds = file.chunks.bounds
        horizon = min(bisect_right(bounds, bounds[index] + AHEAD - 1), len(bounds) - 1)
        while index < (horizon if guess else min(horizon, stop)):
            if self._has((file, index)) or (index >= stop and index in file.fetched):
                index += 1
            elif guess and self._make_room():
                index = self._request(file, index, len(bounds) - 1)
            elif index < stop:
                index = self._request(file, index, stop)
            else:
                return

    def _make_room(self) -> bool:
        """A guess that has long gone unread is dropped, while that wastes little."""
        while self._coming_bytes + LONGEST > AHEAD:
            (file, index), fetch = next(iter(self._coming.items()))
            is_stale = self._read - self._requested_at[fetch] > 4 * AHEAD
            if not is_stale or self._wasted + file.length(index) > _WASTE * self._read:
                return False
            finished(fetch)
            del self._coming[file, index]
            self._coming_bytes -= file.length(index)
            self._wasted += file.length(index)
        return True

    def _request(self, file: ChunkedFile, first: int, limit: int) -> int:
        """One request for chunk `first` and the new ones that follow it. Gives the next index."""
        bounds, stop = file.chunks.bounds, first + 1
        while (
            stop < limit
            and stop not in file.fetched
            and bounds[stop + 1] - bounds[first] <= LONGEST
        ):
            stop += 1
        fetch = start(partial(_fetch, self._bucket, file, first, stop))
        self._requested_at[fetch] = self._read
        self._coming |= {(file, index): fetch for index in range(first, stop)}
        self._coming_bytes += bounds[stop] - bounds[first]
        file.fetched.update(range(first, stop))
        return stop

    def _has(self, place: Place) -> bool:
        return place in self._coming or place in self._half_read

    def _take(self, place: Place) -> tuple[memoryview, int]:
        if place in self._half_read:
            data, unread = self._half_read.pop(place)
            self._half_read_bytes -= len(data)
            return data, unread
        data = finished(self._coming[place]).result().pop(place[1])
        del self._coming[place]
        self._coming_bytes -= len(data)
        return data, len(data)

    def _keep(self, place: Place, data: memoryview, unread: int) -> None:
        self._half_read[place] = data, unread
        self._half_read_bytes += len(data)
        while self._half_read_bytes > _HALF_READ:
            self._take(next(iter(self._half_read)))


def _fetch(bucket: Bucket, file: ChunkedFile, first: int, stop: int) -> dict[int, memoryview]:
    bounds, url = file.chunks.bounds, f"{bucket.top}/{file.key}"
    if (data := bucket.read(file.key, bounds[first], bounds[stop] - bounds[first])) is None:
        raise DamagedError(f"{url} is missing")
    chunks = {}
    for index in range(first, stop):
        chunk = data[bounds[index] - bounds[first] : bounds[index + 1] - bounds[first]]
        if not file.chunks.matches(index, chunk):
            raise DamagedError(f"{url} does not match its hash")
        # A copy lets the rest of the reply go while this chunk waits to be read.
        chunks[index] = chunk if stop - first == 1 else memoryview(bytes(chunk))
    return chunks
