"""Looking at, checking and thinning out checkpoints: ours or another tool's, one or a run's."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from stepwell.checkpoint.discovery import (
    best_of,
    check_exists,
    expected,
    listed,
    opened,
    steadily,
)
from stepwell.checkpoint.foreign.trainer import Progress
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.native import NativeReader, is_native
from stepwell.checkpoint.retention import Retention, check_count
from stepwell.checkpoint.saved import Reader
from stepwell.checkpoint.stores.base import size_problems
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    Location,
    StoreError,
    file_system_errors,
    name_within,
)
from stepwell.checkpoint.stores.snapshot import stamp, unchanged
from stepwell.checkpoint.stores.urls import Address, StorageOptions, locate, run_store
from stepwell.checkpoint.writer import Writer
from stepwell.errors import CheckpointError, listing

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
    """Whether the run's newest checkpoint names this one as the best."""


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
        keep_every: The checkpoints whose step is a multiple of this stay too.
        foreign: Also delete the checkpoints that other tools wrote.
        dry_run: Delete nothing, and only say what would go.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.

    Returns:
        For each checkpoint the reason that it stays, such as "newest", or None if it goes.
    """
    check_count("keep", keep)
    retention = Retention(keep, None, keep_every)
    check_exists(folder := locate(root, storage_options))
    if not folder.is_dir() or not listed(folder):
        raise CheckpointError(f"{folder} has no checkpoints; name the folder that holds them")
    if dry_run:
        return steadily(lambda: _verdicts(folder, retention, foreign=foreign))
    store = run_store(folder)

    def prune() -> dict[Location, str | None]:
        verdicts = _verdicts(folder, retention, foreign=foreign)
        for path in [path for path, reason in verdicts.items() if reason is None]:
            for leftover, reason in store.remove(name_within(path, folder)).items():
                raise CheckpointError(f"cannot delete {leftover}: {reason}")
        store.sweep()
        return verdicts

    writer = Writer(store, retention, saves=False)
    try:
        return writer.exclusively(prune)
    finally:
        writer.release()


@file_system_errors()
def _verdicts(
    folder: Location, retention: Retention, *, foreign: bool
) -> dict[Location, str | None]:
    verdicts: dict[Location, str | None] = {}
    whole, best, keep = 0, None, retention.keep or 1
    for path in reversed(listed(folder)):
        with unchanged(path):
            if not (foreign or is_native(path)):
                verdicts[path] = "not written by stepwell"
            elif path.is_file():
                verdicts[path] = "one of Lightning's files, which its own save_top_k prunes"
            elif problems := _problems(path, finite=False, by_sizes=whole >= keep):
                verdicts[path] = f"damaged: {problems[0]}"
            else:
                best = best if whole else Progress.read(expected(path).folder).best_step
                whole, step = whole + 1, _info(path).step
                reasons = {"newest": whole <= keep, "best": best is not None and step == best}
                reasons["milestone"] = bool(step and retention.is_milestone(step))
                verdicts[path] = next((reason for reason, holds in reasons.items() if holds), None)
    return dict(reversed(verdicts.items()))


def _of_each(given: Location, examine: Callable[[Location], T]) -> dict[Location, T]:
    """A result that a live writer may have spoilt is worked out again, or left out."""

    found: dict[Location, T] = {}

    def attempt() -> None:
        changed = None
        for path in _checkpoints(given):
            try:
                if path not in found:
                    with unchanged(path):
                        result = examine(path)
                    found[path] = result
            except ChangedError as error:
                changed = error
        if changed is not None:
            raise changed

    try:
        steadily(attempt)
    except ChangedError:
        if not found:
            raise
    return found


def _checkpoints(path: Location) -> list[Location]:
    check_exists(path)
    found = [] if path.is_file() else listed(path)
    if path.is_file() or is_native(path) or opened(path):
        found.append(path)
    if not found or (found == [path] and stamp(path) is None):
        raise CheckpointError(f"{path} holds no checkpoint; name one, or a run's folder")
    return found


def _info(path: Location) -> CheckpointInfo:
    saved = None
    try:
        saved = expected(path)
        elements: Counter[str] = Counter()
        for tensor in saved.weights().tensors.values() if _has_model(saved) else ():
            elements[str(tensor.dtype).removeprefix("torch.")] += tensor.shape.numel()
        size = sum(file.stat().st_size for file in ([path] if path.is_file() else saved.files()))
        masters = _has_model(saved) and bool(saved.masters())
        facts = saved.kind, saved.step, size, dict(elements), masters, saved.holds()
        return CheckpointInfo(path, *facts, metrics=dict(saved.metrics))
    except (StoreError, ChangedError):
        raise
    except (CheckpointError, OSError) as error:
        kind = saved.kind if saved else NativeReader.kind if is_native(path) else "unknown"
        return CheckpointInfo(path, kind, problem=str(error))


def _problems(path: Location, *, finite: bool, by_sizes: bool = False) -> list[str]:
    """`by_sizes` spares the download of a checkpoint that is about to be deleted from a bucket."""
    try:
        saved = expected(path)
        if by_sizes and isinstance(saved, NativeReader) and not isinstance(path, Path):
            return size_problems(path / saved.manifest.folder, saved.manifest.files)
        if (problems := saved.damage()) or not _has_model(saved):
            return problems
        saved.check_placeholders()
        bad = list(_not_finite(saved)) if finite else []
    except (StoreError, ChangedError):
        raise
    except CheckpointError as error:
        return [str(error)]
    return [f"{path} has values that are not finite, in {listing(bad)}"] if bad else []


def _not_finite(saved: Reader) -> Iterator[str]:
    masters = ((f"the master of {name}", tensor) for name, tensor in saved.masters().items())
    moments = (
        (f"{key} of {name}", value)
        for name, state in saved.optimizer_states()
        for key, value in state.items()
        if isinstance(value, LazyTensor)
    )
    for name, tensor in (*saved.weights().tensors.items(), *masters, *moments):
        blocks = tensor.blocks() if tensor.dtype.is_floating_point else ()
        if not all((b.float() if b.element_size() == 1 else b).isfinite().all() for b in blocks):
            yield name


def _has_model(saved: Reader) -> bool:
    return not isinstance(saved, NativeReader) or saved.main_module is not None
