"""What a writer needs of the place where a run keeps its checkpoints."""

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from stepwell.checkpoint.stores.manifest import FileRecord, Manifest
from stepwell.checkpoint.stores.paths import Location
from stepwell.errors import CheckpointError

Blocks = Iterable[bytes | memoryview]
Undeleted = dict[str, str]
"""The leftovers that could not be deleted: each one's path, and the reason."""

COMMITTED = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


class Survey(NamedTuple):
    committed: dict[int, str]
    """The folders that claim to be checkpoints, whoever wrote them: by step, oldest first."""
    unfinished: list[str]
    """The saves that were killed, or are under way."""


class Staging(Protocol):
    """Where the ranks write a checkpoint's files. No reader looks there before the commit."""

    @property
    def folder(self) -> Location: ...

    def write(self, name: str, blocks: Blocks, size: int = 0) -> FileRecord:
        """The file is durable when this returns. `size` is a hint, and may be rough."""

    def local_folder(self) -> AbstractContextManager[Path]:
        """For a library that can write only local files. `adopt` takes each of them in."""

    def adopt(self, folder: Path, name: str) -> FileRecord: ...


class RunStore(Protocol):
    """A run's folder. A kill between any two operations leaves every committed checkpoint whole.

    Any rank may call `survey` and `staging`. The rest is for rank 0, while it has a `hold`.
    A failure is an `OSError` or a `StoreError`.
    """

    @property
    def root(self) -> Location: ...

    @property
    def identity(self) -> object:
        """Equal for two spellings of one folder."""

    def survey(self) -> Survey: ...

    def hold(self) -> object:
        """Keep other processes from writing while the result lives, or refuse.

        The result is the same object for as long as the hold has been unbroken.
        """

    def release(self) -> None: ...

    def stamp(self) -> object:
        """A cheap value that changes when someone adds or removes a folder behind the writer."""

    def sweep(self, only: str | None = None) -> Undeleted:
        """Clear away what kills and failures have left, or `only` of a checkpoint just replaced."""

    def begin(self, step: int) -> str:
        """The name of a new staging folder."""

    def staging(self, name: str) -> Staging: ...

    def publish(self, name: str, manifest: Manifest, *, replace: bool) -> None:
        """The commit. After a `replace`, `sweep` deletes the step's earlier files."""

    def remove(self, name: str) -> Undeleted:
        """Delete a checkpoint. It stops counting as one before any of its files goes."""

    def remove_file(self, name: str) -> None: ...

    def set_aside(self, step: int) -> str:
        """Keep a checkpoint under a name that resuming and pruning pass by. Gives that name."""


def size_problems(folder: Location, files: Mapping[str, FileRecord]) -> list[str]:
    """A sentence for each of `files` that is missing or has another size. Nothing is read."""
    if isinstance(folder, Path):
        sizes = {name: size for name in files if (size := _size(folder / name)) is not None}
    else:
        sizes = folder.source.sizes(folder.key)
    return [
        f"{folder / name} has {sizes[name]:,} bytes, not {record.size:,}"
        if name in sizes
        else f"{folder / name} is missing"
        for name, record in files.items()
        if sizes.get(name) != record.size
    ]


def check_staged(folder: Location, files: Mapping[str, FileRecord]) -> None:
    if problems := size_problems(folder, files):
        raise CheckpointError(
            f"{problems[0]}, although it was just written. Earlier checkpoints are whole; see "
            "that nothing else deletes from the run's folder, and that all ranks share it"
        )


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None
