"""Hashes of the stretches of a file, with which a reader checks only the part that it fetches.

Chunks end where tensors do. A safetensors header is a chunk by itself, small tensors share one, and
a large tensor has several.
"""

import base64
import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate

import xxhash

from stepwell.checkpoint.stores.manifest import FileRecord

SMALL = 2**16
"""A file up to this size is one chunk, and needs no hash but its own."""
LONGEST = 2**22
_ENOUGH = 2**18
_ENTRY = struct.Struct("<IQ")  # the length, and the XXH3-64


class Recorder:
    """Hashes a file's blocks on their way to the store."""

    def __init__(self) -> None:
        self._file, self._chunk = xxhash.xxh3_128(), xxhash.xxh3_64()
        self._size = self._length = 0
        self._entries: list[bytes] = []

    def passing(self, blocks: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
        was_small = False
        for block in blocks:
            view = memoryview(block)
            if was_small and len(view) > SMALL:
                self._end_chunk()
            was_small = len(view) <= SMALL
            for start in range(0, len(view), LONGEST):
                piece = view[start : start + LONGEST]
                if len(piece) >= _ENOUGH:
                    self._end_chunk()
                self._file.update(piece)
                self._chunk.update(piece)
                self._size, self._length = self._size + len(piece), self._length + len(piece)
                if self._length >= _ENOUGH or not self._entries:
                    self._end_chunk()
                yield piece

    def record(self) -> FileRecord:
        self._end_chunk()
        packed = base64.b64encode(b"".join(self._entries)).decode() if self._size > SMALL else ""
        return FileRecord(self._size, self._file.hexdigest(), packed)

    def _end_chunk(self) -> None:
        if self._length:
            self._entries.append(_ENTRY.pack(self._length, self._chunk.intdigest()))
            self._chunk.reset()
            self._length = 0


class Chunks:
    """Chunk `i` of a file runs from `bounds[i]` to `bounds[i + 1]`."""

    def __init__(self, record: FileRecord) -> None:
        entries = list(_ENTRY.iter_unpack(base64.b64decode(record.chunks)))
        self._record, self._hashes = record, [digest for _, digest in entries]
        self.bounds = [0, *accumulate([length for length, _ in entries] or [record.size])]
        if self.bounds[-1] != record.size or not all(0 < n <= LONGEST for n, _ in entries):
            raise ValueError("the chunks do not make up the file")

    @staticmethod
    def cover(record: FileRecord) -> bool:
        """Whether the file can be checked a chunk at a time."""
        return bool(record.chunks) or record.size <= LONGEST

    def matches(self, index: int, data: bytes | memoryview) -> bool:
        if not self._hashes:
            return xxhash.xxh3_128_hexdigest(data) == self._record.xxh3_128
        return bool(xxhash.xxh3_64_intdigest(data) == self._hashes[index])
