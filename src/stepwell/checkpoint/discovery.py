"""Telling what a path holds, and finding the checkpoint to read, also beside a live writer."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Literal, Self, TypeVar

from stepwell.checkpoint.foreign.deepspeed import DeepSpeed
from stepwell.checkpoint.foreign.distributed import Distributed
from stepwell.checkpoint.foreign.huggingface import HuggingFace
from stepwell.checkpoint.foreign.lightning import Lightning
from stepwell.checkpoint.foreign.states import Progress
from stepwell.checkpoint.foreign.trainer import TrainerFolder
from stepwell.checkpoint.native import NativeRun, is_native
from stepwell.checkpoint.policy import Best
from stepwell.checkpoint.saved import SavedRun, read_on_each
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.manifest import Manifest
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    DamagedError,
    Location,
    file_system_errors,
    matching,
    name_within,
)
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.checkpoint.stores.urls import check_exists, store_at
from stepwell.distributed.ranks import ALONE, Ranks
from stepwell.errors import CheckpointError, listing, warn

T = TypeVar("T")
Use = Literal["weights", "resume", "copy"]
"""What a checkpoint is wanted for, and so which of its files are checked, and when.

For "weights", only the files that are read. To "resume" it must be whole, and a bucket's large
files are checked as they are loaded. For a "copy", every byte is checked first.
"""
_NUMBERED = re.compile(r"(?:checkpoint|step|global_step)[-_](\d+)")
_ATTEMPTS = 8


def reader_of(path: Location) -> SavedRun | None:
    """The checkpoint at `path`, if it is one. Nothing is verified but stepwell's manifest."""
    if path.is_file():
        return Lightning.at(path) or HuggingFace(path)
    if is_native(path):
        return NativeRun.at(path)
    source = DeepSpeed.found_in(path) or HuggingFace.found_in(path) or Distributed.found_in(path)
    return source and (TrainerFolder.around(path, source) or source)


def open_checkpoint(path: Location) -> SavedRun:
    if (saved := reader_of(path)) is None:
        raise DamagedError(f"{path} holds no checkpoint: it has no manifest.json, and no weights")
    return saved


@file_system_errors()
def checkpoints_in(root: Location) -> list[Location]:
    """A run's checkpoints, oldest first: ours and Trainer's, or else Accelerate's and the like."""
    return [root / name for name in _survey(root, archives=True)[0]]


def ranking_of(manifests: Mapping[int, Manifest]) -> Best | None:
    """The run's `keep_best`, as the newest checkpoint that has one records it."""
    rules = (manifests[step].keep_best for step in sorted(manifests, reverse=True))
    return next((Best(rule.metric, rule.mode, rule.count) for rule in rules if rule), None)


def best_of(root: Location) -> Location | None:
    """The run's best checkpoint, by its checkpoints' own metrics, as retention finds it.

    Another tool's run, or one that records no rule, has only a note in its newest checkpoint.
    """

    def find() -> Location | None:
        paths = {path.name: path for path in checkpoints_in(root)}
        manifests = {
            m.step: m for p in paths.values() if p.is_dir() and (m := Manifest.read_if_whole(p))
        }
        if (best := ranking_of(manifests)) is not None:
            steps = best.among({step: each.metrics for step, each in manifests.items()})
            return paths.get(f"checkpoint-{steps[0]}") if steps else None
        for path in reversed(paths.values()):
            with suppress(DamagedError), store_at(path).unchanged(), untrusted(path):
                if isinstance(saved := open_checkpoint(path), Lightning):
                    return saved.best if saved.best in paths.values() else None
                return paths.get(f"checkpoint-{Progress.read(saved.folder).best_step}")
        return None

    return retry_read(find)


