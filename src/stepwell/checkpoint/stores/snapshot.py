"""One save of a stepwell checkpoint, as a folder that never shows the bytes of another save."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from stepwell.checkpoint.stores.base import size_problems
from stepwell.checkpoint.stores.bucket import is_committed
from stepwell.checkpoint.stores.chunks import SMALL, Chunks
from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.fetching import AHEAD, ChunkedFile, Fetcher
from stepwell.checkpoint.stores.manifest import (
    HASH_END,
    NAME,
    DamagedError,
    Manifest,
    check_file,
    read_exactly,
)
from stepwell.checkpoint.stores.paths import ChangedError, Listing, Location, RangeFile
from stepwell.errors import CheckpointError


def stamp(path: Location) -> object:
    """A value that changes when the checkpoint at `path` is replaced. None if there is none."""
    if isinstance(path, Path):
        try:
            with (path / NAME).open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                return status.st_ino, status.st_mtime_ns, file.read(HASH_END)
        except OSError:
            with suppress(OSError):
                return path.stat().st_ino
            return None
    assert isinstance(path.source, Bucket)
    if (manifest := path.source.head((path / NAME).key)) is not None:
        return manifest.e_tag
    return is_committed(path.source.children(path.key)) or path.is_file() or None


@contextmanager
def unchanged(path: Location, since: object = None) -> Iterator[None]:
    """What the block finds or raises does not count if a writer changed `path` meanwhile."""
    if (before := since or stamp(path)) is None:
        raise ChangedError.at(path)
    try:
        yield
    except Exception:
        if stamp(path) == before:
            raise
    else:
        if stamp(path) == before:
            return
    raise ChangedError.at(path)


class Snapshot:
    """A `Source` of the files that one manifest lists.

    On disk, each read is followed by a look at the manifest, which must still be the same one. In
    a bucket, each chunk that is fetched must match its hash.
    """

    def __init__(self, path: Location, manifest: Manifest, pinned: object = None) -> None:
        """`pinned` is the checkpoint's stamp. A save that is not yet committed has none."""
        self.top, self.manifest, self.pinned = path, manifest, pinned
        self._folder = path / manifest.folder if manifest.folder else path
        self._paths: dict[str, Location] = {}
        self._chunked: dict[str, ChunkedFile] = {}
        source = None if isinstance(path, Path) else path.source
        self._fetcher = Fetcher(source) if isinstance(source, Bucket) else None
        self._deferred: list[CheckpointError] | None = None

    @classmethod
    def of(cls, path: Location) -> Self:
        pinned = stamp(path) or "absent"
        return cls(path, Manifest.read(path), pinned)

    def size(self, key: str) -> int | None:
        if key in self.manifest.files:
            return self.manifest.files[key].size
        if key == NAME:
            return len(self._plain_manifest())
        return path.stat().st_size if (path := self._folder / key).is_file() else None

    def sizes(self, key: str) -> dict[str, int]:
        prefix = f"{key}/" if key else ""
        files = self.manifest.files.items()
        return {name[len(prefix) :]: each.size for name, each in files if name.startswith(prefix)}

    def children(self, key: str) -> Listing:
        """Files that someone has put beside the listed ones on disk show too."""
        names = [*self.sizes(key), *([] if key else [NAME])]
        files = {name for name in names if "/" not in name}
        if isinstance(folder := self._folder / key, Path):
            files |= {path.name for path in folder.glob("*") if path.is_file()}
        return Listing(sorted({name.split("/")[0] for name in names if "/" in name}), sorted(files))

    def open(self, key: str) -> RangeFile:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(2, "No such file", f"{self.top}/{key}")
        return RangeFile(size, partial(self._fill, key))

    def check(self, name: str) -> None:
        """Read a whole file, and compare it with its hash."""
        with self._telling_change_from_damage():
            check_file(self._path(name), self.manifest.files[name])

    def checks_before_loading(self, *, alone: bool) -> list[Callable[[], object]]:
        """In a bucket, a file that reading will check is not fetched a second time for this.

        The files that fit in the buffers are fetched now and kept, so a small checkpoint is
        checked whole before anything is loaded from it.
        """
        files = self.manifest.files
        whole = [name for name in files if self._fetcher is None or not Chunks.cover(files[name])]
        checks: list[Callable[[], object]] = [partial(self.check, name) for name in whole]
        if self._fetcher is None:
            return checks
        fits = sum(record.size for record in files.values()) <= AHEAD
        early = [
            name for name in files if name not in whole and (fits or files[name].size <= SMALL)
        ]
        return [partial(self._preload, early if alone else []), *checks]

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """A failed read gives zeros, and its error is raised when the block ends.

        So this rank still joins the collectives that the other ranks are waiting in.
        """
        errors = self._deferred = list[CheckpointError]()
        try:
            yield
        finally:
            self._deferred = None
            if errors:
                raise errors[0]

    def _preload(self, names: list[str]) -> None:
        assert self._fetcher is not None
        with self._telling_change_from_damage():
            problems = size_problems(self._folder, self.manifest.files)
            if problems := problems or self._fetcher.preload(map(self._chunks, names)):
                raise DamagedError(problems[0])

    def _fill(self, name: str, offset: int, buffer: memoryview) -> None:
        try:
            if not self._deferred:
                with self._telling_change_from_damage():
                    return self._read(name, offset, buffer)
        except CheckpointError as error:
            if self._deferred is None:
                raise
            self._deferred.append(error)
        buffer[:] = bytes(len(buffer))

    def _read(self, name: str, offset: int, buffer: memoryview) -> None:
        record = self.manifest.files.get(name)
        if name == NAME:
            buffer[:] = self._plain_manifest()[offset : offset + len(buffer)]
        elif self._fetcher is not None and record is not None and Chunks.cover(record):
            self._fetcher.fill(self._chunks(name), offset, buffer)
        else:
            read_exactly(self._path(name), offset, buffer)
            if self._fetcher is None:
                self._require_same()

    def _path(self, name: str) -> Location:
        """The same object each time, which in a bucket stays with one version of the file."""
        return self._paths.setdefault(name, self._folder / name)

    def _chunks(self, name: str) -> ChunkedFile:
        if name not in self._chunked:
            path = self._path(name)
            assert not isinstance(path, Path)
            self._chunked[name] = ChunkedFile(path.key, Chunks(self.manifest.files[name]))
        return self._chunked[name]

    def _plain_manifest(self) -> bytes:
        """For a copy of this folder, in which the files lie beside the manifest."""
        return dataclasses.replace(self.manifest, folder="").to_bytes()

    @contextmanager
    def _telling_change_from_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError:
            self._require_same()
            raise

    def _require_same(self) -> None:
        if self.pinned is not None and stamp(self.top) != self.pinned:
            raise ChangedError.at(self.top)
