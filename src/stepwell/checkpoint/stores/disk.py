"""A run's folder on a file system. Every change to it is one rename."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import xxhash

from stepwell.checkpoint.stores.base import COMMITTED, Blocks, Survey, Undeleted, check_staged
from stepwell.checkpoint.stores.lock import Lock, locked
from stepwell.checkpoint.stores.manifest import NAME, FileRecord, Manifest, hash_of
from stepwell.checkpoint.stores.paths import StoreError
from stepwell.errors import CheckpointError

_REPLACED = re.compile(r"\.checkpoint-(0|[1-9][0-9]*)\.replaced")
_TEMPORARY = re.compile(r"\.checkpoint-[0-9]+\.(staging|deleting)-[0-9a-f]{8}")
_WRITE_BEHIND = 2**24


@dataclass(frozen=True)
class PosixStaging:
    folder: Path

    def write(self, name: str, blocks: Blocks, size: int = 0) -> FileRecord:
        if not self.folder.is_dir():
            raise CheckpointError(
                f"this rank cannot see {self.folder}, which rank 0 made; all need one file system "
                "or an object store, and nothing else may delete from the run's folder"
            )
        return write_within(self.folder, name, blocks)

    def local_folder(self) -> AbstractContextManager[Path]:
        return nullcontext(self.folder)

    def adopt(self, folder: Path, name: str) -> FileRecord:
        return adopt_file(folder / name)


class PosixStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock: Lock | None = None

    @property
    def identity(self) -> object:
        return os.path.realpath(self.root)

    def survey(self) -> Survey:
        """A replaced checkpoint is moved away first, and counts until its successor is there."""
        names = self._folders()
        found = _matching(_REPLACED, names) | _matching(COMMITTED, names)
        staged = [name for name in names if _TEMPORARY.fullmatch(name) and ".staging-" in name]
        return Survey(dict(sorted(found.items())), staged)

    def hold(self) -> object:
        make_durably(self.root)
        self._lock = locked(self.root)
        return self._lock or self

    def release(self) -> None:
        self._lock = None

    def stamp(self) -> object:
        return self.root.stat().st_mtime_ns

    def sweep(self, only: str | None = None) -> Undeleted:
        if only is not None:
            return self.remove(f".{only}.replaced")
        names, undeleted = self._folders(), Undeleted()
        for step, name in _matching(_REPLACED, names).items():
            if f"checkpoint-{step}" in names:
                undeleted |= self.remove(name)
            else:
                (self.root / name).rename(self.root / f"checkpoint-{step}")
        for name in filter(_TEMPORARY.fullmatch, names):
            undeleted |= self.remove(name) if ".staging-" in name else _delete(self.root / name)
        return undeleted

    def begin(self, step: int) -> str:
        (self.root / (name := _scratch(step, "staging"))).mkdir()
        return name

    def staging(self, name: str) -> PosixStaging:
        return PosixStaging(self.root / name)

    def publish(self, name: str, manifest: Manifest, *, replace: bool) -> None:
        draft, final = self.root / name, self.root / f"checkpoint-{manifest.step}"
        write_file(draft / NAME, [manifest.to_bytes()])
        flush_tree(draft)
        check_staged(draft, manifest.files)
        if replace:
            final.rename(self.root / f".{final.name}.replaced")
        draft.rename(final)  # which fails if another writer has made that checkpoint meanwhile
        flush_folder(self.root)

    def remove(self, name: str) -> Undeleted:
        """It is renamed first, so that nobody finds it, or commits it, half deleted."""
        path, number = self.root / name, re.search("[0-9]+", name)
        doomed = path.with_name(_scratch(int(number[0]) if number else 0, "deleting"))
        try:
            path.rename(doomed)
        except FileNotFoundError:
            return {}
        except OSError as cause:
            return {str(path): cause.strerror or str(cause)}
        return _delete(doomed)

    def remove_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def set_aside(self, step: int) -> str:
        names = (self.root / f"checkpoint-{step}.set-aside-{number}" for number in count(1))
        target = next(name for name in names if not name.exists())
        (self.root / f"checkpoint-{step}").rename(target)
        flush_folder(self.root)
        return target.name

    def _folders(self) -> list[str]:
        try:
            with os.scandir(self.root) as entries:
                return sorted(entry.name for entry in entries if entry.is_dir())
        except FileNotFoundError:
            return []
        except OSError as cause:
            raise StoreError(f"cannot list {self.root}: {cause.strerror}") from cause


def _scratch(step: int, purpose: str) -> str:
    return f".checkpoint-{step}.{purpose}-{secrets.token_hex(4)}"


def _matching(pattern: re.Pattern[str], names: Iterable[str]) -> dict[int, str]:
    return {int(match[1]): name for name in names if (match := pattern.fullmatch(name))}


def _delete(path: Path) -> Undeleted:
    try:
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path)
    except OSError as cause:
        shutil.rmtree(path, ignore_errors=True)  # the space of all the other files is still freed
        if os.path.lexists(path):
            return {str(path): cause.strerror or str(cause)}
    return {}


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> FileRecord:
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


def write_within(folder: Path, name: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """Subfolders are made as needed, but never `folder` itself: someone may have deleted it."""
    for parent in reversed(Path(name).parents[:-1]):
        (folder / parent).mkdir(exist_ok=True)
    return write_file(folder / name, blocks)


def adopt_file(path: Path) -> FileRecord:
    """Flush and hash a file that something else has written."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return FileRecord(path.stat().st_size, hash_of(path))


def make_durably(folder: Path) -> None:
    if not folder.is_dir():
        make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        flush_folder(folder.parent)


def flush_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        flush_folder(Path(folder))


def flush_folder(folder: Path) -> None:
    if os.name != "posix":
        return  # Windows cannot open a folder
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
