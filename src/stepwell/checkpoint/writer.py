"""The one writer of a run's folder: which checkpoints are the run's own, and pruning them.

Only rank 0 has a use for it. It remembers what the folder holds, so a save costs the same however
many checkpoints are kept, and looks again whenever anything else may have changed the folder.
"""

import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace as replaced
from pathlib import Path

from stepwell.checkpoint.foreign.states import CONTROLLER
from stepwell.checkpoint.native import is_native
from stepwell.checkpoint.policy import Facts, Metrics, Retention
from stepwell.checkpoint.stores.base import Store, Undeleted
from stepwell.checkpoint.stores.manifest import Manifest
from stepwell.checkpoint.stores.paths import Location, StoreError
from stepwell.checkpoint.stores.reading import streamed
from stepwell.errors import CheckpointError, listing, warn
from stepwell.logs import history
from stepwell.threads import alone


class _Folder:
    """What the writers of one folder in this process share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes = 0
        self.last: object = None
        """The token of the writer that had the last turn."""
        self.writers: weakref.WeakSet[Writer] = weakref.WeakSet()


_FOLDERS: "weakref.WeakValueDictionary[object, _Folder]" = weakref.WeakValueDictionary()


class Writer:
    def __init__(self, store: Store, retention: Retention, *, saves: bool = True) -> None:
        """A writer that only prunes may take turns with a run in the same process."""
        self.store, self.retention, self._saves = store, retention, saves
        self._folder = _FOLDERS.setdefault(store.identity, _Folder())
        self.lock = self._folder.lock
        """Keeps the writers in this process apart. Hold it from `begin` to `prune`."""
        self.in_use = False
        """Whether a `with` block is open. That keeps out the other writers in this process."""
        self.is_held = False
        """Whether pruning is put off."""
        self._own: set[int] = set()
        """The steps that this run wrote, or found there when it resumed."""
        self._attempted: set[int] = set()
        """Those that it has begun to save since then, while no other writer has had a turn."""
        self._present: dict[int, None] = {}
        """The steps in the folder, in order."""
        self.facts: dict[int, Facts] = {}
        """Of those whose manifests are whole, if retention deletes any or ranks them."""
        self._hold: object = None
        self._token = object()
        self._seen: tuple[int, object] | None = None
        """The folder's count of changes and its revision, when `_present` was last right."""
        self._stuck = self._is_fit = False
        self._reported: set[str] = set()
        self._warnings: list[str] = []

    def adopt(self, steps: Collection[int]) -> None:
        """After a resume from this folder, the checkpoints that were there are this run's."""
        self._seen, self._own, self._attempted = None, set(steps), set()

    def take_hold(self) -> None:
        """Become the folder's only writer, in this process and any other, whatever it holds."""
        with self.lock:
            with self._errors("write to"):
                hold = self.store.lock()
            others = (each for each in self._folder.writers if each is not self)
            if self._saves and any(each.in_use for each in others):
                self.store.unlock()
                raise CheckpointError(
                    f"another Checkpoints is saving to {self.store.root}; close it, or use "
                    "another folder"
                )
            if hold != self._hold or self._folder.last is not self._token:
                self._seen, self._attempted = None, set()
                self._hold, self._folder.last = hold, self._token
            self._folder.writers.add(self)
            self._folder.changes += 1

    def claim(self) -> None:
        """Become the folder's writer, or refuse if it holds another run's checkpoints."""
        with alone(self.lock):
            self._begin_turn()
            if not self._is_fit:
                with self._errors("commit a checkpoint in"):
                    self.store.probe()
                self._is_fit = True
            self._end_turn()

    def release(self) -> None:
        self._hold = self._seen = None
        self.store.unlock()
        self._folder.writers.discard(self)

    def clear(self) -> None:
        """For an overwrite. What stepwell did not write is only moved out of the way."""
        with alone(self.lock):
            self.take_hold()
            with self._errors("clear"):
                self._note(self.store.sweep())
                for step, name in self.store.survey().committed.items():  # a kill leaves the newest
                    if is_native(path := self.store.root / name):
                        self._note(self.store.delete(name))
                    else:
                        warn(f"{path} is not stepwell's, and is now {self.store.set_aside(step)}")
                self.store.delete_file(CONTROLLER)

    def begin(self, step: int, went_on_from: int) -> str:
        """Make a staging folder. `publish` and `prune` follow, or else `abandon`.

        First set aside the checkpoints later than `went_on_from`, which a resume would wrongly
        prefer, and another tool's checkpoint of the same step.
        """
        self._begin_turn()
        doomed = {}
        for other in reversed(self._present):
            if other <= went_on_from:
                break
            if other > step or other not in self._attempted:
                doomed[other] = "went on from before"
        if step in self._present and not is_native(self.store.root / f"checkpoint-{step}"):
            doomed.setdefault(step, "cannot replace")
        for other, why in sorted(doomed.items()):
            with self._errors(f"set checkpoint-{other} aside in"):
                target = self.store.set_aside(other)
            self._forget(other)
            self._warnings.append(f"this run {why} checkpoint-{other}, which is now {target}")
        self._attempted.add(step)
        if self._stuck:
            self._stuck = False
            self._note(self.store.sweep())
        return self.store.begin(f"checkpoint-{step}")

    def best_with(self, manifest: Manifest) -> dict[str, object]:
        """What transformers reads of the best checkpoint. It is named from the run's folder."""
        metrics = {step: each.metrics for step, each in self.facts.items()}
        metrics[manifest.step] = manifest.metrics
        if (best := self.retention.best) is None or not (ranked := best.among(metrics)):
            return {}
        return {
            "best_metric": metrics[ranked[0]][best.metric],
            "best_global_step": ranked[0],
            "best_model_checkpoint": f"checkpoint-{ranked[0]}",
        }

    def publish(self, staged: str, manifest: Manifest) -> None:
        """Commit, and look at the result as a reader would, before anything is deleted."""
        name, replace = f"checkpoint-{manifest.step}", manifest.step in self._present
        self.store.commit(staged, manifest, replace=replace)
        folder = Manifest.read(self.store.root / name).folder
        self.store.check_written(f"{name}/{folder}".rstrip("/"), manifest.files)
        self._own.add(manifest.step)
        self._present[manifest.step] = None
        self.facts[manifest.step] = Facts(manifest.metrics, manifest.not_finite)
        if replace:
            self._note(self.store.sweep(only=name))

    def abandon(self) -> None:
        """Free the space of a save that failed. If that fails too, the next save sweeps again."""
        with suppress(OSError, CheckpointError):
            self._note(self.store.sweep())

    def prune(self, busy: Collection[int]) -> None:
        """Only what this run owns, and can read the manifest of, is counted or deleted."""
        keeps_all = self.retention.keeps_all or self.is_held
        for step, reason in ({} if keeps_all else self.retention.reasons(self.facts)).items():
            if reason is None and step not in busy:
                self._delete(step)
        self._end_turn()

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        """To a checkpoint that is committed, as when its step is evaluated after its save."""
        with alone(self.lock):
            self._begin_turn()
            name = f"checkpoint-{step}"
            if step in self.facts and (old := Manifest.read_if_whole(self.store.root / name)):
                with self._errors("write to"):
                    self.store.amend(name, new := replaced(old, metrics={**old.metrics, **metrics}))
                self.facts[step] = Facts(new.metrics, new.not_finite)
            self._end_turn()

    def add_files(self, step: int, folder: Path, names: list[str]) -> None:
        """Have a host's files deleted with a checkpoint. Those from elsewhere are copied into it.

        Files that are in it already stay unverified, since their writer may go on with them.
        """
        if not names:
            return
        with alone(self.lock), self._errors("write to"):
            self._begin_turn()
            old = Manifest.read(self.store.root / (name := f"checkpoint-{step}"))
            if folder.resolve() == (self.store.root / name).resolve():
                new = replaced(old, added=(*old.added, *names))
            else:
                key = f"{name}/{old.folder}".rstrip("/")
                copies = {
                    each: self.store.write(key, each, streamed(folder / each)) for each in names
                }
                new = replaced(old, files=old.files | copies)
            self.store.amend(name, new)
            self._end_turn()

    def prune_again(self, busy: Collection[int]) -> None:
        """Once whatever kept some checkpoints has ended."""
        with alone(self.lock):
            self._begin_turn()
            self.prune(busy)

    def report(self) -> None:
        """Issue the warnings that have gathered, on the training thread."""
        while self._warnings:
            warn(self._warnings.pop(0))

    def _begin_turn(self) -> None:
        """A turn that was interrupted leaves `_seen` out of date, and so the next looks again."""
        self.take_hold()
        with self._errors("write to"):
            if self._seen != (self._folder.changes - 1, self.store.revision()):
                self._survey()

    def _end_turn(self) -> None:
        with self._errors("write to"):
            self._seen = self._folder.changes, self.store.revision()

    def _survey(self) -> None:
        if self._seen is None or self._seen[0] != self._folder.changes - 1:
            self.facts = {}  # another writer may have saved a step again
        self._seen = None
        found = self.store.survey().committed
        self._own |= found.keys() & self._attempted  # an interrupt may have followed the commit
        if foreign := [name for step, name in found.items() if step not in self._own]:
            self.release()  # or a writer that is refused would keep the right one out
            raise CheckpointError(
                f"{self.store.root} holds {listing(foreign)} from another run; call resume() "
                "first to go on with that run (in a Trainer, train(resume_from_checkpoint=True)), "
                "give overwrite=True, or save to another folder"
            )
        self._note(self.store.sweep())
        self._present = dict.fromkeys(found)
        facts = {step: self.facts[step] for step in found if step in self.facts}
        is_wanted = self.retention.best is not None or not self.retention.keeps_all
        for step in found.keys() - facts.keys() if is_wanted else ():
            if manifest := Manifest.read_if_whole(path := self.store.root / f"checkpoint-{step}"):
                facts[step] = Facts(manifest.metrics, manifest.not_finite)
            elif self._is_taken_over(path):
                facts[step] = Facts({})
        self.facts = facts

    def _is_taken_over(self, path: Location) -> bool:
        return self.retention.is_total and not is_native(path) and (path / history.NAME).is_file()

    def _delete(self, step: int) -> None:
        path = self.store.root / f"checkpoint-{step}"
        try:
            if Manifest.read_if_whole(path) is None and not self._is_taken_over(path):
                del self.facts[step]  # it is damaged since, or deleted in part
                return
        except StoreError as error:
            return self._note({str(path): str(error)})
        self._note(undeleted := self.store.delete(path.name))
        if str(path) not in undeleted:
            self._forget(step)

    def _forget(self, step: int) -> None:
        for known in (self._present, self.facts):
            known.pop(step, None)
        self._own.discard(step)
        self._attempted.discard(step)

    def _note(self, undeleted: Undeleted) -> None:
        for path, reason in undeleted.items():
            self._stuck = True
            if path not in self._reported:
                self._reported.add(path)
                self._warnings.append(f"cannot delete {path} yet, and will try again: {reason}")

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise CheckpointError(
                f"cannot {action} {self.store.root}: {cause.strerror}; mend the folder by hand"
            ) from cause
