"""`Checkpoints`: saving a run so that it survives a kill, and resuming it."""

import operator
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat

from stepwell.checkpoint.arguments import SaveArguments
from stepwell.checkpoint.background import Buffers
from stepwell.checkpoint.commit import Draft, commit
from stepwell.checkpoint.format import history
from stepwell.checkpoint.format.manifest import Manifest
from stepwell.checkpoint.format.shards import Plans, local_plans, own_part
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.handlers.base import Stateful
from stepwell.checkpoint.handlers.deepspeed import ZeroEntry
from stepwell.checkpoint.handlers.state import ENGINE, entries_of, files_of, restore
from stepwell.checkpoint.hub import Hub, Uploads
from stepwell.checkpoint.layouts.transformers import Tokenizer, tokenizer_files
from stepwell.checkpoint.policy import Cadence, Signals
from stepwell.checkpoint.ranks import Ranks
from stepwell.checkpoint.readers.discovery import named, newest_whole
from stepwell.checkpoint.retention import Best, Retention
from stepwell.checkpoint.stores.posix import RunFolder
from stepwell.checkpoint.writer import WriterLease
from stepwell.errors import CheckpointError, suggestion, warn
from stepwell.stepper.stepper import Stepper

Metrics = Mapping[str, SupportsFloat | None]


