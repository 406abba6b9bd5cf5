"""Telling what a path holds, and finding the checkpoint to read, also beside a live writer."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepwell.checkpoint.foreign.deepspeed import DeepSpeed
from stepwell.checkpoint.foreign.distributed import Distributed
from stepwell.checkpoint.foreign.huggingface import HuggingFace
from stepwell.checkpoint.foreign.lightning import Lightning
from stepwell.checkpoint.foreign.trainer import Progress, TrainerFolder
from stepwell.checkpoint.native import NativeReader, is_native
from stepwell.checkpoint.saved import Reader, read_on_each
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.manifest import DamagedError
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    Location,
    file_system_errors,
    matching,
    name_within,
)
from stepwell.checkpoint.stores.snapshot import stamp, unchanged
from stepwell.checkpoint.stores.urls import run_store
from stepwell.distributed.ranks import ALONE, Ranks
from stepwell.errors import CheckpointError, listing, warn

T = TypeVar("T")
Load = Callable[[Reader], object]
"""Reads from a checkpoint. It may be called again with another, if that one fails it."""

_NUMBERED = re.compile(r"(?:checkpoint|step|global_step)[-_](\d+)")
_ATTEMPTS = 8


def opened(path: Location) -> Reader | None:
    """The checkpoint at `path`, if it is one. Nothing is verified but stepwell's manifest."""
    if path.is_file():
        return Lightning.at(path) or HuggingFace(path)
    if is_native(path):
        return NativeReader.at(path)
    source = DeepSpeed.found_in(path) or HuggingFace.found_in(path) or Distributed.found_in(path)
    return source and (TrainerFolder.around(path, source) or source)


def expected(path: Location) -> Reader:
    if (saved := opened(path)) is None:
        raise DamagedError(f"{path} holds no checkpoint: it has no manifest.json, and no weights")
    return saved


@file_system_errors()
def listed(root: Location) -> list[Location]:
    """A run's checkpoints, oldest first: ours and Trainer's, or else Accelerate's and the like."""
    return [root / name for name in _survey(root, archives=True)[0]]


def best_of(root: Location) -> Location | None:
    """The run's best checkpoint, as the newest readable one records it. None if that is gone."""

    def find() -> Location | None:
        paths = listed(root)
        for path in reversed(paths):
            try:
                with unchanged(path):
                    if isinstance(saved := expected(path), Lightning):
                        return saved.best if saved.best in paths else None
                    step = Progress.read(saved.folder).best_step
            except DamagedError:
                continue
            return next((each for each in paths if each.name == f"checkpoint-{step}"), None)
        return None

    return steadily(find)


@file_system_errors()
def steadily(read: Callable[[], T]) -> T:
    """Start `read` again whenever a live writer replaces or prunes what it was reading."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return read()
        except ChangedError:
            time.sleep(0.002 * attempt)
    return read()


def newest_whole(
    root: Location, ranks: Ranks = ALONE, *, weights_only: bool, load: Load | None = None
) -> Reader | None:
    """The newest checkpoint that verifies, with a warning for each that does not.

    None means that there are no checkpoints. If there are, but none is whole, it raises. Give
    `load` rather than read from the result: a bucket's files are then fetched only once.
    """
    return steadily(lambda: _newest_whole(root, ranks, weights_only, load))


def named(
    path: Location, ranks: Ranks = ALONE, *, weights_only: bool, load: Load | None = None
) -> Reader:
    """The checkpoint at `path`, or the newest whole one if that is a run's folder."""
    return steadily(lambda: _named(path, ranks, weights_only, load))


def check_exists(path: Location) -> None:
    if not path.exists():
        if isinstance(path, Path) and (path.parent / f".{path.name}.replaced").exists():
            raise ChangedError.at(path)
        raise CheckpointError(f"{path} is not a folder; name a checkpoint or a run's folder")


