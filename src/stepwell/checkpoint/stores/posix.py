"""A run's folder. Every change to it is one rename, so a kill at any instant leaves it usable."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable
from itertools import count
from pathlib import Path

import xxhash

from stepwell.checkpoint.format.manifest import FileRecord, hash_of
from stepwell.errors import CheckpointError

_COMMITTED = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
_REPLACED = re.compile(r"\.checkpoint-(0|[1-9][0-9]*)\.replaced")
_TEMPORARY = re.compile(r"\.checkpoint-[0-9]+\.(staging|deleting)-[0-9a-f]{8}")
_WRITE_BEHIND = 2**24


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """The folders that claim to be committed checkpoints, by step, oldest first.

        A save that replaces a checkpoint moves the old one away first. If it was killed just then,
        the old one still counts.
        """
        found = self._matching(_REPLACED) | self._matching(_COMMITTED)
        return dict(sorted(found.items()))

    def unfinished(self) -> list[Path]:
        """What killed saves have left behind."""
        return [path for path in self._temporary() if ".staging-" in path.name]

    def begin(self, step: int) -> Path:
        """A draft folder, which `tidy` drops unless it is published."""
        self.tidy()
        (draft := self._scratch(step, "staging")).mkdir()
        return draft

    def publish(self, step: int, draft: Path) -> None:
        flush_tree(draft)
        if (final := self.path(step)).exists():
            final.rename(self.root / f".{final.name}.replaced")
        draft.rename(final)
        flush_folder(self.root)

    def remove(self, step: int) -> None:
        self.discard(self.path(step), step)

    def set_aside(self, step: int) -> Path:
        """Keep a checkpoint under a name that resuming and pruning pass by."""
        self.tidy()
        names = (self.root / f"checkpoint-{step}.set-aside-{number}" for number in count(1))
        target = self.path(step).rename(next(name for name in names if not name.exists()))
        flush_folder(self.root)
        return target

    def tidy(self) -> None:
        for step, path in self._matching(_REPLACED).items():
            if self.path(step).exists():
                self.discard(path, step)
            else:
                path.rename(self.path(step))
        for path in self._temporary():
            self.discard(path)

    def discard(self, path: Path, step: int = 0) -> None:
        """Renamed first: nobody may find it, or commit it, half deleted."""
        doomed = path.rename(self._scratch(step, "deleting"))
        if doomed.is_symlink():
            doomed.unlink()
        else:
            shutil.rmtree(doomed)

    def _scratch(self, step: int, purpose: str) -> Path:
        return self.root / f".checkpoint-{step}.{purpose}-{secrets.token_hex(4)}"

    def _temporary(self) -> list[Path]:
        return [path for path in self._folders() if _TEMPORARY.fullmatch(path.name)]

    def _matching(self, pattern: re.Pattern[str]) -> dict[int, Path]:
        return {int(m[1]): path for path in self._folders() if (m := pattern.fullmatch(path.name))}

    def _folders(self) -> list[Path]:
        try:
            with os.scandir(self.root) as entries:
                return sorted(Path(entry.path) for entry in entries if entry.is_dir())
        except FileNotFoundError:
            return []
        except OSError as cause:
            raise CheckpointError(f"cannot list {self.root}: {cause.strerror}") from cause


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