class Checkpoints:
    """Saves `state` to `root/checkpoint-<step>/`, and restores it bit for bit.

    In a run of several ranks, all of them make one, and make the same calls.

    Args:
        root: The run's folder.
        state: Names for objects with `state_dict` and `load_state_dict`. The one called "model"
            is written in Hugging Face layout. The global random generators are always included.
        every: The steps between the saves of `save_if_due`; likewise `every_epochs` and
            `every_seconds`. With `at_end` it also saves once the state's Stepper is done.
        on_signal: It also saves after SIGUSR1 or SIGTERM, and after SIGTERM then exits.
        keep: How many of the newest checkpoints to keep. With no limit at all, all are kept.
        keep_best: Which to keep besides; likewise the multiples of `keep_every`.
        overwrite: Delete the checkpoints that are in `root`, and start afresh.
        background: Copy the state, and write the copy while training goes on.
        tokenizer: A transformers tokenizer, to be saved beside the model.
        trainable_only: Leave frozen weights out, but for a fingerprint. The default for PEFT.
        consolidate: Write a sharded model's weights whole as well.
        hub: Where to upload.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        state: Mapping[str, Stateful],
        *,
        every: int | None = None,
        every_epochs: float | None = None,
        every_seconds: float | None = None,
        at_end: bool = False,
        on_signal: bool = False,
        keep: int | None = None,
        keep_best: Best | None = None,
        keep_every: int | None = None,
        overwrite: bool = False,
        background: bool = False,
        tokenizer: Tokenizer | None = None,
        trainable_only: bool | None = None,
        consolidate: bool = False,
        hub: Hub | None = None,
    ) -> None:
        self._state, self._trainable_only, self._best = state, trainable_only, keep_best
        if ENGINE in entries_of(state, trainable_only) and background:
            raise CheckpointError(
                "DeepSpeed writes its shards from live memory; turn background off"
            )
        self.root = Path(root).expanduser().absolute()
        if blocker := next((p for p in (self.root, *self.root.parents) if p.is_file()), None):
            raise CheckpointError(f"{blocker} is a file; give a folder for the checkpoints")
        self._cadence = Cadence(every, every_epochs, every_seconds, at_end, _stepper_in(state))
        self._folder, self._history = RunFolder(self.root), history.History(keep_best)
        self._lease = WriterLease(self._folder, Retention(keep, keep_best, keep_every))
        self._tokenizer_files = {} if tokenizer is None else tokenizer_files(tokenizer)
        self._overwrite, self._consolidate = overwrite, consolidate or hub is not None
        self._ranks = Ranks()
        self._background = (Buffers(), Ranks()) if background else None
        self._uploads = Uploads(hub) if hub is not None and not self._ranks.rank else None
        self._signals = Signals() if on_signal else None
        self._pending: Future[None] | None = None
        self._step: int | None = None
        """The step that this run last saved, or resumed from its own folder."""
        self._claimed = self._saved = False
        self._arguments: SaveArguments | None = None

    @classmethod
    def from_arguments(cls, args: object, state: Mapping[str, Stateful], **options: Any) -> Self:
        """From `TrainingArguments`, or a mapping, namespace or file with its keys.

        `resume()` then obeys `resume_from_checkpoint` and `init_from_checkpoint`. `options` beat
        the arguments.
        """
        arguments = SaveArguments.read(args)
        chosen = arguments.options(_stepper_in(state))
        chosen |= {"keep_every": None, **options} if "keep" in options else options
        checkpoints = cls(arguments.output_dir, state, **chosen)
        checkpoints._arguments = arguments
        return checkpoints

    def __enter__(self) -> Self:
        self._lease.in_use = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(ended=kind is None)

    def close(self) -> None:
        """Finish all background work, and let another writer have the folder."""
        self._close(ended=True)

    def save(
        self, step: int, metrics: Metrics | None = None, *, files: Mapping[str, bytes] | None = None
    ) -> Path:
        """Commit a checkpoint, then prune. Saving the same step again replaces it.

        `files` are further contents by name, and take the place of any of ours that has it.
        """
        self._finish_write()
        draft = self._draft(step, metrics or {}, files or {})
        step = draft.manifest.step
        self._cadence.restart()
        if self._background is None:
            self._commit(draft, self._ranks)
        else:
            executor = ThreadPoolExecutor(1, "stepwell-save")
            self._pending = executor.submit(self._commit, draft, self._background[1])
            executor.shutdown(wait=False)
        return self._folder.path(step)

    def save_if_due(self, step: int, metrics: Metrics | None = None) -> Path | None:
        """Call this after every step. It saves a step once, for whichever reason."""
        if self._ranks.size == 1 and self._pending is not None and self._pending.done():
            self._finish_write()  # with several ranks, all must meet an error at the same call
        if not self._claimed:
            self._claim()  # better now than after `every` steps of work
            self._claimed = True
        if self._uploads is not None:
            self._uploads.report(wait=False)
        cadence, signals = self._cadence, self._signals
        late, received = False, set[int]()
        if signals or cadence.seconds or cadence.epochs:
            votes = self._ranks.each(
                lambda: (cadence.by_clocks(), signals.take() if signals else ())
            )
            late, received = any(v for v, _ in votes), {n for _, numbers in votes for n in numbers}
        if not (cadence.by_progress(step) or late or received):
            return None
        self._finish_write()
        path = None if step == self._step else self.save(step, metrics)
        if signals and received:
            self._finish_write()
            signals.pass_on(received)
        return path

    def log(self, step: int, metrics: Metrics) -> None:
        """Add to the log history in `trainer_state.json`, as a save's metrics are."""
        self._history.add(step, history.as_numbers(metrics))

    @property
    def log_history(self) -> list[dict[str, Any]]:
        """All that was logged, also before a resume."""
        return list(self._history.log)

    def wait(self) -> None:
        """Finish a background save, and raise its error if it had one. Then finish the uploads."""
        self._finish_write()
        if self._uploads is not None:
            self._uploads.report(wait=True)
            if self._saved:
                self._lease.prune(busy=())

    def resume(
        self, path: str | os.PathLike[str] | None = None, *, weights_only: bool = False
    ) -> int:
        """Restore the state in place, and return the checkpoint's step; 0 if there is none yet.

        Args:
            path: A checkpoint or a run's folder, stepwell's or another tool's. By default, the
                newest checkpoint in `root` that verifies.
            weights_only: Restore only the modules, to start a new run from them.
        """
        self._finish_write()
        if path is None and (given := self._arguments) is not None:
            return self._resume_as_told(given, weights_only=weights_only)
        return self._resume(path, weights_only=weights_only) or 0

    def _resume_as_told(self, given: SaveArguments, *, weights_only: bool) -> int:
        """A run that began from another's checkpoint goes on from its own once it has one."""
        source = given.resume_from_checkpoint
        if isinstance(source, Path) and self.root.resolve() in source.resolve().parents:
            return self._resume(source, weights_only=weights_only) or 0
        afresh = source is False or self._overwrite
        if not afresh and (step := self._resume(None, weights_only=weights_only)) is not None:
            return step
        if isinstance(source, Path):
            return self._resume(source, weights_only=weights_only) or 0
        if given.init_from_checkpoint is not None:
            self._resume(given.init_from_checkpoint, weights_only=True)
        if afresh:  # only now, as those weights may have come from what an overwrite deletes
            self._claim()
        return 0

    def _resume(self, path: str | os.PathLike[str] | None, *, weights_only: bool) -> int | None:
        ranks = self._ranks
        if path is not None:
            saved = named(Path(path).expanduser().absolute(), ranks, weights_only=weights_only)
        elif self._overwrite:
            self._claim()
            return None
        elif found := newest_whole(self.root, ranks, weights_only=weights_only):
            saved = found
        else:
            return None
        restore(saved, self._state, ranks, weights_only=weights_only)
        if not weights_only:
            same_run = saved.folder.parent.resolve() == self.root.resolve()
            self._history.restore(history.read_json(saved.folder / history.NAME), same_run=same_run)
            self._cadence.restart()
            if same_run:
                self._step, self._lease.steps = saved.step, set(self._folder.checkpoints())
                self._overwrite = False
        return saved.step or 0

    def _claim(self) -> None:
        self._clear_once()
        self._ranks.first(self._lease.claim)

    def _clear_once(self) -> None:
        if self._overwrite:
            self._ranks.first(self._lease.clear)
            self._overwrite = False

    def _draft(self, step: int, metrics: Metrics, extra: Mapping[str, bytes]) -> Draft:
        ranks, entries = self._ranks, entries_of(self._state, self._trainable_only)
        shared: Files = {**self._tokenizer_files}
        own: Files = {}

        def gather() -> tuple[int, Plans]:
            number = self._checked_step(step)
            for files, more in zip((shared, own), files_of(entries), strict=True):
                files |= more
            return number, local_plans(shared)

        numbers = history.as_numbers(metrics)
        if numbers and (best := self._best) and best.metric not in numbers:
            warn(
                f"keep_best's metric {best.metric!r} is absent; {suggestion(best.metric, numbers)}"
            )
        steps, plans = zip(*ranks.each(gather), strict=True)
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"the ranks are saving steps {list(steps)}; give all the same one"
            )
        if unfit := [name for name in extra if Path(name).name != name or name == "manifest.json"]:
            raise CheckpointError(f"{unfit[0]!r} cannot name a file here; give a plain name")

        def make_room() -> None:
            if self._uploads is not None:
                self._uploads.report(wait=steps[0] in self._uploads.busy)
            self._lease.make_room(steps[0], went_on_from=self._step or 0)

        self._clear_once()
        ranks.first(make_room)
        shared[history.NAME] = self._history.to_bytes(steps[0], numbers, self._cadence.stepper)
        files = own_part(shared | dict(extra), plans, ranks.rank) | own
        if self._background is not None:
            copies: list[Files] = []
            buffers = self._background[0]
            ranks.each(lambda: copies.append(buffers.copy(files)))
            files = copies[0]
        kinds = {name: entry.kind for name, entry in entries.items()}
        engine = next((each for each in entries.values() if isinstance(each, ZeroEntry)), None)
        manifest = Manifest(steps[0], numbers, kinds, {}, ranks.size)
        return Draft(manifest, files, engine, self._consolidate)

    def _commit(self, draft: Draft, ranks: Ranks) -> None:
        step, uploads = draft.manifest.step, self._uploads
        self._lease.steps.add(step)
        commit(draft, self._folder, ranks)
        self._step, self._saved = step, True
        if uploads is not None and uploads.hub.strategy != "end":
            uploads.add(step, self._folder.path(step))
        ranks.first(lambda: self._lease.prune(uploads.busy if uploads else ()))

    def _finish_write(self) -> None:
        if (pending := self._pending) is not None:
            error = pending.exception()
            self._pending = None
            if error is not None:
                raise error

    def _close(self, *, ended: bool) -> None:
        try:
            self._finish_write()
            uploads, step = self._uploads, self._step
            if ended and uploads and uploads.hub.strategy == "end" and step is not None:
                uploads.add(step, self._folder.path(step))
            self.wait()
        finally:
            self._lease.in_use = self._claimed = self._saved = False
            self._lease.release()
            if self._signals is not None:
                self._signals.close()
        if ended and self._signals is not None:  # one that came after the last step
            self._signals.pass_on(self._signals.take())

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


def _stepper_in(state: Mapping[str, Stateful]) -> Stepper | None:
    return next((target for target in state.values() if isinstance(target, Stepper)), None)