def _survey(root: Location, *, archives: bool) -> tuple[list[str], list[str]]:
    """With `archives`, Lightning's files count where there are no folders."""
    committed, unfinished = run_store(root).survey()
    if committed:
        return list(committed.values()), unfinished
    names = {}
    for within in ("", "checkpoints/"):
        for path in matching(root, f"{within}*"):
            is_surveyed = not within and COMMITTED.fullmatch(path.name)
            if not is_surveyed and (match := _NUMBERED.fullmatch(path.name)) and path.is_dir():
                names[int(match[1])] = within + path.name
    if archives and not names:
        return [name_within(path, root) for path in Lightning.listed(root)], unfinished
    return [names[number] for number in sorted(names)], unfinished


def _newest_whole(
    root: Location, ranks: Ranks, weights_only: bool, load: Load | None, *, archives: bool = False
) -> Reader | None:
    candidates, unfinished = ranks.first(lambda: _survey(root, archives=archives))
    problems: list[str] = []
    notes = [
        f"passing over {root / name}, a save that was never committed, or is under way"
        for name in unfinished
    ]

    def announce_and_load(saved: Reader, name: str) -> None:
        for note in [*notes, *(f"{each}; resuming from {name} instead" for each in problems)]:
            warn(note)
        notes.clear()
        if load is not None:
            load(saved)

    for name in reversed(candidates):
        try:
            use = partial(announce_and_load, name=name)
            return _read(root / name, ranks, weights_only, use, loads=load is not None)
        except (DamagedError, _WeightsOnlyError) as problem:
            problems.append(str(problem))
    for note in notes:
        warn(note)
    if problems:
        raise CheckpointError(
            f"no checkpoint in {root} is whole: {'; '.join(problems[:8])}. Restore one from a "
            "copy, or start afresh in another folder"
        )
    return None


def _named(path: Location, ranks: Ranks, weights_only: bool, load: Load | None) -> Reader:
    def may_be_a_run() -> bool:
        check_exists(path)
        if path.is_file() or is_native(path):
            return False
        here = opened(path)  # Trainer leaves its last weights in the run's folder too
        return here is None or (not weights_only and here.why_weights_only() is not None)

    is_run = any(read_on_each(ranks, may_be_a_run))
    if is_run and (found := _newest_whole(path, ranks, weights_only, load, archives=True)):
        return found
    try:
        if is_run:  # a run's folder without a checkpoint, perhaps
            read_on_each(ranks, lambda: expected(path).kind)
        return _read(path, ranks, weights_only, load, loads=load is not None)
    except DamagedError as damage:
        others = [other.name for other in reversed(listed(path.parent)) if other != path]
        way_out = f"try {listing(others)}" if others else "name a whole checkpoint"
        raise CheckpointError(f"{damage}; {way_out}") from damage
    except _WeightsOnlyError as reason:
        raise CheckpointError(
            f"{reason}; start a new run from them with weights_only=True"
        ) from None


class _WeightsOnlyError(CheckpointError):
    """A checkpoint that is whole, but that a run cannot go on from."""


def _read(
    path: Location, ranks: Ranks, weights_only: bool, use: Load | None, *, loads: bool
) -> Reader:
    """All ranks get the same checkpoint, or the same kind of error."""
    readers: list[Reader] = []
    if (before := ranks.first(lambda: stamp(path))) is None:
        raise ChangedError.at(path)

    def require_same() -> None:
        if ranks.first(lambda: stamp(path)) != before:
            raise ChangedError.at(path)

    try:
        read_on_each(ranks, lambda: readers.append(expected(path)))
        require_same()
        (saved,) = readers
        if problems := saved.damage(ranks, to_load=loads):
            raise DamagedError(problems[0])
        if not weights_only and (reason := saved.why_weights_only()):
            raise _WeightsOnlyError(reason)
        if use is not None:
            use(saved)
    except (DamagedError, _WeightsOnlyError):
        require_same()
        raise
    return saved
