"""Looking at, checking and thinning out checkpoints: ours or another tool's, one or a run's."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepwell.checkpoint.discovery import (
    best_of,
    checkpoints_in,
    open_checkpoint,
    ranking_of,
    reader_of,
    retry_read,
)
from stepwell.checkpoint.format.lazy import LazyTensor, is_castable
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.native import NativeRun, is_native
from stepwell.checkpoint.policy import Facts, Retention, check_count
from stepwell.checkpoint.saved import HIDDEN, SavedRun
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.manifest import Manifest
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    DamagedError,
    Location,
    StoreError,
    file_system_errors,
    name_within,
)
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.checkpoint.stores.urls import Address, StorageOptions, check_exists, locate, store_at
from stepwell.checkpoint.writer import Writer
from stepwell.errors import CheckpointError, listing
from stepwell.logs import history, json_lines
from stepwell.logs.protocol import LogEvent
from stepwell.logs.reading import RunLog, from_history, from_lines
from stepwell.threads import alone

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointInfo:
    """What `inspect_checkpoints` reports about one checkpoint."""

    path: Location
    kind: str = "unknown"
    """The tool that wrote it, such as "stepwell", "trainer" or "deepspeed"."""
    step: int | None = None
    bytes: int = 0
    """The size of all its files."""
    elements: dict[str, int] = field(default_factory=dict)
    """The number of the model's weights in each dtype, as in `{"bfloat16": 1024}`."""
    has_masters: bool = False
    """Whether it also holds full-precision values of 16-bit weights."""
    resumable: list[str] = field(default_factory=list)
    """The parts of a run that can be restored from it."""
    problem: str | None = None
    """Why it could not be read, or None. Only `verify_checkpoints` finds all damage."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The metrics that it was saved with. None stands for a value that is not finite."""
    best: bool = False
    """Whether it is the run's best, by the metric that the run had in `keep_best`."""


def inspect_checkpoints(
    path: Address, *, storage_options: StorageOptions | None = None
) -> list[CheckpointInfo]:
    """Describe a checkpoint, or each checkpoint of a run, oldest first. No weights are read.

    Args:
        path: A checkpoint or a run's folder, stepwell's or another tool's. It may be a URL.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.
    """
    found = _of_each(location := locate(path, storage_options), _info)
    best = None
    with suppress(ChangedError):  # the list is worth having without it
        best = None if location.is_file() else best_of(location)
    return [replace(info, best=info.path == best) for info in found.values()]


def verify_checkpoints(
    path: Address, *, finite: bool = False, storage_options: StorageOptions | None = None
) -> dict[Location, list[str]]:
    """Read every byte of a checkpoint, or of each checkpoint of a run, and report any damage.

    Args:
        path: A checkpoint or a run's folder, stepwell's or another tool's. It may be a URL.
        finite: Also report NaN and infinity in the weights and the optimizer's state.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.

    Returns:
        For each checkpoint a list of problems, which is empty if the checkpoint is whole. One that
        a live run prunes meanwhile is left out.
    """
    return _of_each(locate(path, storage_options), partial(_problems, finite=finite))


def prune_checkpoints(
    root: Address,
    keep: int,
    *,
    keep_every: int | None = None,
    foreign: bool = False,
    dry_run: bool = False,
    storage_options: StorageOptions | None = None,
) -> dict[Location, str | None]:
    """Delete a run's old checkpoints. The best one always stays, and so does any damaged one.

    Args:
        root: The run's folder, or its URL.
        keep: How many of the newest whole checkpoints stay.
        keep_every: The first checkpoint at or after each multiple of this step stays too.
        foreign: Also delete the checkpoints that other tools wrote.
        dry_run: Delete nothing, and only say what would go.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.

    Returns:
        For each checkpoint the reason that it stays, such as "newest", or None if it goes.
    """
    check_count("keep", keep)
    retention = Retention(keep, None, keep_every)
    check_exists(folder := locate(root, storage_options))
    if not folder.is_dir() or not checkpoints_in(folder):
        raise CheckpointError(f"{folder} has no checkpoints; name the folder that holds them")
    if dry_run:
        return retry_read(lambda: _verdicts(folder, retention, foreign=foreign))
    writer = Writer(store := store_at(folder), retention, saves=False)
    try:
        with alone(writer.lock):
            writer.take_hold()
            verdicts = _verdicts(folder, retention, foreign=foreign)
            for path in [path for path, reason in verdicts.items() if reason is None]:
                for leftover, reason in store.delete(name_within(path, folder)).items():
                    raise CheckpointError(f"cannot delete {leftover}: {reason}")
            store.sweep()
            return verdicts
    finally:
        writer.release()


def read_log(path: Address, *, storage_options: StorageOptions | None = None) -> RunLog:
    """What a run has logged so far.

    Args:
        path: A run's folder or URL, one checkpoint, a JSON Lines log, or a `trainer_state.json`.
            In a folder, `metrics.jsonl` comes first, and then the newest `trainer_state.json`.
        storage_options: obstore's options for a URL.
    """
    if not (location := locate(path, storage_options)).exists():
        raise CheckpointError(f"{location} does not exist; name a run's folder, or its log")
    if not (log := retry_read(partial(_log_at, location))).rows:
        raise CheckpointError(
            f"{location} has no logged steps yet; call checkpoints.log(step, report) in the loop, "
            "or set the Trainer's logging_steps"
        )
    return log


