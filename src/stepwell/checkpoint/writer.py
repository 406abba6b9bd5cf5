"""Which checkpoints in a folder are this run's, and so may be replaced or pruned. For rank 0."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from stepwell.checkpoint.format.manifest import Manifest
from stepwell.checkpoint.readers.native import is_native
from stepwell.checkpoint.readers.trainer import CONTROLLER
from stepwell.checkpoint.retention import Retention
from stepwell.checkpoint.stores.lock import Lock, locked
from stepwell.checkpoint.stores.posix import RunFolder, make_durably
from stepwell.errors import CheckpointError, listing, warn

_LIVE: "weakref.WeakSet[WriterLease]" = weakref.WeakSet()


class WriterLease:
    def __init__(self, folder: RunFolder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self.steps: set[int] = set()
        """Those that this run wrote, or found there when it resumed."""
        self.in_use = False
        """Whether a `with` block is open. That keeps out the other writers in this process."""
        self._lock: Lock | None = None

    def claim(self) -> list[int]:
        """Become the folder's writer. Gives the steps on disk, all of which are this run's."""
        self._take_lock()
        found = self._folder.checkpoints()
        if foreign := [path.name for step, path in found.items() if step not in self.steps]:
            raise CheckpointError(
                f"{self._folder.root} holds {listing(foreign)} from another run; call resume() "
                "first to go on with that run, give overwrite=True, or save to another folder"
            )
        return list(found)

    def release(self) -> None:
        self._lock = None
        _LIVE.discard(self)

    def clear(self) -> None:
        """For an overwrite. What stepwell did not write is only moved out of the way."""
        self._take_lock()
        with self._errors("clear"):
            self._folder.tidy()
            for step, path in self._folder.checkpoints().items():  # so a kill leaves the newest
                if is_native(path):
                    self._folder.remove(step)
                else:
                    warn(
                        f"{path} is not stepwell's, and is now {self._folder.set_aside(step).name}"
                    )
            (self._folder.root / CONTROLLER).unlink(missing_ok=True)

    def make_room(self, step: int, went_on_from: int) -> None:
        """Later checkpoints must not be resumed or replaced, nor may another tool's be."""
        for other in self.claim():
            is_theirs = other == step and not is_native(self._folder.path(other))
            if other > went_on_from or is_theirs:
                with self._errors(f"set checkpoint-{other} aside in"):
                    target = self._folder.set_aside(other)
                self.steps.discard(other)
                why = "cannot replace" if other <= went_on_from else "went on from before"
                warn(f"this run {why} checkpoint-{other}, which is now {target.name}")

    def prune(self, busy: Collection[int]) -> None:
        """Only what this run owns, and can read the manifest of, is counted or deleted."""
        metrics = {}
        for step, folder in self._folder.checkpoints().items():
            if step in self.steps and (manifest := Manifest.read_if_whole(folder)):
                metrics[step] = manifest.metrics
        for step in self._retention.expired(metrics):
            if step not in busy:
                with self._errors(f"prune checkpoint-{step}, after a good save, from"):
                    self._folder.remove(step)
                self.steps.discard(step)

    def _take_lock(self) -> None:
        root: Path = self._folder.root
        with self._errors("write to"):
            make_durably(root)
            lock = locked(root)
        if any(o is not self and o._lock is lock and o.in_use for o in _LIVE if lock):
            raise CheckpointError(
                f"another Checkpoints is saving to {root}; close it, or use another folder"
            )
        self._lock = lock
        _LIVE.add(self)

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise CheckpointError(
                f"cannot {action} {self._folder.root}: {cause.strerror}; mend the folder by hand"
            ) from cause
