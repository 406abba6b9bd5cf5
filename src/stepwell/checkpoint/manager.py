"""`Checkpoints`: saving a run so that it survives a kill, and resuming it."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

from stepwell.checkpoint.arguments import SaveArguments
from stepwell.checkpoint.background import Background
from stepwell.checkpoint.entries.base import Entry, Stateful
from stepwell.checkpoint.entries.deepspeed import ZeroEntry
from stepwell.checkpoint.entries.loader import check_loaders
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.optimizer import OptimizerEntry
from stepwell.checkpoint.entries.state import ENGINE, entries_of, half_loaded, topology_of, watch
from stepwell.checkpoint.format.text import STATE_BYTES
from stepwell.checkpoint.hub import Hub, Uploads
from stepwell.checkpoint.layouts.transformers import Tokenizer, tokenizer_files
from stepwell.checkpoint.loop import Loop, Outage, Saver
from stepwell.checkpoint.native import is_native
from stepwell.checkpoint.plan import SavePlan
from stepwell.checkpoint.policy import IS_BEST, Best, Retention, SavePolicy
from stepwell.checkpoint.resume import resume
from stepwell.checkpoint.roll_back import RollBack, Trouble, Watch
from stepwell.checkpoint.save import Draft, checked_step, collect, commit, divide
from stepwell.checkpoint.stage import Stage
from stepwell.checkpoint.stores import lease
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.manifest import NAME as MANIFEST
from stepwell.checkpoint.stores.manifest import Manifest, Ranking
from stepwell.checkpoint.stores.paths import Location, file_system_errors
from stepwell.checkpoint.stores.urls import (
    Address,
    StorageOptions,
    check_folder,
    is_within,
    locate,
    scheme_of,
    store_at,
)
from stepwell.checkpoint.writer import Writer
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.topology import Topology
from stepwell.errors import (
    CheckpointError,
    TrainingError,
    listing,
    suggestion,
    warn,
)
from stepwell.logs import history
from stepwell.logs.journal import Journal, Metrics
from stepwell.logs.protocol import LogEvent, Logger
from stepwell.runtime.result import StepResult
from stepwell.stepper.stepper import Stepper
from stepwell.threads import alone


class Checkpoints:
    """Saves `state` to `root/checkpoint-<step>/`, and restores it bit for bit.

    In a run of several ranks, all of them make one, and make the same calls.

    Args:
        root: The run's folder, or an s3://, gs:// or az:// URL.
        state: Names for objects with `state_dict` and `load_state_dict`, and for dicts,
            tensors, arrays and generators. The one called "model" is written in Hugging Face
            layout. The global random generators are always included, and so is whatever an
            optimizer trains. None stands for an entry that is given up.
        every: The steps between the saves of `save_if_due`; likewise `every_epochs` and
            `every_seconds`. With none of them, it saves every half hour.
        at_end: A loop that calls `save_if_due` saves its last step: once the state's Stepper is
            done, or else at `close`.
        on_signal: `save_if_due` also saves after SIGUSR1 or SIGTERM, and after SIGTERM then
            exits. By default signals are watched from its first call, and with True from now.
        keep: How many of the newest checkpoints to keep. With no limit at all, all are kept.
        keep_best: Which to keep besides; likewise one for each multiple of `keep_every`.
        overwrite: Delete the checkpoints that are in `root`, and start afresh.
        background: Copy the state, and write the copy while training goes on.
        tokenizer: A transformers tokenizer, to be saved beside the model.
        trainable_only: Leave out frozen weights that have not changed. The default for adapters.
        consolidate: Write a sharded model's weights whole as well.
        hub: Where to upload.
        loggers: Where `log` writes, besides the history in each checkpoint.
        roll_back: When `save_if_due` goes back to an earlier checkpoint.
        storage_options: obstore's options for a URL, such as `endpoint` and `access_key_id`.
        lease_seconds: In a bucket, how long after a writer's death the next one may begin.
        outage_seconds: How long a background run trains on while its store takes no commit.
        topology: The run's ranks, where they cannot be inferred from the state.
    """

    _ALONE = False
    """For a subclass whose host calls it on one rank only. It then joins no collective."""
    _COUNTS_STEPS = True
    """Whether the step count is in the state, so that a roll-back sets it back."""

    def __init__(
        self,
        root: Address,
        state: Mapping[str, object],
        *,
        every: int | None = None,
        every_epochs: float | None = None,
        every_seconds: float | None = None,
        at_end: bool = True,
        on_signal: bool | None = None,
        keep: int | None = None,
        keep_best: Best | None = None,
        keep_every: int | None = None,
        overwrite: bool = False,
        background: bool = False,
        tokenizer: Tokenizer | None = None,
        trainable_only: bool | None = None,
        consolidate: bool = False,
        hub: Hub | None = None,
        loggers: Iterable[Logger] = (),
        roll_back: RollBack | None = None,
        storage_options: StorageOptions | None = None,
        lease_seconds: float = lease.SECONDS,
        outage_seconds: float = 3600.0,
        topology: Topology | None = None,
    ) -> None:
        state = cast(Mapping[str, Stateful], state)  # entries_of checks each object
        self._state, self._trainable_only, self._best = state, trainable_only, keep_best
        if ENGINE in entries_of(state, trainable_only) and background:
            raise CheckpointError(
                "DeepSpeed writes its shards from live memory; turn background off"
            )
        if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds <= lease.LONGEST_TERM):
            raise CheckpointError(f"lease_seconds={lease_seconds!r}; give up to an hour's seconds")
        if not (isinstance(outage_seconds, int | float) and outage_seconds >= 0):
            raise CheckpointError(f"outage_seconds={outage_seconds!r}; give a number from 0 up")
        self.root = locate(root, storage_options)
        self._storage_options = storage_options
        check_folder(self.root)
        self._policy = SavePolicy(
            every, every_epochs, every_seconds, at_end, _stepper_in(state), self._epoch
        )
        self._history = history.History()
        retention = Retention(keep, keep_best, keep_every)
        self._writer = Writer(store_at(self.root, lease_seconds), retention)
        self._overwrite = overwrite
        topology = topology_of(state, topology)
        self._ranks = Ranks(topology, alone=self._ALONE, shared=True)
        self._watch = None if roll_back is None else Watch(roll_back, state, self._COUNTS_STEPS)
        self._background = Background() if background else None
        self._loop = Loop(
            Saver(state, self._save_due, self._finish_write, lambda: self._step, self._path),
            self._policy,
            self._ranks,
            self._background,
            Outage(outage_seconds if background else 0, self._writer.store.is_remote),
            on_signal=on_signal,
        )
        root_name, rank = str(self.root), self._ranks.rank
        self._journal = Journal(
            self._history, loggers, root_name, self._claim_alone, self._loop.is_ending, rank=rank
        )
        self._journal.score = None if keep_best is None or rank else keep_best.metric
        watch(self._entries(state))
        self._beside = {} if tokenizer is None else tokenizer_files(tokenizer)
        self._consolidate, self._plan = consolidate or hub is not None, SavePlan()
        self._writing_ranks = Ranks(topology, alone=self._ALONE) if background else self._ranks
        self._uploads = Uploads(hub) if hub is not None and not self._ranks.rank else None
        self._calls = threading.RLock()
        self._step: int | None = None
        """The step that this run last saved, or resumed from its own folder."""
        self._unloaded: set[str] = set()
        """The entries of this run's checkpoint that its resume did not load."""
        self._stage: tuple[str, ...] = ()
        self._agreed = self._claimed = self._saved = self._uploading = False
        self._arguments: SaveArguments | None = None

    @classmethod
    def from_arguments(cls, args: object, state: Mapping[str, object], **options: Any) -> Self:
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
        self._writer.in_use = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if isinstance(error, Exception) and self._loop.is_ending():
                self._loop.save_what_is_left(error)
        finally:
            self._close(ended=kind is None)

    def close(self) -> None:
        """Save the loop's last step, finish all background work, and unlock the folder."""
        self._close(ended=True)

    def save(
        self, step: int, metrics: Metrics | None = None, *, files: Mapping[str, bytes] | None = None
    ) -> Location:
        """Commit a checkpoint, then prune. Saving the same step again replaces it.

        `files` are further contents by name, and take the place of any of ours that has it. Where
        that is a file of weights, ours is kept too, for a resume.
        """
        ranks, metrics, extra = self._ranks, metrics or {}, files or {}
        with alone(self._calls):
            self._finish_write()
            numbers, entries = history.as_numbers(metrics), self._entries(self._state)
            self._check_complete()
            step, (shared, own) = ranks.each(
                lambda: (checked_step(step, self._step or 0), collect(entries, self._beside, extra))
            )
            self._plan, divergence = divide(step, shared, self._plan, entries, ranks)
            self._clear_once()
            logged = {name: value for name, value in metrics.items() if name != IS_BEST}
            self._journal.add(step, logged, in_history=False)
            self._uploading = ranks.first(partial(self._catch_up, step))
            draft = Draft(
                self._manifest(step, numbers, entries),
                self._plan.files(shared) | own | ({} if ranks.rank else dict(extra)),
                self._progress(step),
                None if ranks.rank or history.NAME in extra else self._history.rows(STATE_BYTES),
                next((each for each in entries.values() if isinstance(each, ZeroEntry)), None),
                self._consolidate,
                went_on_from=self._step or 0,
            )
            scores, self._journal.scores = self._journal.scores, {}
            self._policy.restart(step)
            self._loop.outage.begin()
            if self._background is None:
                with ExitStack() as afterwards:
                    afterwards.callback(self._writer.report)
                    self._commit_and_prune(draft, scores)
            else:
                self._writing_ranks.connect()
                if not (self._saved or self._claimed):  # a refusal must not wait for the next save
                    self._claim()
                trained = [e.optimizer for e in entries.values() if isinstance(e, OptimizerEntry)]
                copy = ranks.each(partial(self._background.copy, draft.files, trained))
                draft = replace(draft, files=copy.files, copied=copy.done)
                self._background.start(copy, partial(self._commit_and_prune, draft, scores))
            if divergence is not None:
                self._finish_write()
                raise TrainingError(
                    f"{divergence}. Each rank's values are saved in {self._path(step)}"
                )
        return self._path(step)

    def save_if_due(self, step: int, metrics: Metrics | None = None) -> Location | None:
        """Call this after every step. It saves a step once, for whichever reason.

        With `roll_back`, it may instead restore an earlier step, and `stepper.step_count` with it.
        """
        self._begin()
        if self._uploads is not None:
            self._uploads.report(leave=math.inf)
        if self._watch is not None and (trouble := self._watch.trouble(step)):
            with alone(self._calls):
                self._roll_back(self._watch, trouble, step)
            return None if self._COUNTS_STEPS else self._save_due(step, None)
        return self._loop.after_step(step, metrics, will_be_closed=self._writer.in_use)

    def log(self, step: int, metrics: Metrics | StepResult, *, in_history: bool = True) -> None:
        """Give a step's report, or any numbers, to the loggers. This involves no other rank.

        With `in_history` they also join the log history in each checkpoint's `trainer_state.json`,
        as a save's metrics do, and count for `keep_best`. A report is read once it has left the
        device, so nothing waits.
        """
        self._journal.add(step, metrics, in_history=in_history)
        if scores := self._journal.scores:
            saved = {self._step, self._policy.last_saved, *self._writer.facts}
            scores = self._journal.scores = {
                s: scores[s] for s in scores if s in saved or s >= step
            }
            if self._background is None and self._saved:
                self._add_scores({s: scores.pop(s) for s in list(scores) if s in saved})

    @property
    def log_history(self) -> list[dict[str, Any]]:
        """All that was logged, also before a resume."""
        self._journal.read(wait=True)
        return list(self._history.log)

    def wait(self) -> None:
        """Finish a background save, and raise its error if it had one. Then finish the uploads.

        The other ranks wait here for rank 0's uploads, rather than in a collective that times out.
        """
        self._finish_write()
        if self._uploading:
            self._ranks.first(self._finish_uploads)

    def _finish_uploads(self, *, is_last: bool = False) -> None:
        if self._uploads is not None:
            self._uploads.report(leave=0)
            if is_last and self._step is not None:
                self._uploads.finish(self._step, self._path(self._step))
            if self._saved:
                self._writer.prune_again(busy=())
                self._writer.report()

    def resume(
        self,
        path: Address | None = None,
        *,
        weights_only: bool = False,
        restart: str | Collection[str] = (),
        strict: bool = True,
    ) -> int:
        """Restore the state in place, and return the checkpoint's step; 0 if there is none yet.

        `restart` and `strict` begin a new stage of the run, once. When that stage has checkpoints
        in `root`, the same call goes on from the newest.

        Args:
            path: A checkpoint or a run's folder, stepwell's or another tool's. By default, the
                newest checkpoint in `root` that verifies.
            weights_only: Restore only the modules, to start a new run from them.
            restart: The entries that begin afresh. "data" stands for the loaders, and "schedule"
                for the schedulers and a Stepper's schedule.
            strict: If False, take whatever fits, and the leading rows of a tensor that has grown.
                A warning lists the rest.
        """
        try:
            with alone(self._calls):
                self._finish_write()
                self._journal.settle()
                given = self._arguments if path is None else None
                told = None if given is None else given.resume_from_checkpoint
                source = told if isinstance(told, Path) else path
                place = None if source is None else self._locate(source)
                entries, ranks = self._entries(self._state), self._ranks.size
                stage = Stage.of(restart, entries, place, ranks, strict=strict)
                load = partial(self._resume, stage=stage, weights_only=weights_only)
                if place is not None and not weights_only and self._has_begun(stage):
                    return load(None) or 0
                return (load(path) if given is None else self._resume_as_told(given, load)) or 0
        except CheckpointError as error:
            if half_loaded(self._entries(self._state)):
                error.args = (f"{error}. The state is now half loaded, and cannot be saved",)
            raise

    def _has_begun(self, stage: Stage) -> bool:
        def has_a_checkpoint() -> bool:
            steps = sorted(self._writer.store.survey().committed, reverse=True)
            manifests = filter(None, (Manifest.read_if_whole(self._path(step)) for step in steps))
            return any(stage.origin in each.stage for each in islice(manifests, 1))

        return bool(stage.origin) and not self._overwrite and self._ranks.first(has_a_checkpoint)

    def _resume_as_told(self, given: SaveArguments, load: Callable[..., int | None]) -> int | None:
        """A run that began from another's checkpoint goes on from its own once it has one."""
        source = given.resume_from_checkpoint
        if isinstance(source, Path) and is_within(self._locate(source), self.root):
            return load(source)
        afresh = source is False or self._overwrite
        if not afresh and (step := load(None)) is not None:
            return step
        if isinstance(source, Path):
            return load(source)
        if given.init_from_checkpoint is not None:
            load(given.init_from_checkpoint, weights_only=True)
        if afresh:  # only now, as those weights may have come from what an overwrite deletes
            self._claim()
        return None

    def _resume(self, path: Address | None, *, stage: Stage, weights_only: bool) -> int | None:
        source = None if path is None else self._locate(path)
        self._agree_on_root(is_used=source is None)
        self._stage = stage.marks or self._stage
        if source is None and self._overwrite:
            self._claim()
            return None
        step = self._restore(source, stage, weights_only=weights_only)
        if step is not None and not weights_only:
            self._journal.mark(LogEvent("resume", step))
        return step

    def _begin(self) -> None:
        if not self._claimed:
            self._check_complete()
            self._claim()  # better now than after `every` steps of work
            watch(entries := self._entries(self._state))
            check_loaders(entries, self._ranks)
            self._claimed = True
            self._loop.begin()

    def _epoch(self) -> float | None:
        return None if (stepper := _stepper_in(self._state)) is None else stepper.epoch

    def _save_due(self, step: int, metrics: Metrics | None) -> Location:
        return self.save(step, metrics)

    def _roll_back(self, watcher: Watch, trouble: Trouble, step: int) -> None:
        self._finish_write()
        self._journal.settle()
        found = self._ranks.first(lambda: self._writer.store.survey().committed)
        saved = [each for each in found if each <= (self._step or 0)]  # the rest were abandoned
        saved = self._policy.regular(saved) if self._COUNTS_STEPS else saved
        watcher.roll_back(trouble, step, saved, self._load_earlier, self._journal)
        self._ranks.first(self._journal.flush)

    def _load_earlier(self, step: int, stage: Stage) -> None:
        self._restore(self._path(step), stage, weights_only=False)

    def _restore(self, source: Location | None, stage: Stage, *, weights_only: bool) -> int | None:
        watch(entries := self._entries(self._state))
        store = self._writer.store
        found = resume(source, store, entries, self._ranks, stage, weights_only=weights_only)
        if found is None:
            return None
        step, progress, present, unloaded, marks = found
        self._loop.last_call = None
        if not weights_only:
            self._history.restore(progress.get("log_history"))
            self._journal.scores = {}
            self._unloaded = set() if present is None else unloaded
            self._stage = marks
            self._policy.restart(step)
            self._journal.go_on_from(0 if present is None else step)
            if present is not None:
                self._writer.adopt(present)
                self._step, self._overwrite = step, False
        return step

    def _entries(self, state: Mapping[str, Stateful]) -> dict[str, Entry]:
        return entries_of(state, self._trainable_only, self._ranks)

    def _locate(self, path: Address) -> Location:
        """The storage options are for the root's kind of store, or for any if the root is local."""
        is_for_it = scheme_of(self.root) in (None, scheme_of(path))
        return locate(path, self._storage_options if is_for_it else None)

    def _agree_on_root(self, *, is_used: bool = True) -> None:
        if not self._agreed:
            self._ranks.decide(str(self.root), partial(_check_root, self.root, is_used=is_used))
            self._agreed = is_used

    def _check_complete(self) -> None:
        if dropped := sorted(self._unloaded - self._state.keys()):
            raise CheckpointError(
                f"the run's checkpoint also holds {listing(map(repr, dropped))}, which a save "
                f"would drop; resume with it in the state, or give it up with "
                f"state[{dropped[0]!r}] = None"
            )

    def _claim(self) -> None:
        self._clear_once()
        self._ranks.first(self._writer.claim)

    def _claim_alone(self) -> None:
        """Lock the folder from rank 0. With `overwrite`, existing checkpoints are allowed."""
        if self._overwrite:
            self._writer.take_hold()
        else:
            self._writer.claim()

    def _clear_once(self) -> None:
        self._agree_on_root()
        if self._overwrite:
            self._ranks.first(self._writer.clear)
            self._overwrite = False

    def _catch_up(self, step: int) -> bool:
        """On rank 0. Gives whether there are uploads, for which the other ranks must then wait."""
        if (uploads := self._uploads) is not None:
            uploads.report(leave=0 if step in uploads.busy else 2)
        self._journal.flush()
        return uploads is not None

    def _manifest(
        self, step: int, given: history.Numbers, entries: Mapping[str, Entry]
    ) -> Manifest:
        """A checkpoint's metrics are all that were logged or saved for its step."""
        self._history.add(step, given)
        metrics, ranking = self._history.numbers_at(step) | given, None
        if (best := self._best) is not None:
            ranking = Ranking(best.metric, best.mode, best.count)
            if step in self._journal.scores:
                metrics[best.metric] = self._journal.scores.pop(step)
            if given and best.metric not in metrics:
                hint = suggestion(best.metric, given)
                warn(f"keep_best's metric {best.metric!r} is absent; {hint}")
        kinds = {name: entry.kind for name, entry in entries.items() if name != GENERATORS}
        size, stage = self._ranks.size, self._stage
        return Manifest(step, metrics, kinds, {}, size, keep_best=ranking, stage=stage)

    def _progress(self, step: int) -> dict[str, object]:
        progress: dict[str, object] = {"global_step": step}
        if (stepper := self._policy.stepper) is not None:
            progress |= {"epoch": stepper.epoch or 0, "num_input_tokens_seen": stepper.tokens_seen}
            progress["max_steps"] = stepper.recipe.schedule.total_steps or 0
        return progress

    def _commit_and_prune(self, draft: Draft, scores: Mapping[int, float | None]) -> None:
        """The part of a save during which training may go on."""
        step, uploads, ranks = draft.manifest.step, self._uploads, self._writing_ranks
        try:
            ranks.first(partial(self._add_scores, scores))
        except CheckpointError:
            self._journal.scores = {**scores, **self._journal.scores}
            raise
        with alone(self._writer.lock):
            commit(draft, self._writer, ranks)
            self._step, self._saved, self._loop.outage.since = step, True, None
            self._journal.mark(LogEvent("save", step))
            if uploads is not None and uploads.hub.strategy != "end":
                uploads.add(step, self._path(step))
            ranks.first(lambda: self._writer.prune(uploads.busy if uploads else ()))

    def _add_scores(self, scores: Mapping[int, float | None]) -> None:
        """Those that were logged for a step after its save."""
        for step, score in scores.items():
            if self._best is not None and (step == self._step or step in self._writer.facts):
                self._writer.add_metrics(step, {self._best.metric: score})

    def _path(self, step: int) -> Location:
        return self.root / f"checkpoint-{step}"

    def _finish_write(self) -> None:
        if self._background is not None:
            try:
                self._background.finish()
            finally:
                self._writer.report()

    def _close(self, *, ended: bool) -> None:
        try:
            with ExitStack() as closing:
                closing.callback(self._journal.close)
                if ended:
                    self._loop.save_at_end()
                self._finish_write()
                self._journal.read(wait=True)
                if self._saved or self._claimed:
                    scores, self._journal.scores = self._journal.scores, {}
                    self._add_scores(scores)
            if ended and self._uploading:
                self._ranks.first(partial(self._finish_uploads, is_last=True))
            else:  # after an error, the other ranks may never get here
                self._finish_uploads(is_last=ended)
        finally:
            if not (self._background and self._background.is_writing):  # a second Ctrl-C
                self._writer.in_use = self._claimed = self._saved = self._uploading = False
                self._writer.release()
                self._ranks.close()
                self._writing_ranks.close()
            self._loop.close()
        if ended:
            self._loop.pass_on_signals()


def _check_root(root: Location, roots: list[str], *, is_used: bool) -> None:
    if (other := next((r for r, each in enumerate(roots) if each != roots[0]), None)) is not None:
        raise CheckpointError(
            f"rank 0 saves to {roots[0]} and rank {other} to {roots[other]}, but they are one run; "
            "give all the same folder, or state separate runs with "
            "topology=stepwell.Topology(group)"
        )
    with file_system_errors():
        is_trainers = COMMITTED.fullmatch(root.name) and (root / history.NAME).is_file()
        if is_used and (is_trainers or ((root / MANIFEST).is_file() and is_native(root))):
            raise CheckpointError(
                f"{root} is a checkpoint, not a run's folder; give {root.parent}, and pass this "
                "path to resume()"
            )


def _stepper_in(state: Mapping[str, object]) -> Stepper | None:
    return next((target for target in state.values() if isinstance(target, Stepper)), None)