@file_system_errors()
def retry_read(read: Callable[[], T]) -> T:
    """Start `read` again whenever a live writer replaces or prunes what it was reading."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return read()
        except ChangedError:
            time.sleep(0.002 * attempt)
    return read()


class _WeightsOnlyError(CheckpointError):
    """A checkpoint that is whole, but that a run cannot go on from."""


class Candidate:
    """A checkpoint to try, in a `with` block. If that finds it unfit, the search goes on."""

    def __init__(self, path: Location, ranks: Ranks, use: Use, notes: list[str]) -> None:
        self._path, self._ranks, self._use, self._notes = path, ranks, use, notes
        self._stamp: object = None
        self.problem: CheckpointError | None = None

    def open(self) -> SavedRun:
        """Verify it. All ranks get the same checkpoint, or the same kind of error."""
        ranks = self._ranks
        if (stamp := ranks.first(store_at(self._path).stamp)) is None:
            raise ChangedError.at(self._path)
        self._stamp = stamp
        saved = read_on_each(ranks, partial(open_checkpoint, self._path))
        if self._has_changed():
            raise ChangedError.at(self._path)
        if reason := read_on_each(ranks, partial(self._verify, saved)):
            raise _WeightsOnlyError(reason)
        while self._notes:
            warn(self._notes.pop(0))
        return saved

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if isinstance(error, OSError):
            with file_system_errors():
                raise error
        if isinstance(error, DamagedError | _WeightsOnlyError) and self._has_changed():
            error = ChangedError.at(self._path)
        if isinstance(error, DamagedError | _WeightsOnlyError | ChangedError):
            self.problem = error
        return self.problem is not None

    def _has_changed(self) -> bool:
        return self._ranks.first(store_at(self._path).stamp) != self._stamp

    def _verify(self, saved: SavedRun) -> str | None:
        rank, size = self._ranks.rank, self._ranks.size
        with untrusted(self._path):
            if self._use == "resume":
                checks = saved.checks_before_loading(rank, size)
            else:
                every = saved.checks_of_weights() if self._use == "weights" else saved.checks()
                checks = every[rank::size]
            for check in checks:
                check()
            return None if self._use == "weights" else saved.why_weights_only()


def candidates(
    path: Location, use: Use, ranks: Ranks = ALONE, *, is_root: bool = False
) -> Iterator[Candidate]:
    """The checkpoint at `path`, or if that is a run's folder, its checkpoints, newest first.

    Leave the loop once one has served. If none does, this raises. With `is_root`, `path` is the
    run's own folder, which may also be new or empty.
    """
    for attempt in range(_ATTEMPTS):
        try:
            with file_system_errors():
                yield from _newest_first(path, use, ranks) if is_root else _named(path, use, ranks)
            return
        except ChangedError:
            if attempt == _ATTEMPTS - 1:
                raise
            time.sleep(0.002 * attempt)


def newest_of(path: Location) -> Location:
    """`path`, or if that is a run's folder, its newest checkpoint, whether whole or not."""
    with file_system_errors():
        check_exists(path)
        is_run = not (path.is_file() or is_native(path))
        with untrusted(path):
            is_run = is_run and bool(store_at(path).survey().committed or reader_of(path) is None)
        return (checkpoints_in(path) or [path])[-1] if is_run else path


def find_checkpoint(
    path: Location, use: Use, ranks: Ranks = ALONE, *, is_root: bool = False
) -> SavedRun | None:
    """The first of the `candidates` that opens. Only with `is_root` can there be none."""
    for candidate in candidates(path, use, ranks, is_root=is_root):
        with candidate:
            return candidate.open()
    return None


def _survey(root: Location, *, archives: bool) -> tuple[list[str], list[str]]:
    """With `archives`, Lightning's files count where there are no folders."""
    committed, unfinished = store_at(root).survey()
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


def _newest_first(
    root: Location, use: Use, ranks: Ranks, *, archives: bool = False
) -> Iterator[Candidate]:
    names, unfinished = ranks.first(partial(_survey, root, archives=archives))
    problems: list[str] = []
    notes = [
        f"passing over {root / name}, a save that was never committed, or is under way"
        for name in unfinished
    ]
    for name in reversed(names):
        told = [*notes, *(f"{each}; resuming from {name} instead" for each in problems)]
        yield (candidate := Candidate(root / name, ranks, use, told))
        if isinstance(candidate.problem, ChangedError):
            raise candidate.problem
        problems.append(str(candidate.problem))
        notes = notes if told else []
    for note in notes:
        warn(note)
    if problems:
        raise CheckpointError(
            f"no checkpoint in {root} is whole: {'; '.join(problems[:8])}. Restore one from a "
            "copy, or start afresh in another folder"
        )


def _named(path: Location, use: Use, ranks: Ranks) -> Iterator[Candidate]:
    def may_be_a_run() -> bool:
        check_exists(path)
        if path.is_file() or is_native(path):
            return False
        with untrusted(path):  # the Trainer leaves weights in the run's folder, which may be stale
            if (here := reader_of(path)) is None or store_at(path).survey().committed:
                return True
            return use != "weights" and here.why_weights_only() is not None

    problem: CheckpointError | None = None
    if ranks.decide(read_on_each(ranks, may_be_a_run), any):
        yield from _newest_first(path, use, ranks, archives=True)
        try:  # a run's folder without a checkpoint, perhaps
            read_on_each(ranks, partial(open_checkpoint, path))
        except DamagedError as damage:
            problem = damage
    if problem is None:
        yield (candidate := Candidate(path, ranks, use, []))
        problem = candidate.problem
    if isinstance(problem, DamagedError):
        others = [other.name for other in reversed(checkpoints_in(path.parent)) if other != path]
        way_out = f"try {listing(others)}" if others else "name a whole checkpoint"
        raise CheckpointError(f"{problem}; {way_out}") from problem
    if isinstance(problem, _WeightsOnlyError):
        raise CheckpointError(f"{problem}; start a new run from them with weights_only=True")
    assert problem is not None
    raise problem
