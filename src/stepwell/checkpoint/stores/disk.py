"""A folder on a file system. Every change to a run's folder is one rename."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, count
from pathlib import Path

import xxhash

from stepwell.checkpoint.stores.base import COMMITTED, Blocks, Store, Survey, Undeleted
from stepwell.checkpoint.stores.lease import SECONDS
from stepwell.checkpoint.stores.lock import locked
from stepwell.checkpoint.stores.manifest import HASH_END, NAME, FileRecord, Manifest
from stepwell.checkpoint.stores.paths import DamagedError, StoreError, check_new_name
from stepwell.checkpoint.stores.reading import opened, streamed
from stepwell.checkpoint.stores.snapshot import Snapshot
from stepwell.errors import CheckpointError

_REPLACED = re.compile(r"\.checkpoint-(0|[1-9][0-9]*)\.replaced")
_TEMPORARY = re.compile(r"\.checkpoint-[0-9]+\.(staging|deleting)-[0-9a-f]{8}")
_WRITE_BEHIND = 2**24


class DiskStore(Store):
    root: Path
    is_remote = False

    def __init__(self, root: Path, lease_seconds: float = SECONDS) -> None:
        self.root, self._seconds = root, lease_seconds
        self._lock: object = None
        self._written: dict[str, None] = {}
        """The names at the top, in the order in which this object wrote to them."""

    @property
    def identity(self) -> object:
        return os.path.realpath(self.root)

    def survey(self) -> Survey:
        """A replaced checkpoint is moved away first, and counts until its successor is there."""
        names = self._folders()
        found = _matching(_REPLACED, names) | _matching(COMMITTED, names)
        staged = [name for name in names if _TEMPORARY.fullmatch(name) and ".staging-" in name]
        return Survey(dict(sorted(found.items())), staged)

    def sizes(self, key: str, names: Collection[str]) -> dict[str, int]:
        sizes = {}
        for name in names:
            with suppress(FileNotFoundError, NotADirectoryError):
                sizes[name] = (self.root / key / name).stat().st_size
        return sizes

    def revision(self) -> object:
        return self.root.stat().st_mtime_ns

    def stamp(self) -> object:
        with suppress(DamagedError), opened(self.root / NAME, buffering=0) as file:
            status = os.fstat(file.fileno())
            return status.st_ino, status.st_mtime_ns, file.read(HASH_END)
        with suppress(OSError):
            return self.root.stat().st_ino
        return None

    def snapshot(self, manifest: Manifest, is_current: Callable[[], bool]) -> Snapshot:
        return Snapshot(self.root, manifest, is_current)

    def write(self, key: str, name: str, blocks: Blocks, size: int = 0) -> FileRecord:
        """Subfolders are made as needed, but never `key` itself: someone may have deleted it."""
        check_new_name(name)
        if not (folder := self.root / key).is_dir():
            raise CheckpointError(
                f"this rank cannot see {folder}, which rank 0 made; all need one file system or "
                "an object store, and nothing else may delete from the run's folder"
            )
        for parent in reversed(Path(name).parents[:-1]):
            (folder / parent).mkdir(exist_ok=True)
        self._written |= {} if key else {name.partition("/")[0]: None}
        return _write_file(folder / name, blocks)

    def local_folder(self, key: str) -> AbstractContextManager[Path]:
        return nullcontext(self.root / key)

    def adopt(self, key: str, name: str, folder: Path) -> FileRecord:
        with (folder / name).open("rb+") as file:
            os.fsync(file.fileno())
        digest = xxhash.xxh3_128()
        for block in streamed(folder / name, 2**20):
            digest.update(block)
        return FileRecord((folder / name).stat().st_size, digest.hexdigest())

    def begin(self, name: str) -> str:
        (draft := _hidden(self.root / name, "staging")).mkdir()
        return draft.name

    def commit(self, key: str, manifest: Manifest, *, replace: bool) -> None:
        self.write(key, NAME, [manifest.to_bytes()])
        _flush_tree(self.root / key)
        self.check_written(key, manifest.files)
        _rename(self.root / key, self.root / f"checkpoint-{manifest.step}", replace=replace)

    def amend(self, name: str, manifest: Manifest) -> None:
        draft = _hidden(path := self.root / name / NAME, "staging")
        _write_file(draft, [manifest.to_bytes(manifest.folder)])
        draft.replace(path)
        _flush_folder(path.parent)

    def probe(self) -> None:
        """Mounts of buckets often cannot rename a folder."""
        draft = self.root / self.begin("checkpoint-0")
        doomed = _hidden(self.root / "checkpoint-0", "deleting")
        try:
            _write_file(draft / NAME, [b"{}"])
            _rename(draft, doomed, replace=False)
        finally:
            _delete(draft)
            _delete(doomed)

    @contextmanager
    def staged(self, *, replace: bool = False) -> Iterator[Store]:
        """A new folder appears at once.

        A folder that is there already may be a link or a mount, so it stays, and is filled.
        """
        final = self.root
        if (is_there := final.is_dir() and not (replace and final.is_symlink())) and replace:
            yield self
            return
        # Lightning would take a leftover with "hpc_ckpt_2" in its name for that checkpoint.
        place = final / "files" if is_there else final.with_name(final.name.replace("pt_", "pt%"))
        draft = DiskStore(_hidden(place, "staging"))
        try:
            _make_durably(place.parent)
            for leftover in list(place.parent.iterdir()):
                if leftover.name.startswith(f".{place.name}.staging-"):
                    _delete(leftover)
            draft.root.mkdir()
            yield draft
            _flush_tree(draft.root)
            for name in draft._written if is_there else ():
                _rename(draft.root / name, final / name, replace=False)
            if not is_there:
                _rename(draft.root, final, replace=os.path.lexists(final))
                _delete(_replaced(final))
        except OSError as cause:
            raise StoreError(f"cannot write {final}: {cause.strerror}; choose another") from cause
        finally:
            _delete(draft.root)

    def _files_in(self, key: str) -> list[str]:
        folder = self.root / key
        paths = () if folder.is_symlink() else folder.rglob("*")
        return [p.relative_to(folder).as_posix() for p in paths if p.is_symlink() or not p.is_dir()]

    def _rescue(self, key: str, target: str) -> None:
        places = chain([target], (f"{target}.{number}" for number in count(1)))
        path = next(self.root / each for each in places if not os.path.lexists(self.root / each))
        _make_durably(path.parent)
        (self.root / key).rename(path)

    def _delete(self, name: str) -> Undeleted:
        number = re.search("[0-9]+", name)
        return _discard(self.root / name, f"checkpoint-{number[0] if number else 0}")

    def delete_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def delete_run(self) -> Undeleted:
        return _discard(self.root, self.root.name)

    def set_aside(self, step: int) -> str:
        names = (self.root / f"checkpoint-{step}.set-aside-{number}" for number in count(1))
        target = next(name for name in names if not name.exists())
        _rename(self.root / f"checkpoint-{step}", target, replace=False)
        return target.name

    def sweep(self, only: str | None = None) -> Undeleted:
        if only is not None:
            return self.delete(_replaced(self.root / only).name, heir=only)
        names, undeleted = self._folders(), Undeleted()
        for step, name in _matching(_REPLACED, names).items():
            if f"checkpoint-{step}" in names:
                undeleted |= self.delete(name, heir=f"checkpoint-{step}")
            else:
                (self.root / name).rename(self.root / f"checkpoint-{step}")
        for name in filter(_TEMPORARY.fullmatch, names):
            undeleted |= self._delete(name) if ".staging-" in name else _delete(self.root / name)
        return undeleted

    def lock(self) -> object:
        _make_durably(self.root)
        self._lock = locked(self.root, self._seconds)
        return self._lock

    def unlock(self) -> None:
        self._lock = None

    def _folders(self) -> list[str]:
        try:
            with os.scandir(self.root) as entries:
                return sorted(entry.name for entry in entries if entry.is_dir())
        except FileNotFoundError:
            return []
        except OSError as cause:
            raise StoreError(f"cannot list {self.root}: {cause.strerror}") from cause


def is_being_replaced(path: Path) -> bool:
    return _replaced(path).exists()


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{secrets.token_hex(4)}")


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def _matching(pattern: re.Pattern[str], names: Iterable[str]) -> dict[int, str]:
    return {int(match[1]): name for name in names if (match := pattern.fullmatch(name))}


def _rename(draft: Path, final: Path, *, replace: bool) -> None:
    """The commit. It fails if another writer has made that folder meanwhile."""
    if replace:
        final.rename(_replaced(final))
    draft.rename(final)
    _flush_folder(final.parent)


def _discard(path: Path, name: str) -> Undeleted:
    """Rename and then delete, so that nobody finds a folder, or commits it, half deleted."""
    try:
        doomed = path.rename(_hidden(path.with_name(name), "deleting"))
    except FileNotFoundError:
        return {}
    except OSError as cause:
        return {str(path): cause.strerror or str(cause)}
    return _delete(doomed)


def _delete(path: Path) -> Undeleted:
    try:
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)
    except OSError as cause:
        shutil.rmtree(path, ignore_errors=True)  # the space of all the other files is still freed
        if os.path.lexists(path):
            return {str(path): cause.strerror or str(cause)}
    return {}


def _write_file(path: Path, blocks: Blocks) -> FileRecord:
    """Write a new file, hashing it on the way, and flush it to the disk."""
    digest, sent = xxhash.xxh3_128(), 0
    with path.open("xb") as file:
        for block in blocks:
            digest.update(block)
            file.write(block)
            if sys.platform == "linux" and file.tell() - sent >= _WRITE_BEHIND:
                # This starts the disk on what is written so far, which fsync would wait for.
                os.posix_fadvise(file.fileno(), sent, file.tell() - sent, os.POSIX_FADV_DONTNEED)
                sent = file.tell()
        file.flush()
        os.fsync(file.fileno())
        return FileRecord(file.tell(), digest.hexdigest())


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        _make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        _flush_folder(folder.parent)


def _flush_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        _flush_folder(Path(folder))


def _flush_folder(folder: Path) -> None:
    if os.name != "posix":
        return  # Windows cannot open a folder
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
