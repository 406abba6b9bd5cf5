"""How readers see a store: as paths, with the part of `pathlib.Path` that reading needs."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol

from stepwell.errors import CheckpointError

_OUTSIDE = re.compile(r"^([/\\]|[^/\\]*:|$)|(^|[/\\])\.\.([/\\]|$)|[\0\ud800-\udfff]")


class DamagedError(CheckpointError):
    """A checkpoint that is not as it was written."""


class StoreError(CheckpointError):
    """A store that failed or refused a request. This says nothing about the checkpoints in it."""


class ChangedError(CheckpointError):
    """A checkpoint that a live run replaced or pruned while it was being read."""

    @classmethod
    def at(cls, path: object) -> "ChangedError":
        return cls(
            f"{path} was replaced or pruned while it was being read; try again, or have the run "
            "that saves there keep more checkpoints"
        )


@contextmanager
def file_system_errors() -> Iterator[None]:
    """Turn an `OSError` in the block, such as a folder that may not be entered, into ours."""
    try:
        yield
    except OSError as cause:
        raise StoreError(
            f"cannot reach {cause.filename or 'a file'}: {cause.strerror or cause}; check it and "
            "its parent folders"
        ) from cause


class Listing(NamedTuple):
    folders: list[str]
    files: list[str]


class Stat(NamedTuple):
    st_size: int


class Source(Protocol):
    """What reading needs of a store. A key is a path within the store, and "" is its top."""

    @property
    def top(self) -> "Location | str":
        """The folder that the store stands for, or a bucket's URL."""

    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    def children(self, key: str) -> Listing: ...

    def open(self, key: str) -> "RangeFile":
        """Raises `FileNotFoundError`. The file never gives the bytes of two versions."""


class RangeFile(io.RawIOBase):
    """A file of known size, read through `fill(offset, buffer)`."""

    def __init__(self, size: int, fill: Callable[[int, memoryview], None]) -> None:
        self.size, self.fill, self._position = size, fill, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        if view:
            self.fill(self._position, view)
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position)) or b""


@dataclass(frozen=True, eq=False)
class StorePath:
    """A file or folder in a store. `str()` gives its URL.

    It is no `os.PathLike`, so nothing can mistake a URL for a local folder.
    """

    source: Source
    key: str = ""
    _opened: list[RangeFile] = field(default_factory=list, init=False)

    def __str__(self) -> str:
        return f"{self.source.top}/{self.key}" if self.key else str(self.source.top)

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorePath | Path) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __lt__(self, other: "Location") -> bool:
        return str(self) < str(other)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A pickle holds the URL alone, never the credentials."""
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> "StorePath":
        return self

    def __truediv__(self, name: str) -> "StorePath":
        return self.joinpath(name)

    def joinpath(self, *names: str) -> "StorePath":
        return StorePath(self.source, "/".join(filter(None, (self.key, *names))))

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Location":
        if not self.key and not isinstance(top := self.source.top, str):
            return top.parent
        return StorePath(self.source, self.key.rpartition("/")[0])

    def resolve(self) -> "StorePath":
        return self

    def is_file(self) -> bool:
        return bool(self.key) and self.source.size(self.key) is not None

    def is_dir(self) -> bool:
        return any(self.source.children(self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Stat:
        if (size := self.source.size(self.key)) is None:
            raise FileNotFoundError(2, "No such file", str(self))
        return Stat(size)

    def iterdir(self) -> Iterator["StorePath"]:
        folders, files = self.source.children(self.key)
        return (self / name for name in sorted({*folders, *files}))

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        first, _, rest = pattern.partition("/")
        folders, files = self.source.children(self.key)
        for name in sorted({*folders, *(() if rest else files)}):
            if fnmatchcase(name, first):
                yield from (self / name).glob(rest) if rest else [self / name]

    def rglob(self, pattern: str) -> Iterator["StorePath"]:
        folders, files = self.source.children(self.key)
        yield from (self / name for name in (*folders, *files) if fnmatchcase(name, pattern))
        for name in folders:
            yield from (self / name).rglob(pattern)

    def open(self, mode: Literal["rb"] = "rb", buffering: int = 2**16) -> BinaryIO:
        """Each opening of one `StorePath` gives the version of the file that the first one gave."""
        if not self._opened:
            self._opened.append(self.source.open(self.key))
        file: Any = RangeFile(self._opened[0].size, self._opened[0].fill)
        return io.BufferedReader(file, buffering) if buffering else file

    def read_bytes(self) -> bytes:
        return self.source.open(self.key).readall()


Location = Path | StorePath


def name_within(path: Location, folder: Location) -> str:
    """The relative path of a file that lies somewhere under `folder`."""
    return Path(str(path)).relative_to(str(folder)).as_posix()


def check_name(name: object, index: object) -> None:
    """Refuse a name from the file `index` unless it stays within its folder on every system."""
    if not isinstance(name, str) or _OUTSIDE.search(name):
        raise DamagedError(f"{index} lists {name!r:.200}, which is outside the checkpoint")


def check_new_name(name: str) -> None:
    """Refuse to write what a reader would refuse, or would look for elsewhere."""
    if _OUTSIDE.search(name) or "\\" in name:
        raise CheckpointError(f"{name!r} cannot name a file here; give a plain name")


def inside(folder: Location, name: Any, index: object) -> Location:
    """The file that `index` names. The Hub's cache links its files, so links are followed."""
    check_name(name, index)
    return folder.joinpath(*name.replace("\\", "/").split("/"))


def check_link(path: Location, folder: Location) -> None:
    """Before a file is copied unparsed: a stranger's link could lead to one of the user's own."""
    source = path.source if isinstance(path, StorePath) else None
    if source is not None and isinstance(top := source.top, Path):
        path, folder = top / name_within(path, folder), top
    if isinstance(path, Path) and isinstance(folder, Path):
        caches = [each.parent / "blobs" for each in folder.parents if each.name == "snapshots"]
        if not any(path.resolve().is_relative_to(each.resolve()) for each in (folder, *caches)):
            raise CheckpointError(f"{path} links to a file outside {folder}; put a copy there")


def matching(folder: Location, pattern: str) -> list[Location]:
    """A sorted `glob`."""
    found: Iterable[Location] = folder.glob(pattern)
    return sorted(found, key=str)


def files_in(folder: Location) -> list[Location]:
    """Sorted, and without those in subfolders. In a bucket this is one request."""
    if isinstance(folder, Path):
        return [*sorted(path for path in folder.iterdir() if path.is_file())]
    return [folder / name for name in sorted(folder.source.children(folder.key).files)]
