"""`Checkpoints` inside another trainer, which has its own loop, step count and way to save."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from stepwell.checkpoint.entries.state import bare
from stepwell.checkpoint.format.text import load_json
from stepwell.checkpoint.hub import Hub
from stepwell.checkpoint.layouts.transformers import Tokenizer
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.native import NativeRun
from stepwell.checkpoint.policy import Best
from stepwell.checkpoint.resume import resume
from stepwell.checkpoint.roll_back import RollBack, count_in
from stepwell.checkpoint.save import Draft
from stepwell.checkpoint.stage import Stage
from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.checkpoint.stores.urls import Address, StorageOptions, is_url
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, suggestion, warn
from stepwell.logs import history, json_lines
from stepwell.logs.journal import Metrics
from stepwell.logs.protocol import Logger
from stepwell.logs.tensorboard import TensorBoardLogger
from stepwell.logs.wandb import WandbLogger
from stepwell.runtime.guarded import GuardedOptimizer

_SECTIONS = {"keep_best": Best, "hub": Hub, "roll_back": RollBack}
_LOGGERS: dict[str, Callable[[], Logger]] = {
    "jsonl": json_lines.JSONLinesLogger,
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
}


class CheckpointOptions(TypedDict, total=False):
    """What a trainer's `checkpoints=` takes: the options of `Checkpoints`.

    As in a YAML file, `keep_best`, `hub` and `roll_back` may be dicts of their arguments, and a
    logger may be "jsonl", "tensorboard" or "wandb".
    """

    every: int | None
    every_epochs: float | None
    every_seconds: float | None
    at_end: bool
    on_signal: bool | None
    keep: int | None
    keep_best: Best | Mapping[str, Any] | None
    keep_every: int | None
    overwrite: bool
    background: bool
    tokenizer: Tokenizer | None
    trainable_only: bool | None
    consolidate: bool
    hub: Hub | Mapping[str, Any] | None
    loggers: Iterable[Logger | str]
    roll_back: RollBack | Mapping[str, Any] | None
    storage_options: StorageOptions | None
    lease_seconds: float
    outage_seconds: float
    topology: Topology | None


def checked_options(options: Mapping[str, object] | None) -> dict[str, Any]:
    """A user's `checkpoints=` as the arguments of `Checkpoints`."""
    if not isinstance(options, Mapping | None):
        raise CheckpointError(f"checkpoints={options!r}; give a dict, such as {{'keep': 2}}")
    checked: dict[str, Any] = dict(options or {})
    for name, value in checked.items():
        if name not in (known := CheckpointOptions.__annotations__):
            raise CheckpointError(f"checkpoints has no option {name!r}; {suggestion(name, known)}")
        if name in _SECTIONS and isinstance(value, Mapping):
            try:
                checked[name] = _SECTIONS[name](**value)
            except TypeError as cause:
                raise CheckpointError(f"checkpoints has a wrong {name}: {cause}") from cause
    if isinstance(loggers := checked.get("loggers"), Iterable) and not isinstance(loggers, str):
        checked["loggers"] = [_logger(each) if isinstance(each, str) else each for each in loggers]
    return checked


