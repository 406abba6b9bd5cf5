"""Finding the checkpoint to resume from."""

from pathlib import Path

from stepwell.checkpoint.folder import RunFolder
from stepwell.checkpoint.manifest import NAME, DamagedError, Manifest, verify
from stepwell.errors import CheckpointError, listing, warn


def newest_whole(run: RunFolder) -> tuple[Path, Manifest] | None:
    """The newest checkpoint that verifies, with a warning for each that does not.

    None means that there are no checkpoints. If there are, but none is whole, it raises.
    """
    candidates = run.checkpoints()
    for path in run.unfinished():
        warn(f"passing over {path}, a save that was never committed")
    problems = []
    for folder in reversed(candidates.values()):
        try:
            manifest = verify(folder)
        except DamagedError as damage:
            problems.append(str(damage))
            continue
        for problem in problems:
            warn(f"{problem}; resuming from {folder.name} instead")
        return folder, manifest
    if problems:
        raise CheckpointError(
            f"no checkpoint in {run.root} is whole: {'; '.join(problems)}. Restore one from a "
            "copy, or start afresh in another folder"
        )
    return None


def named(path: Path) -> tuple[Path, Manifest]:
    """The checkpoint at `path`, or the newest whole one if that is a run's folder."""
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a folder; name a checkpoint or a run's folder")
    if not (path / NAME).exists() and (found := newest_whole(RunFolder(path))):
        return found
    try:
        return path, verify(path)
    except DamagedError as damage:
        siblings = reversed(RunFolder(path.parent).checkpoints().values())
        others = [other.name for other in siblings if other != path]
        way_out = f"try {listing(others)}" if others else "name a checkpoint that stepwell wrote"
        raise CheckpointError(f"cannot resume: {damage}; {way_out}") from damage
