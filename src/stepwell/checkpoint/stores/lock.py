"""One writer to a folder. The system drops the lock when its process dies, however that happens.

The lock is on a file, since NFS and Lustre keep a folder's lock on the client that took it.
"""

import os
import re
import secrets
import sys
import weakref
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from stepwell.checkpoint.stores.client import Version
from stepwell.checkpoint.stores.lease import Lease, leased
from stepwell.checkpoint.stores.paths import file_system_errors
from stepwell.errors import CheckpointError

NAME = ".lock"
_HELD: "weakref.WeakValueDictionary[object, Lock]" = weakref.WeakValueDictionary()
_ONLY_LOCAL = re.compile(r"\b(localflock|nolock|local_lock=(all|flock))\b")


class Lock:
    """It lasts while anything refers to it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.identity, self.owner = _identity(self.descriptor), list[int]()
        self.release = weakref.finalize(self, _release, path, self.descriptor, self.owner)


def locked(folder: Path, lease_seconds: float) -> Lock | Lease:
    """Within a process the lock is shared. Where no lock would reach other machines, a lease."""
    if (held := _HELD.get(_identity(path := folder / NAME))) is not None:
        return held
    if sys.platform == "win32" or _has_only_local_locks(folder):
        return leased(_Files(folder), folder, "", lease_seconds)
    import fcntl

    while True:
        try:
            fcntl.flock((lock := Lock(path)).descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.release()
            raise CheckpointError(
                f"another process is saving to {folder}; stop it or close() its Checkpoints, or "
                "use another folder"
            ) from None
        except OSError as cause:
            if cause.filename is not None:  # the file could not even be made
                raise
            lock.release()
            path.unlink(missing_ok=True)
            return leased(_Files(folder), folder, "", lease_seconds)
        if lock.identity == _identity(path):  # or its last holder has just deleted it
            lock.owner.append(os.getpid())
            _HELD[lock.identity] = lock
            return lock


class _Files:
    """What a lease needs of a bucket, on a disk. Only making a file is atomic on all of them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.top, self.identity = folder, str(folder), os.path.realpath(folder)

    @file_system_errors()
    def read_small(self, key: str, limit: int) -> tuple[bytes, Version] | None:
        with suppress(FileNotFoundError), (self._folder / key).open("rb") as file:
            data, modified = file.read(limit), os.fstat(file.fileno()).st_mtime
            return data, Version(len(data), data.hex(), None, datetime.fromtimestamp(modified, UTC))
        return None

    @file_system_errors()
    def swap(self, key: str, content: bytes, expected: Version | None) -> Version | None:
        found = self.read_small(key, 2 * len(content))
        if (found and found[1].e_tag) != (expected and expected.e_tag):
            return None
        path = self._folder / (key if found is None else f"{key}-{secrets.token_hex(4)}")
        with suppress(FileExistsError):
            with path.open("xb") as file:
                file.write(content)
            path.replace(self._folder / key)
            return Version(len(content), content.hex(), None)
        return None

    @file_system_errors()
    def delete(self, keys: list[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)


def _identity(file: Path | int) -> object:
    with suppress(FileNotFoundError):
        return (status := os.stat(file)).st_dev, status.st_ino  # noqa: PTH116
    return None


def _release(path: Path, descriptor: int, owner: list[int]) -> None:
    with suppress(OSError):  # a file that stays behind locks nothing
        if owner == [os.getpid()] and _identity(path) == _identity(descriptor):
            path.unlink()
    os.close(descriptor)


def _has_only_local_locks(folder: Path) -> bool:
    """Whether Linux has mounted it with an option that makes every lock succeed."""
    lines = Path("/proc/mounts").read_text().splitlines() if Path("/proc/mounts").exists() else []
    options = {fields[1]: fields[3] for fields in map(str.split, lines)}
    real = folder.resolve()
    mount = next((str(each) for each in (real, *real.parents) if str(each) in options), "")
    return bool(_ONLY_LOCAL.search(options.get(mount, "")))


def _drop_in_child() -> None:
    """A data loader's worker may outlive a killed run, and must not keep its lock."""
    for lock in list(_HELD.values()):
        lock.release()
    _HELD.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_in_child)
