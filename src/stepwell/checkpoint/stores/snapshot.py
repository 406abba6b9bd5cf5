"""One save of a stepwell checkpoint, as a folder that never shows the bytes of another save."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from stepwell.checkpoint.stores.chunks import SMALL, Chunks
from stepwell.checkpoint.stores.fetching import AHEAD, ChunkedFile, Fetcher
from stepwell.checkpoint.stores.manifest import NAME, Manifest
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    DamagedError,
    Listing,
    Location,
    RangeFile,
    StorePath,
    files_in,
    inside,
)
from stepwell.checkpoint.stores.reading import opened, read_exactly, streamed
from stepwell.errors import CheckpointError

Check = Callable[[], object]
"""Reads some files, and raises `DamagedError` if they are not whole."""


class Snapshot:
    """A `Source` of the files that one manifest lists, on a disk.

    Each read is followed by a look at the manifest, which must still be the same one.
    """

    _HASH_BLOCK = 2**20

    def __init__(self, path: Location, manifest: Manifest, is_current: Callable[[], bool]) -> None:
        self.top, self.manifest, self._is_current = path, manifest, is_current
        self._folder = path / manifest.folder
        self._paths: dict[str, Location] = {}
        self._unchecked: set[str] = set()
        self._deferred: list[CheckpointError] | None = None

    def size(self, key: str) -> int | None:
        if key in self.manifest.files:
            return self.manifest.files[key].size
        if key == NAME:
            return len(self.manifest.to_bytes())
        return path.stat().st_size if (path := self._path(key)).is_file() else None

    def children(self, key: str) -> Listing:
        """Files that someone has put beside the listed ones on a disk show too."""
        prefix = f"{key}/" if key else ""
        names = [n[len(prefix) :] for n in (*self.manifest.files, NAME) if n.startswith(prefix)]
        files = {name for name in names if "/" not in name}
        if isinstance(folder := self._folder / key, Path) and folder.is_dir():
            files |= {path.name for path in files_in(folder)}
        return Listing(sorted({name.split("/")[0] for name in names if "/" in name}), sorted(files))

    def open(self, key: str) -> RangeFile:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(2, "No such file", f"{self.top}/{key}")
        return RangeFile(size, partial(self._fill, key))

    def check(self, name: str) -> None:
        """Read a whole file, and compare it with its hash."""
        path, record, digest = self._path(name), self.manifest.files[name], xxhash.xxh3_128()
        with self._telling_change_from_damage(), opened(path, buffering=0) as file:
            if (size := file.seek(0, 2)) != record.size:
                raise DamagedError(f"{path} has {size:,} bytes, not {record.size:,}")
            file.seek(0)
            block = memoryview(bytearray(min(size + 1, self._HASH_BLOCK)))
            while count := file.readinto(block):  # type: ignore[attr-defined]
                digest.update(block[:count])
            if digest.hexdigest() != record.xxh3_128:
                raise DamagedError(f"{path} does not match its hash")

    def check_as_read(self) -> None:
        """From now on check each file when it is first read, so that no other has to be there."""
        self._unchecked = set(self.manifest.files)

    def checks_before_loading(self, names: Collection[str], rank: int, size: int) -> list[Check]:
        """What rank `rank` of `size` does for its share of the files, `names`."""
        return [partial(self.check, name) for name in names]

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

    @contextmanager
    def deferrable(self) -> Iterator[None]:
        """Within `deferring_errors`, an error only ends this block."""
        try:
            yield
        except CheckpointError as error:
            if self._deferred is None:
                raise
            self._deferred.append(error)

    @contextmanager
    def on_disk(self, wanted: Collection[str], named: Collection[str]) -> Iterator[Path]:
        """A folder for a library that reads `wanted`, and only has to see that `named` exist."""
        assert isinstance(self._folder, Path)
        try:
            yield self._folder
        finally:
            self._require_same()

    def _fill(self, name: str, offset: int, buffer: memoryview) -> None:
        if not self._deferred:
            with self.deferrable(), self._telling_change_from_damage():
                return self._read(name, offset, buffer)
        buffer[:] = bytes(len(buffer))

    def _read(self, name: str, offset: int, buffer: memoryview) -> None:
        if name == NAME:  # for a copy of this folder, in which the files lie beside the manifest
            buffer[:] = self.manifest.to_bytes()[offset : offset + len(buffer)]
            return
        if name in self._unchecked:
            self.check(name)
            self._unchecked.remove(name)
        read_exactly(path := self._path(name), offset, buffer)
        if isinstance(path, Path):
            self._require_same()

    def _path(self, name: str) -> Location:
        """The same object each time, which in a bucket stays with one version of the file."""
        if name not in self._paths:
            self._paths[name] = inside(self._folder, name, self.top)
        return self._paths[name]

    @contextmanager
    def _telling_change_from_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError:
            self._require_same()
            raise

    def _require_same(self) -> None:
        if not self._is_current():
            raise ChangedError.at(self.top)


class BucketSnapshot(Snapshot):
    """Each chunk that is fetched must match its hash, so no file is fetched only to be checked."""

    _HASH_BLOCK = 2**25

    def __init__(
        self,
        path: StorePath,
        manifest: Manifest,
        is_current: Callable[[], bool],
        fetcher: Fetcher,
        size_problems: Callable[[], list[str]],
    ) -> None:
        super().__init__(path, manifest, is_current)
        self._fetcher, self._size_problems = fetcher, size_problems
        self._chunked: dict[str, ChunkedFile] = {}

    def checks_before_loading(self, names: Collection[str], rank: int, size: int) -> list[Check]:
        """The files that fit in the buffers are fetched now and kept.

        So a small checkpoint is checked whole before anything is loaded from it.
        """
        files = self.manifest.files
        whole = [name for name in names if not Chunks.cover(files[name])]
        checks = super().checks_before_loading(whole, rank, size)
        fits = size == 1 and sum(record.size for record in files.values()) <= AHEAD
        early = [n for n in names if n not in whole and (fits or files[n].size <= SMALL)]
        return checks if rank else [partial(self._preload, early if size == 1 else []), *checks]

    @contextmanager
    def on_disk(self, wanted: Collection[str], named: Collection[str]) -> Iterator[Path]:
        with TemporaryDirectory(prefix="stepwell-") as folder:
            for name in named:
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as copy:
                    copy.writelines(streamed(StorePath(self, name)) if name in wanted else ())
            yield Path(folder)

    def _preload(self, names: list[str]) -> None:
        with self._telling_change_from_damage():
            if problems := self._size_problems() or self._fetcher.preload(map(self._chunks, names)):
                raise DamagedError(problems[0])

    def _read(self, name: str, offset: int, buffer: memoryview) -> None:
        if (record := self.manifest.files.get(name)) is None or not Chunks.cover(record):
            return super()._read(name, offset, buffer)
        return self._fetcher.fill(self._chunks(name), offset, buffer)

    def _chunks(self, name: str) -> ChunkedFile:
        if name not in self._chunked:
            path = self._path(name)
            assert isinstance(path, StorePath)
            self._chunked[name] = ChunkedFile(path.key, Chunks(self.manifest.files[name]))
        return self._chunked[name]
