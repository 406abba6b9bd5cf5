"""A resume: the one way in which any checkpoint gets into a live run."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import is_tensor
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.discovery import Use, candidates
from stepwell.checkpoint.entries.base import Entry, Restore, resuming
from stepwell.checkpoint.entries.loader import is_data, lost_position
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.optimizer import OptimizerEntry
from stepwell.checkpoint.entries.state import ENGINE, mark_half_loaded, mark_loaded
from stepwell.checkpoint.fitting import Fitting, names_in
from stepwell.checkpoint.format.text import STATE_BYTES, parse_json
from stepwell.checkpoint.saved import SavedRun, read_on_each
from stepwell.checkpoint.stage import Stage
from stepwell.checkpoint.stores.base import Store
from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.checkpoint.stores.reading import read_limited, untrusted
from stepwell.checkpoint.stores.urls import is_in_run
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, listing, warn
from stepwell.logs import history
from stepwell.runtime.schedulers import realign_schedulers


class Resumed(NamedTuple):
    step: int
    progress: Mapping[str, Any]
    """The checkpoint's `trainer_state.json`."""
    present: set[int] | None
    """The steps that the run's folder held then. None if the checkpoint is another run's."""
    unloaded: set[str]
    """The checkpoint's entries that the state lacks."""
    stage: tuple[str, ...]
    """The marks for the checkpoints that follow."""


def resume(
    source: Location | None,
    run: Store,
    entries: Mapping[str, Entry],
    ranks: Ranks,
    stage: Stage,
    *,
    weights_only: bool,
) -> Resumed | None:
    """Load `source`, or the run's newest whole checkpoint. None if the run has none yet.

    Whatever can be checked first is, on all ranks, before anything changes. If loading then fails,
    the state cannot be saved until a later resume succeeds.
    """
    if weights_only:
        entries = {name: each for name, each in entries.items() if isinstance(each, ModuleEntry)}
    place = run.root if source is None else source
    use: Use = "weights" if weights_only else "resume"
    for candidate in candidates(place, use, ranks, is_root=source is None):
        with candidate:
            saved, progress, present = candidate.open(), dict[str, Any](), None
            if not weights_only:
                progress = read_on_each(ranks, partial(_read_progress, saved))
                if is_in_run(saved.path, run.root):
                    present = ranks.first(lambda: set(run.survey().committed))
            unloaded = _load(saved, entries, ranks, stage.after(saved.stage), weights_only)
            return Resumed(saved.step or 0, progress, present, unloaded, stage.marks or saved.stage)
    return None


def _load(
    saved: SavedRun, entries: Mapping[str, Entry], ranks: Ranks, stage: Stage, weights_only: bool
) -> set[str]:
    """Gives the saved entries that the state lacks, unless the stage gives them up."""
    taken = {name: each for name, each in entries.items() if name not in stage.fresh}
    fitting = Fitting(stage.strict, stage.restarts_schedule, _elsewhere(taken, ranks))
    fitting.renew((entries[name] for name in entries.keys() - taken.keys()), taken.values())
    unloaded = set() if weights_only else saved.entries.keys() - {*entries, ENGINE}
    if not stage.strict:
        fitting.note("not taken", sorted(map(repr, unloaded)))
    elif unloaded:
        names = listing(map(repr, sorted(unloaded)))
        warn(f"{saved.folder} also holds {names}, which is not restored")
    steps = read_on_each(ranks, partial(_prepare, saved, taken, ranks, fitting, weights_only))
    if fitting.left:
        warn(f"this run differs from {saved.path}; {fitting}")
    mark_half_loaded(taken)
    read_on_each(ranks, partial(_apply, saved, steps, ranks))
    mark_loaded(taken)
    return unloaded if stage.strict else set()


def _read_progress(saved: SavedRun) -> dict[str, Any]:
    """A log that cannot be read costs the run its log history, and never its state."""
    if not (path := saved.folder / history.NAME).is_file():
        return {}
    problem = f"{path} is over the limit of {STATE_BYTES:,} bytes"
    if path.stat().st_size <= STATE_BYTES:
        text = read_limited(path, STATE_BYTES)
        try:
            if isinstance(progress := parse_json(text, path), dict):
                return progress
            problem = f"{path} holds no JSON object"
        except DamagedError as damage:
            problem = str(damage)
    warn(f"{problem}, so the log history starts afresh; copy that file if you want to keep it")
    return {}


def _elsewhere(entries: Mapping[str, Entry], ranks: Ranks) -> dict[str, set[str]]:
    """By entry, the names of the tensors that only a pipeline's other stages have."""
    if ranks.size == 1 or ranks.topology.stages == 1:
        return {}
    own = names_in(entries)

    def joined(stages: list[dict[str, set[str]]]) -> dict[str, set[str]]:
        return {name: set().union(*(each.get(name, ()) for each in stages)) for name in own}

    everywhere = ranks.decide({} if ranks.topology.data_rank else own, joined)
    return {name: everywhere.get(name, set()) - names for name, names in own.items()}


def _prepare(
    saved: SavedRun,
    entries: Mapping[str, Entry],
    ranks: Ranks,
    fitting: Fitting,
    weights_only: bool,
) -> list[tuple[Entry, Restore]]:
    if not entries:
        raise CheckpointError("the state has no module to take the weights; add the model")
    if saved.entries and not fitting.strict:
        known = {*saved.entries, GENERATORS, ENGINE}
        new = [n for n, each in entries.items() if n not in known and not is_data(each.target)]
        entries = {name: each for name, each in entries.items() if name not in new}
        fitting.note("started afresh", list(map(repr, new)))
    with untrusted(saved.path, CheckpointError):
        states, steps = saved.states_for(entries, ranks, weights_only=weights_only), []
    for name, entry in entries.items():
        with resuming(saved.folder, entry):
            if name in states:
                steps.append((entry, entry.prepare(fitting.fitted(entry, states[name]))))
            elif is_data(entry.target) and saved.step:
                raise lost_position(name, "the checkpoint has no position for it")
    return steps


def _apply(saved: SavedRun, steps: list[tuple[Entry, Restore]], ranks: Ranks) -> None:
    with saved.deferring_errors() if ranks.size > 1 else nullcontext():
        for entry, restore in steps:
            with resuming(saved.folder, entry, is_users_code=entry.is_users_code):
                restore()
    optimizers = [entry for entry, _ in steps if isinstance(entry, OptimizerEntry)]
    for entry, _ in steps:
        if type(entry) is OptimizerEntry:
            realign_schedulers(entry.optimizer)
        elif isinstance(entry.target, LRScheduler):
            groups = entry.target.optimizer.param_groups
            if not any(groups is each.optimizer.param_groups for each in optimizers):
                _write_rates(entry.target)


def _write_rates(scheduler: LRScheduler) -> None:
    """Into an optimizer that starts afresh, while its schedule goes on."""
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=False):
        group["lr"] = group["lr"].fill_(rate) if is_tensor(group["lr"]) else rate