def _log_at(path: Location) -> RunLog:
    checkpoints = [] if path.is_file() else checkpoints_in(path)
    steps = (COMMITTED.fullmatch(each.name) for each in checkpoints)
    saves = [LogEvent("save", int(match[1])) for match in steps if match]
    lines = path if path.is_file() else path / json_lines.NAME
    if not store_at(path).is_remote and lines.suffix != ".json" and lines.is_file():
        return from_lines(Path(str(lines)), saves)
    logs = [from_history(*_log_history(each), saves) for each in (path, *checkpoints[-1:])]
    return max(logs, key=lambda log: len(log.rows))


def _log_history(path: Location) -> tuple[object, Location]:
    if path.is_file():
        return (read_object(path, is_state=True) if path.suffix == ".json" else {}).get(
            "log_history"
        ), path
    with store_at(path).unchanged():
        file = (NativeRun.at(path).folder if is_native(path) else path) / history.NAME
        return read_object(file, is_state=True).get("log_history"), file


@file_system_errors()
def _verdicts(
    folder: Location, retention: Retention, *, foreign: bool
) -> dict[Location, str | None]:
    verdicts: dict[Location, str | None] = {}
    whole: dict[int, Location] = {}
    manifests: dict[int, Manifest] = {}
    for number, path in reversed(list(enumerate(checkpoints_in(folder)))):
        with store_at(path).unchanged():
            if not (foreign or is_native(path)):
                verdicts[path] = "not written by stepwell"
            elif path.is_file():
                verdicts[path] = "one of Lightning's files, which its own save_top_k prunes"
            elif problems := _problems(
                path, finite=False, by_sizes=len(whole) >= (retention.keep or 1)
            ):
                verdicts[path] = f"damaged: {problems[0]}"
            else:
                step = int(found[0]) if (found := re.search(r"\d+$", path.name)) else number
                verdicts[path], whole[step] = None, path
                manifests |= {step: m} if (m := Manifest.read_if_whole(path)) else {}
    facts = dict.fromkeys(whole, Facts({})) | {
        s: Facts(m.metrics, m.not_finite) for s, m in manifests.items()
    }
    ranking = ranking_of(manifests)
    reasons = replace(retention, best=ranking).reasons(facts)
    noted = None if ranking else best_of(folder)
    for step, path in whole.items():
        verdicts[path] = "best" if path == noted and reasons[step] != "newest" else reasons[step]
    return dict(reversed(verdicts.items()))


def _of_each(given: Location, examine: Callable[[Location], T]) -> dict[Location, T]:
    """A result that a live writer may have spoilt is worked out again, or left out."""

    found: dict[Location, T] = {}

    def attempt() -> None:
        changed = None
        for path in _checkpoints(given):
            try:
                if path not in found:
                    with store_at(path).unchanged():
                        result = examine(path)
                    found[path] = result
            except ChangedError as error:
                changed = error
        if changed is not None:
            raise changed

    try:
        retry_read(attempt)
    except ChangedError:
        if not found:
            raise
    return found


def _checkpoints(path: Location) -> list[Location]:
    check_exists(path)
    found = [] if path.is_file() else checkpoints_in(path)
    if path.is_file() or is_native(path) or reader_of(path):
        found.append(path)
    if not found or (found == [path] and store_at(path).stamp() is None):
        raise CheckpointError(f"{path} holds no checkpoint; name one, or a run's folder")
    return found


def _info(path: Location) -> CheckpointInfo:
    saved = None
    try:
        with untrusted(path):
            saved, elements = open_checkpoint(path), Counter[str]()
            for tensor in saved.weights().tensors.values() if saved.has_model else ():
                elements[str(tensor.dtype).removeprefix("torch.")] += tensor.shape.numel()
            size = sum(
                file.stat().st_size for file in ([path] if path.is_file() else saved.files())
            )
            hidden = [key in state for _, state in saved.optimizer_states() for key in HIDDEN]
            masters = saved.has_model and (any(hidden) or bool(saved.engine_masters()))
            facts = saved.kind, saved.step, size, dict(elements), masters, saved.holds()
            return CheckpointInfo(path, *facts, metrics=dict(saved.metrics))
    except (StoreError, ChangedError):
        raise
    except (CheckpointError, OSError) as error:
        kind = saved.kind if saved else NativeRun.kind if is_native(path) else "unknown"
        return CheckpointInfo(path, kind, problem=str(error))


def _problems(path: Location, *, finite: bool, by_sizes: bool = False) -> list[str]:
    """`by_sizes` spares the download of a checkpoint that is about to be deleted from a bucket."""
    try:
        with untrusted(path):
            saved, store = open_checkpoint(path), store_at(path)
            if by_sizes and isinstance(saved, NativeRun) and store.is_remote:
                return store.size_problems(saved.manifest.folder, saved.manifest.files)
            if (problems := list(dict.fromkeys(_damage(saved)))) or not saved.has_model:
                return problems
            saved.check_placeholders()
            bad = list(_not_finite(saved)) if finite else []
    except (StoreError, ChangedError):
        raise
    except CheckpointError as error:
        return [str(error)]
    return [f"{path} has values that are not finite, in {listing(bad)}"] if bad else []


def _damage(saved: SavedRun) -> Iterator[str]:
    for check in saved.checks():
        try:
            check()
        except DamagedError as damage:
            yield str(damage)


def _not_finite(saved: SavedRun) -> Iterator[str]:
    masters = ((f"the master of {name}", tensor) for name, tensor in saved.engine_masters().items())
    moments = (
        (f"{key} of {name}", value)
        for name, state in saved.optimizer_states()
        for key, value in state.items()
        if isinstance(value, LazyTensor)
    )
    for name, tensor in (*saved.weights().tensors.items(), *masters, *moments):
        blocks = tensor.blocks() if is_castable(tensor.dtype) else ()
        if not all((b.float() if b.element_size() == 1 else b).isfinite().all() for b in blocks):
            yield name
