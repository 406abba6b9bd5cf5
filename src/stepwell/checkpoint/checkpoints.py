"""`Checkpoints`: saving a run so that it survives a kill, and resuming it."""

import math
import operator
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Self, SupportsFloat

from stepwell.checkpoint import manifest as manifests
from stepwell.checkpoint.discovery import named, newest_whole
from stepwell.checkpoint.entries import Files, Stateful
from stepwell.checkpoint.folder import RunFolder, write_file
from stepwell.checkpoint.huggingface import Tokenizer, tokenizer_files
from stepwell.checkpoint.manifest import Manifest
from stepwell.checkpoint.retention import Best, Metrics, check_count, expired
from stepwell.checkpoint.state import entries_of, files_of, restore
from stepwell.checkpoint.tensors import serialised
from stepwell.errors import CheckpointError, listing, suggestion, warn
from stepwell.sharding import world_size


class Checkpoints:
    """Saves `state` to `root/checkpoint-<step>/`, and restores it bit for bit.

    Args:
        root: The run's folder.
        state: Names for objects with `state_dict` and `load_state_dict`. The one called "model"
            is written in Hugging Face layout. The global random generators are always included.
        every: The number of steps between the saves of `save_if_due`.
        keep: How many of the newest checkpoints to keep.
        keep_best: Which to keep besides. With neither limit, all are kept.
        background: Copy the state, and write the copy while training goes on.
        tokenizer: A transformers tokenizer, to be saved beside the model.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        state: Mapping[str, Stateful],
        *,
        every: int | None = None,
        keep: int | None = None,
        keep_best: Best | None = None,
        background: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        if world_size() > 1:
            raise CheckpointError(
                "Checkpoints runs in one process, and this run has several; "
                "use torch.distributed.checkpoint"
            )
        for name, value in (("every", every), ("keep", keep)):
            if value is not None:
                check_count(name, value)
        entries_of(state)
        self.root = Path(root).expanduser().absolute()
        if blocker := next((p for p in (self.root, *self.root.parents) if p.is_file()), None):
            raise CheckpointError(f"{blocker} is a file; give a folder for the checkpoints")
        self._folder, self._state = RunFolder(self.root), state
        self._every, self._keep, self._keep_best = every, keep, keep_best
        self._background = background
        self._tokenizer_files = {} if tokenizer is None else tokenizer_files(tokenizer)
        self._pending: Future[None] | None = None
        self._step: int | None = None
        """The step that this run last saved, or resumed from its own folder."""
        self._own: set[int] = set()
        """The steps on disk that this run wrote, or found there when it resumed."""
        self._folder_checked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.wait()

    def save(self, step: int, metrics: Mapping[str, SupportsFloat] | None = None) -> Path:
        """Commit a checkpoint, then prune. Saving the same step again replaces it."""
        self.wait()
        step = self._checked_step(step)
        numbers = self._checked_metrics(metrics or {})
        later = [other for other in self._check_folder() if other > (self._step or 0)]
        entries = entries_of(self._state)
        kinds = {name: entry.kind for name, entry in entries.items()}
        files = {**self._tokenizer_files, **files_of(entries)}
        self._set_aside(later)
        if self._background:
            executor = ThreadPoolExecutor(1, "stepwell-save")
            self._pending = executor.submit(self._commit, step, numbers, kinds, _copied(files))
            executor.shutdown(wait=False)
        else:
            self._commit(step, numbers, kinds, files)
        return self._folder.path(step)

    def save_if_due(
        self, step: int, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> Path | None:
        """Save if `step` is a multiple of `every` that this run has not saved yet."""
        if self._pending is not None and self._pending.done():
            self.wait()
        if not self._folder_checked:
            self._check_folder()  # better now than after `every` steps of work
        if self._every is None or step == 0 or step % self._every:
            return None
        self.wait()
        return None if step == self._step else self.save(step, metrics)

    def wait(self) -> None:
        """Finish a background save, and raise its error if it had one."""
        if (pending := self._pending) is not None:
            error = pending.exception()
            self._pending = None
            if error is not None:
                raise error

    def resume(
        self, path: str | os.PathLike[str] | None = None, *, weights_only: bool = False
    ) -> int:
        """Restore the state in place, and return the checkpoint's step; 0 if there is none yet.

        Args:
            path: A checkpoint, or another run's folder. By default, the newest one in `root` that
                verifies.
            weights_only: Restore only the modules, to start a new run from them.
        """
        self.wait()
        if path is not None:
            folder, manifest = named(Path(path).expanduser().absolute())
        elif found := newest_whole(self._folder):
            folder, manifest = found
        else:
            return 0
        entries = entries_of(self._state, weights_only=weights_only)
        if not weights_only and (unused := manifest.entries.keys() - entries.keys()):
            warn(f"{folder} also holds {listing(map(repr, sorted(unused)))}, which is not restored")
        restore(folder, manifest, entries, weights_only=weights_only)
        if not weights_only and folder.parent.resolve() == self.root.resolve():
            self._step, self._own = manifest.step, set(self._folder.checkpoints())
        return manifest.step

    def _commit(self, step: int, metrics: Metrics, kinds: dict[str, str], files: Files) -> None:
        try:
            with self._folder.staged(step) as draft:
                records = {}
                for name, content in files.items():
                    for parent in reversed(Path(name).parents):
                        (draft / parent).mkdir(exist_ok=True)
                    blocks = [content] if isinstance(content, bytes) else serialised(content)
                    records[name] = write_file(draft / name, blocks)
                manifest = Manifest(step, metrics, kinds, records)
                write_file(draft / manifests.NAME, [manifest.to_bytes()])
                self._own.add(step)
        except OSError as cause:
            raise CheckpointError(
                f"cannot save {self._folder.path(step)}: {cause.strerror or cause}. Earlier "
                "checkpoints are whole; make room or mend the folder, then save or resume again"
            ) from cause
        self._step = step
        self._prune()

    def _prune(self) -> None:
        """Only what this run owns, and can read the manifest of, is counted or deleted."""
        metrics = {}
        for step, folder in self._folder.checkpoints().items():
            if step in self._own and (manifest := Manifest.read_if_whole(folder)):
                metrics[step] = manifest.metrics
        for step in expired(metrics, self._keep, self._keep_best):
            try:
                self._folder.remove(step)
            except OSError as cause:
                raise CheckpointError(
                    f"the checkpoint was saved, but {self._folder.path(step)} cannot be deleted: "
                    f"{cause.strerror}; delete it by hand"
                ) from cause
            self._own.discard(step)

    def _set_aside(self, steps: list[int]) -> None:
        """The run went on from an earlier checkpoint, so these must not be resumed or replaced."""
        for step in steps:
            try:
                target = self._folder.set_aside(step)
            except OSError as cause:
                raise CheckpointError(
                    f"cannot set {self._folder.path(step)} aside: {cause.strerror}; move it by hand"
                ) from cause
            self._own.discard(step)
            warn(f"this run went on from before checkpoint-{step}, which is now {target.name}")

    def _check_folder(self) -> list[int]:
        """The steps on disk, all of which must be this run's."""
        found = self._folder.checkpoints()
        if foreign := [path.name for step, path in found.items() if step not in self._own]:
            raise CheckpointError(
                f"{self.root} holds {listing(foreign)} from another run; call resume() first to "
                "go on with that run, or save to another folder"
            )
        self._folder_checked = True
        return list(found)

    def _checked_step(self, step: int) -> int:
        try:
            step = operator.index(step)
        except TypeError:
            raise CheckpointError(f"step={step!r} is not a whole number; give one") from None
        if step < (self._step or 0):
            raise CheckpointError(
                f"cannot save step {step}, which is before step {self._step or 0}; "
                "to go back, resume() an earlier checkpoint"
            )
        return step

    def _checked_metrics(self, metrics: Mapping[str, SupportsFloat]) -> Metrics:
        numbers = {}
        for name, value in metrics.items():
            if not isinstance(value, SupportsFloat):
                raise CheckpointError(f"the metric {name!r} is {value!r}; give a number")
            numbers[str(name)] = float(value) if math.isfinite(value) else None
        if numbers and (best := self._keep_best) and best.metric not in numbers:
            warn(
                f"keep_best's metric {best.metric!r} is absent; {suggestion(best.metric, numbers)}"
            )
        return numbers


def _copied(files: Files) -> Files:
    return {
        name: content
        if isinstance(content, bytes)
        else {key: tensor.detach().to("cpu", copy=True) for key, tensor in content.items()}
        for name, content in files.items()
    }
