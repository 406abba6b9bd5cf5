"""A resume: the one way in which any checkpoint gets into a live run."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from stepwell.checkpoint.discovery import Use, candidates
from stepwell.checkpoint.entries.base import Entry, Restore, resuming
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.optimizer import OptimizerEntry
from stepwell.checkpoint.entries.state import mark_half_loaded, mark_loaded
from stepwell.checkpoint.format.text import STATE_BYTES, parse_json
from stepwell.checkpoint.saved import SavedRun, read_on_each
from stepwell.checkpoint.stores.base import Store
from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.checkpoint.stores.reading import read_limited, untrusted
from stepwell.checkpoint.stores.urls import is_in_run
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, warn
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


def resume(
    source: Location | None,
    run: Store,
    entries: Mapping[str, Entry],
    ranks: Ranks,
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
            steps = read_on_each(ranks, partial(_prepare, saved, entries, ranks, weights_only))
            mark_half_loaded(entries)
            read_on_each(ranks, partial(_apply, saved, steps, ranks))
            mark_loaded(entries)
            return Resumed(
                saved.step or 0, progress, present, saved.entries.keys() - entries.keys()
            )
    return None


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


def _prepare(
    saved: SavedRun, entries: Mapping[str, Entry], ranks: Ranks, weights_only: bool
) -> list[tuple[Entry, Restore]]:
    if not entries:
        raise CheckpointError("the state has no module to take the weights; add the model")
    with untrusted(saved.path, CheckpointError):
        states, steps = saved.states_for(entries, ranks, weights_only=weights_only), []
    for name, state in states.items():
        with resuming(saved.folder, entries[name]):
            steps.append((entries[name], entries[name].prepare(state)))
    return steps


def _apply(saved: SavedRun, steps: list[tuple[Entry, Restore]], ranks: Ranks) -> None:
    with saved.deferring_errors() if ranks.size > 1 else nullcontext():
        for entry, restore in steps:
            with resuming(saved.folder, entry, is_users_code=entry.is_users_code):
                restore()
    for entry, _ in steps:
        if type(entry) is OptimizerEntry:
            realign_schedulers(entry.optimizer)
