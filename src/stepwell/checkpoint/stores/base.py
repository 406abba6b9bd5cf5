"""`Store`: a folder on a disk or in a bucket. Nothing above this package knows which."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from stepwell.checkpoint.stores.manifest import NAME, FileRecord, Manifest
from stepwell.checkpoint.stores.paths import ChangedError, Location, StoreError, file_system_errors
from stepwell.checkpoint.stores.snapshot import Snapshot
from stepwell.errors import CheckpointError

Blocks = Iterable[bytes | memoryview]
Undeleted = dict[str, str]
"""The leftovers that could not be deleted: each one's path, and the reason."""

COMMITTED = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
SAVE = re.compile(r"save-[0-9a-f]{16}")
"""The subfolder that has a checkpoint's files in a bucket, and in a copy of it anywhere."""


class Survey(NamedTuple):
    committed: dict[int, str]
    """The folders that claim to be checkpoints, whoever wrote them: by step, oldest first."""
    unfinished: list[str]
    """The saves that were killed, or are under way."""


class Store(ABC):
    """A run's folder, a checkpoint or an export. A key is a path within it, and "" is itself.

    A kill between any two operations leaves every committed checkpoint whole. Any rank may list,
    read and write. To begin, commit and delete is for rank 0, while it has the `lock`. A failure
    is an `OSError` or a `StoreError`.
    """

    root: Location
    is_remote: bool
    """Whether reading a file is a download."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """Equal for two spellings of one folder."""

    # Listing

    @abstractmethod
    def survey(self) -> Survey: ...

    @abstractmethod
    def sizes(self, key: str, names: Collection[str]) -> Mapping[str, int]:
        """Of at least those `names` that are files in the folder `key`."""

    def size_problems(self, key: str, files: Mapping[str, FileRecord]) -> list[str]:
        """A sentence for each of `files` that is missing or has another size. Nothing is read."""
        sizes, folder = self.sizes(key, files), self.root / key
        return [
            f"{folder / name} has {sizes[name]:,} bytes, not {record.size:,}"
            if name in sizes
            else f"{folder / name} is missing"
            for name, record in files.items()
            if sizes.get(name) != record.size
        ]

    def check_written(self, key: str, files: Mapping[str, FileRecord]) -> None:
        if problems := self.size_problems(key, files):
            raise CheckpointError(
                f"{problems[0]}, although it was just written. Earlier checkpoints are whole; see "
                "that nothing else deletes from the run's folder, and that all ranks share it"
            )

    @abstractmethod
    def revision(self) -> object:
        """A cheap value that changes when someone adds or removes a folder behind the writer."""

    # Reading a checkpoint that is at the root

    @abstractmethod
    def stamp(self) -> object:
        """A value that changes when the checkpoint is replaced. None if there is none."""

    @contextmanager
    def unchanged(self, since: object = None) -> Iterator[None]:
        """What the block finds or raises does not count if a writer changed the checkpoint."""
        if (before := since or self.stamp()) is None:
            raise ChangedError.at(self.root)
        try:
            yield
        except Exception:
            if self.stamp() == before:
                raise
        else:
            if self.stamp() == before:
                return
        raise ChangedError.at(self.root)

    def open(self) -> Snapshot:
        pinned = self.stamp() or "absent"
        return self.snapshot(Manifest.read(self.root), lambda: self.stamp() == pinned)

    @abstractmethod
    def snapshot(self, manifest: Manifest, is_current: Callable[[], bool]) -> Snapshot:
        """The files that `manifest` lists, for as long as it `is_current`."""

    # Writing

    @abstractmethod
    def write(self, key: str, name: str, blocks: Blocks, size: int = 0) -> FileRecord:
        """Add a file to the folder `key`, durably. `size` is a hint, and may be rough."""

    @abstractmethod
    def local_folder(self, key: str) -> AbstractContextManager[Path]:
        """For a library that can write only local files. `adopt` adds each of them to `key`."""

    @abstractmethod
    def adopt(self, key: str, name: str, folder: Path) -> FileRecord: ...

    # Committing

    @abstractmethod
    def begin(self, name: str) -> str:
        """The key of a new folder for the files of the checkpoint `name`. No reader looks there."""

    @abstractmethod
    def commit(self, key: str, manifest: Manifest, *, replace: bool) -> None:
        """Publish what `begin` began. After a `replace`, `sweep` deletes the earlier files."""

    @abstractmethod
    def amend(self, name: str, manifest: Manifest) -> None:
        """Give a committed checkpoint another manifest of the same files, atomically."""

    def probe(self) -> None:  # noqa: B027 (taking a lease has tried a bucket's commit already)
        """Try what a commit needs of the store, so that a run can be refused at its start."""

    @abstractmethod
    def staged(self, *, replace: bool = False) -> AbstractContextManager["Store"]:
        """Where to write all of this folder. If the block fails, nothing of it is left.

        Where files have to appear one by one, they do so in the order in which they were written.
        With `replace`, a file or a link gives way, and a folder that is there is written in place.
        """

    @file_system_errors()
    def check_vacant(self) -> None:
        root = self.root
        names = (each.name for each in root.iterdir()) if root.is_dir() else ()
        # A mounted volume has lost+found, and a killed export leaves its staging folder.
        if root.is_file() or any(n != "lost+found" and ".staging-" not in n for n in names):
            raise CheckpointError(f"{root} is there already; give a new or empty folder")

    # Deleting

    def delete(self, name: str, heir: str | None = None) -> Undeleted:
        """Delete a checkpoint. It stops counting as one before any of its files goes.

        Files that someone has added to one of stepwell's go to the folder `heir`, or `name`.files.
        """
        try:
            if (manifest := Manifest.read_if_whole(self.root / name)) is not None:
                self._rescue_added(name, manifest, heir or f"{name}.files")
        except (OSError, StoreError) as error:
            return {str(self.root / name): str(error)}
        return self._delete(name)

    def _rescue_added(self, name: str, manifest: Manifest, heir: str) -> None:
        known = {NAME, *manifest.files, *manifest.added}
        for file in self._files_in(name):
            own = file.removeprefix(f"{manifest.folder}/")
            is_added = own not in known and not SAVE.match(own)
            if is_added and not any(part.startswith(".") for part in own.split("/")):
                self._rescue(f"{name}/{file}", f"{heir}/{own}")

    @abstractmethod
    def _delete(self, name: str) -> Undeleted: ...

    @abstractmethod
    def _files_in(self, key: str) -> Iterable[str]:
        """At any depth, by their paths from `key`."""

    @abstractmethod
    def _rescue(self, key: str, target: str) -> None:
        """Move or copy a file. One that has the `target`'s name already is kept too."""

    @abstractmethod
    def delete_file(self, name: str) -> None: ...

    @abstractmethod
    def delete_run(self) -> Undeleted:
        """Delete the root, with all its checkpoints. This needs no `lock`."""

    @abstractmethod
    def set_aside(self, step: int) -> str:
        """Keep a checkpoint under a name that resuming and pruning pass by. Gives that name."""

    @abstractmethod
    def sweep(self, only: str | None = None) -> Undeleted:
        """Clear away what kills and failures have left, or `only` of a checkpoint just replaced."""

    # Locking

    @abstractmethod
    def lock(self) -> object:
        """Keep other processes from writing while the result lives, or refuse.

        The result is equal for as long as the lock has been unbroken.
        """

    @abstractmethod
    def unlock(self) -> None: ...