class HostedCheckpoints(Checkpoints):
    """The host calls `save_if_due` on all ranks after each update, and `save` at its own cadence.

    A roll-back restores the modules and the optimizers, and is saved at once. The host's step
    count, schedule and data go on. If an optimizer has `monitor_every` and there are no loggers,
    `log` writes `metrics.jsonl`.

    Args:
        options: The user's. They beat the host's `defaults`.
        save: Makes a save that is due in the host's way, which ends in a call of `save`.
        after_commit: Called on rank 0 with each committed step, in the thread that wrote it.
        epoch: The epochs so far, for `every_epochs`.
        local: A folder for the log, if `root` is a URL.
        is_total: `keep` counts the best checkpoint too, and another tool's that the run took over.
    """

    _COUNTS_STEPS = False

    def __init__(
        self,
        root: Address,
        state: Mapping[str, object],
        options: Mapping[str, object] | None,
        *,
        save: Callable[[int], object] | None = None,
        after_commit: Callable[[int], object] | None = None,
        epoch: Callable[[], float | None] | None = None,
        local: Path | None = None,
        is_total: bool = False,
        **defaults: Unpack[CheckpointOptions],
    ) -> None:
        self._hosts_save, self._hosts_epoch = save, epoch
        self._after_commit = after_commit
        given = checked_options({"every_seconds": math.inf, **defaults}) | checked_options(options)
        guarded = [o for o in map(bare, state.values()) if isinstance(o, GuardedOptimizer)]
        if "loggers" not in given and any(each.guard_options.monitor_every for each in guarded):
            path = local / json_lines.NAME if local and is_url(root) else None
            given["loggers"] = [json_lines.JSONLinesLogger(path)]
        super().__init__(root, state, **given)
        self._writer.retention = replace(self._writer.retention, is_total=is_total)

    @property
    def roll_backs(self) -> int:
        """How many the run has made. A host with a log of its own keeps the count there."""
        return count_in(self._history.log)

    def adopt(self, step: int) -> None:
        """Take the folder's checkpoints as this run's, for a host that loads the state itself."""
        self._finish_write()
        self._writer.adopt(self._ranks.first(lambda: self._writer.store.survey().committed))
        self._step, self._overwrite = step, False

    def begin(self, step: int | None = None) -> None:
        """Before the first step: refuse another run's folder, and watch for signals.

        Given the `step` that the run is at, it saves that if a roll-back would find nothing else.
        """
        self._begin()
        if step is not None and self._watch is not None and self._step is None:
            self._save_due(step, None)

    def finish(self) -> None:
        """After the last step, while the state is still that step's: save it if that is due."""
        self._loop.save_at_end()
        self._loop.last_call = None
        self._finish_write()

    def committed(self) -> None:
        """Wait for a background save, but not for uploads."""
        self._finish_write()

    def hold(self) -> None:
        """Prune nothing until `release`, as the host's callbacks may damage the next checkpoint."""
        self._finish_write()
        self._writer.is_held = True

    def release(self, step: int, folder: Path, added: Iterable[str]) -> None:
        """Prune again. The host's `added` files in `folder` now go with the checkpoint `step`."""
        self._finish_write()
        self._writer.is_held = False

        def on_first() -> None:
            self._writer.add_files(step, folder, list(added))
            self._writer.prune_again(self._uploads.busy if self._uploads else ())

        self._ranks.first(on_first)
        self._writer.report()

    def _epoch(self) -> float | None:
        return super()._epoch() if self._hosts_epoch is None else self._hosts_epoch()

    def _save_due(self, step: int, metrics: Metrics | None) -> Location:
        if self._hosts_save is None:
            return self.save(step, metrics)
        self._hosts_save(step)
        return self._path(step)

    def _commit_and_prune(self, draft: Draft, scores: Mapping[int, float | None]) -> None:
        super()._commit_and_prune(draft, scores)
        if self._after_commit is not None and not self._ranks.rank:
            self._after_commit(draft.manifest.step)

    def _load_earlier(self, step: int, stage: Stage) -> None:
        entries, store = self._entries(self._state), self._writer.store
        resume(self._path(step), store, entries, self._ranks, stage, weights_only=False)


class BesideCheckpoints(HostedCheckpoints):
    """For a host that also saves to paths of its own, and loads every checkpoint by itself.

    Args:
        alone: The run is this one process, even if there is a process group.
        claims: Lock the folder from the start. Without that, only a save makes the folder.
    """

    def __init__(self, *given: Any, alone: bool, claims: bool, **options: Any) -> None:
        self._ALONE, self._claims = alone, claims
        super().__init__(*given, **options)

    @property
    def is_ending(self) -> bool:
        """Whether the run has had SIGTERM."""
        return self._loop.is_ending()

    def begin_at(self, step: int, *, goes_on: bool) -> None:
        """With `goes_on`, the folder's checkpoints are this run's, as is their log up to `step`."""
        if goes_on:
            found = self._ranks.first(lambda: self._writer.store.survey().committed)
            self._writer.adopt(found)
            self._step = max((each for each in found if each <= step), default=None)
            self._overwrite = False
            self._journal.go_on_from(step)
            self._history.restore(self._ranks.first(self._saved_log))
        self._policy.restart(step)
        if self._overwrite and self._ranks.first(self.root.exists):
            self._clear_once()
        self._claimed = not self._claims
        self._begin()
        self._loop.begin()

    def _saved_log(self) -> object:
        if self._step is None:
            return None
        try:
            file = NativeRun.at(self._path(self._step)).file(history.NAME)
            return load_json(file, is_state=True).get("log_history")
        except DamagedError as damage:
            warn(f"{damage}, so the log history starts afresh")
            return None


def _logger(name: str) -> Logger:
    if name not in _LOGGERS:
        raise CheckpointError(f"there is no logger {name!r}; {suggestion(name, _LOGGERS)}")
    return _LOGGERS[name]()
