"""One writer to a folder. The system drops the lock when its process dies, however that happens."""

import os
import sys
import weakref
from pathlib import Path

from stepwell.errors import CheckpointError, warn

_HELD: "weakref.WeakValueDictionary[tuple[int, int], Lock]" = weakref.WeakValueDictionary()


class Lock:
    """On the folder itself, so it leaves no file. It lasts while anything refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)


def locked(folder: Path) -> Lock | None:
    """Within a process the lock is shared. None where the system cannot lock a folder."""
    if sys.platform == "win32":
        return None
    import fcntl

    status = folder.stat()
    if (lock := _HELD.get((status.st_dev, status.st_ino))) is not None:
        return lock
    lock = Lock(descriptor := os.open(folder, os.O_RDONLY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.release()
        raise CheckpointError(
            f"another process is saving to {folder}; stop it or close() its Checkpoints, or use "
            "another folder"
        ) from None
    except OSError as cause:
        warn(f"cannot lock {folder} ({cause.strerror}); see that no other run saves there")
    _HELD[status.st_dev, status.st_ino] = lock
    return lock


def _drop_in_child() -> None:
    """A data loader's worker may outlive a killed run, and must not keep its lock."""
    for lock in list(_HELD.values()):
        lock.release()
    _HELD.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_in_child)
