"""Looking at, checking and thinning out checkpoints: ours or another tool's, one or a run's."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stepwell.checkpoint.format import history
from stepwell.checkpoint.readers.base import Reader
from stepwell.checkpoint.readers.discovery import check_exists, expected, listed, opened
from stepwell.checkpoint.readers.native import NativeReader, is_native
from stepwell.checkpoint.retention import check_count
from stepwell.checkpoint.stores.lock import locked
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.posix import RunFolder
from stepwell.errors import CheckpointError, listing


@dataclass(frozen=True)
class CheckpointInfo:
    path: Location
    kind: str = "unknown"
    step: int | None = None
    bytes: int = 0
    elements: dict[str, int] = field(default_factory=dict)
    """Of the model's weights, by dtype."""
    has_masters: bool = False
    resumable: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why it could not be read. Only `verify_checkpoints` reads every byte."""


def inspect_checkpoints(path: str | os.PathLike[str]) -> list[CheckpointInfo]:
    """Of the checkpoint at `path`, or of each in a run's folder, oldest first."""
    return list(map(_info, _checkpoints(path)))


def verify_checkpoints(
    path: str | os.PathLike[str], *, finite: bool = False
) -> dict[Location, list[str]]:
    """Each checkpoint's problems. With `finite`, a weight or moment that is not so is one."""
    return {folder: _problems(folder, finite=finite) for folder in _checkpoints(path)}


def prune_checkpoints(
    root: str | os.PathLike[str],
    keep: int,
    *,
    keep_every: int | None = None,
    foreign: bool = False,
    dry_run: bool = False,
) -> dict[Location, str | None]:
    """Delete all but the newest `keep` whole checkpoints. Gives why each stays; None if it goes.

    The best one stays too, and multiples of `keep_every`. So does a damaged one, and unless
    `foreign`, another tool's.
    """
    for name, count in (("keep", keep), ("keep_every", 1 if keep_every is None else keep_every)):
        check_count(name, count)
    check_exists(folder := Path(root).expanduser().absolute())
    if not folder.is_dir() or not (paths := listed(folder)):
        raise CheckpointError(f"{folder} has no checkpoints; name the folder that holds them")
    lock = None if dry_run else locked(folder)
    verdicts: dict[Location, str | None] = {}
    whole, best = 0, None
    for path in reversed(paths):
        if not (foreign or is_native(path)):
            verdicts[path] = "not written by stepwell"
        elif problems := _problems(path, finite=False):
            verdicts[path] = f"damaged: {problems[0]}"
        else:
            best = best if whole else _best_step(path)
            whole, step = whole + 1, _info(path).step
            reasons = {"newest": whole <= keep, "best": best is not None and step == best}
            reasons["milestone"] = bool(keep_every and step and step % keep_every == 0)
            verdicts[path] = next((reason for reason, holds in reasons.items() if holds), None)
    for path in (path for path in paths if verdicts[path] is None and not dry_run):
        try:
            RunFolder(Path(str(path.parent))).discard(Path(str(path)))
        except OSError as cause:
            raise CheckpointError(f"cannot delete {path}: {cause.strerror}") from cause
    del lock
    return dict(reversed(verdicts.items()))


def _checkpoints(given: str | os.PathLike[str]) -> list[Location]:
    check_exists(path := Path(given).expanduser().absolute())
    found = [*(listed(path) if path.is_dir() else ()), *([path] if opened(path) else ())]
    if not found:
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
        return CheckpointInfo(
            path, saved.kind, saved.step, size, dict(elements), masters, saved.holds()
        )
    except (CheckpointError, OSError) as error:
        return CheckpointInfo(path, saved.kind if saved else "unknown", problem=str(error))


def _problems(path: Location, *, finite: bool) -> list[str]:
    try:
        saved = expected(path)
        if (problems := saved.damage()) or not _has_model(saved):
            return problems
        saved.check_placeholders()
        bad = list(_not_finite(saved)) if finite else []
    except CheckpointError as error:
        return [str(error)]
    return [f"{path} has values that are not finite, in {listing(bad)}"] if bad else []


def _not_finite(saved: Reader) -> Iterator[str]:
    masters = ((f"the master of {name}", tensor) for name, tensor in saved.masters().items())
    for name, tensor in (*saved.weights().tensors.items(), *masters, *saved.moments()):
        blocks = tensor.blocks() if tensor.dtype.is_floating_point else ()
        if not all((b.float() if b.element_size() == 1 else b).isfinite().all() for b in blocks):
            yield name


def _has_model(saved: Reader) -> bool:
    return not isinstance(saved, NativeReader) or saved.main_module is not None


def _best_step(path: Location) -> int | None:
    step: int | None = history.read_json(path / history.NAME).get("best_global_step")
    return step
