"""Telling what a path holds, and finding the checkpoint to resume from."""

import re
from pathlib import Path

from stepwell.checkpoint.format.manifest import DamagedError
from stepwell.checkpoint.ranks import ALONE, Ranks
from stepwell.checkpoint.readers.base import Reader
from stepwell.checkpoint.readers.deepspeed import DeepSpeed
from stepwell.checkpoint.readers.distributed import Distributed
from stepwell.checkpoint.readers.huggingface import HuggingFace
from stepwell.checkpoint.readers.native import NativeReader, is_native
from stepwell.checkpoint.readers.trainer import TrainerFolder
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.posix import RunFolder
from stepwell.errors import CheckpointError, listing, warn

_NUMBERED = re.compile(r"(?:checkpoint|step|global_step)[-_](\d+)")


def opened(path: Location) -> Reader | None:
    """The checkpoint at `path`, if it is one. Nothing is verified."""
    if path.is_file():
        return HuggingFace(path)
    if is_native(path):
        return NativeReader(path)
    source = DeepSpeed.found_in(path) or HuggingFace.found_in(path) or Distributed.found_in(path)
    return source and (TrainerFolder.around(path, source) or source)


def expected(path: Location) -> Reader:
    if (saved := opened(path)) is None:
        raise DamagedError(f"{path} holds no checkpoint: it has no manifest.json, and no weights")
    return saved


def listed(root: Location) -> list[Location]:
    """A run's checkpoints, oldest first: ours and Trainer's, or else Accelerate's and the like."""
    if isinstance(root, Path) and (found := RunFolder(root).checkpoints()):
        return list(found.values())
    children = [*root.glob("*"), *root.glob("checkpoints/*")]
    numbered = {int(m[1]): p for p in children if (m := _NUMBERED.fullmatch(p.name)) and p.is_dir()}
    return [numbered[number] for number in sorted(numbered)]


def newest_whole(root: Location, ranks: Ranks = ALONE, *, weights_only: bool) -> Reader | None:
    """The newest checkpoint that verifies, with a warning for each that does not.

    None means that there are no checkpoints. If there are, but none is whole, it raises.
    """
    candidates, unfinished = ranks.first(
        lambda: (listed(root), RunFolder(root).unfinished() if isinstance(root, Path) else [])
    )
    for path in unfinished:
        warn(f"passing over {path}, a save that was never committed")
    problems = []
    for folder in reversed(candidates):
        try:
            saved = _verified(folder, ranks)
        except DamagedError as damage:
            problems.append(str(damage))
            continue
        if not weights_only and (reason := saved.why_weights_only()):
            problems.append(reason)
            continue
        for problem in problems:
            warn(f"{problem}; resuming from {folder.name} instead")
        return saved
    if problems:
        raise CheckpointError(
            f"no checkpoint in {root} is whole: {'; '.join(problems)}. Restore one from a "
            "copy, or start afresh in another folder"
        )
    return None


def named(path: Location, ranks: Ranks = ALONE, *, weights_only: bool) -> Reader:
    """The checkpoint at `path`, or the newest whole one if that is a run's folder."""
    check_exists(path)
    here = opened(path)  # Trainer leaves its last weights in the run's folder too
    serves = here is not None and (weights_only or not here.why_weights_only())
    if (
        not serves
        and path.is_dir()
        and (found := newest_whole(path, ranks, weights_only=weights_only))
    ):
        return found
    try:
        saved = _verified(path, ranks)
    except DamagedError as damage:
        others = [other.name for other in reversed(listed(path.parent)) if other != path]
        way_out = f"try {listing(others)}" if others else "name a whole checkpoint"
        raise CheckpointError(f"{damage}; {way_out}") from damage
    if not weights_only and (reason := saved.why_weights_only()):
        raise CheckpointError(f"{reason}; start a new run from them with weights_only=True")
    return saved


def check_exists(path: Location) -> None:
    if not path.exists():
        raise CheckpointError(f"{path} is not a folder; name a checkpoint or a run's folder")


def _verified(path: Location, ranks: Ranks) -> Reader:
    saved = expected(path)
    if problems := saved.damage(ranks):
        raise DamagedError(problems[0])
    return saved
