"""What a trainer's integration needs of checkpoints. Integrations import nothing else of them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepwell.checkpoint.discovery import candidates, checkpoints_in, find_checkpoint
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import Generators
from stepwell.checkpoint.entries.state import bare, topology_of
from stepwell.checkpoint.foreign import lightning
from stepwell.checkpoint.foreign.trainer import logged_at
from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.hosted import CheckpointOptions, HostedCheckpoints, checked_options
from stepwell.checkpoint.hub import check_private
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.native import NativeRun, is_native
from stepwell.checkpoint.policy import IS_BEST, Best
from stepwell.checkpoint.saved import SavedRun
from stepwell.checkpoint.stores.paths import DamagedError, Location, name_within
from stepwell.checkpoint.stores.reading import streamed, untrusted
from stepwell.checkpoint.stores.urls import Address, is_in_run, locate, scheme_of, store_at
from stepwell.errors import CheckpointError, warn

__all__ = [
    "IS_BEST",
    "LIGHTNING_ENTRY",
    "LIGHTNING_NAMES",
    "Address",
    "Best",
    "CheckpointOptions",
    "Checkpoints",
    "DamagedError",
    "Generators",
    "HostedCheckpoints",
    "Location",
    "NativeRun",
    "SavedRun",
    "bare",
    "candidates",
    "check_private",
    "checked_options",
    "checkpoints_in",
    "delete_run",
    "download",
    "find_checkpoint",
    "is_in_run",
    "is_native",
    "is_storable",
    "is_url",
    "locate",
    "logged_at",
    "save_step",
    "scheme_of",
    "untrusted",
    "upload",
    "watch_frozen",
]
LIGHTNING_ENTRY, LIGHTNING_NAMES = lightning.ENTRY, lightning.NAMES


class _OfOneProcess(Checkpoints):
    _ALONE = True


def is_url(address: Address) -> bool:
    """Whether it is in a bucket."""
    return scheme_of(address) not in (None, "file")


def is_storable(value: object) -> bool:
    try:
        encode(value, "")
    except CheckpointError:
        return False
    return True


def watch_frozen(modules: Mapping[str, Any]) -> None:
    """A save leaves out a frozen tensor only if it is as it was now, before the first step."""
    for name, module in modules.items():
        ModuleEntry(name, module, topology=topology_of(modules)).watch(has_begun=False)


def save_step(
    root: Address, state: Mapping[str, object], step: int, *, alone: bool = False, **options: Any
) -> None:
    """Save as the run that the checkpoints in `root` belong to, for a host that resumes by itself.

    Args:
        alone: The host calls this on one rank only. It takes any `root` for a checkpoint, so a
            new one appears only when it is whole, in place of any file or link of that name.
        options: Those of `Checkpoints`.
    """
    if not alone:
        return _save(Checkpoints(root, state, **options), step)
    with store_at(locate(root)).staged(replace=True) as draft:
        return _save(_OfOneProcess(draft.root, state, **options), step)


def delete_run(root: Location) -> None:
    """Delete a folder of stepwell's checkpoints, or a file or a link that has its name."""
    is_link = not is_url(root) and Path(str(root)).is_symlink()
    if not is_link and root.is_dir() and not any(map(is_native, checkpoints_in(root))):
        raise CheckpointError(f"{root} holds no checkpoint of stepwell's; check the path")
    for leftover, reason in store_at(root).delete_run().items():
        warn(f"cannot delete {leftover}: {reason}")


def download(saved: SavedRun, to: Path, files: Iterable[Location] | None = None) -> Path:
    """A local folder with the checkpoint's `files`, or all of them: its own, or else `to`."""
    if not is_url(saved.path):
        return Path(str(saved.path))
    for file in saved.files() if files is None else files:
        target = to / name_within(file, saved.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            copy.writelines(streamed(file))
    return to


def upload(folder: Path, to: Location) -> None:
    """Copy all the files under `folder`. Configs go last, as readers start there."""
    store, files = store_at(to), (path for path in folder.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: path.name.endswith("config.json")):
        store.write("", name_within(path, folder), streamed(path), path.stat().st_size)


def _save(checkpoints: Checkpoints, step: int) -> None:
    with checkpoints:
        checkpoints._go_on_from(step)
        checkpoints.save(step)
