"""What a trainer's integration needs of checkpoints. Integrations import nothing else of them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stepwell.checkpoint.discovery import candidates, checkpoints_in, find_checkpoint
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import Generators
from stepwell.checkpoint.entries.state import bare, topology_of
from stepwell.checkpoint.export.model import read_model, with_ema
from stepwell.checkpoint.foreign import lightning
from stepwell.checkpoint.foreign.trainer import logged_at
from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.hosted import (
    BesideCheckpoints,
    CheckpointOptions,
    HostedCheckpoints,
    checked_options,
)
from stepwell.checkpoint.hub import check_private
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.native import NativeRun, is_native
from stepwell.checkpoint.policy import IS_BEST
from stepwell.checkpoint.queue import SaveQueue
from stepwell.checkpoint.save import is_reserved
from stepwell.checkpoint.saved import SavedRun
from stepwell.checkpoint.stores.paths import DamagedError, Location, matching, name_within
from stepwell.checkpoint.stores.reading import streamed, untrusted
from stepwell.checkpoint.stores.urls import Address, is_in_run, is_url, locate, scheme_of, store_at
from stepwell.errors import CheckpointError

__all__ = [
    "IS_BEST",
    "LIGHTNING_AVERAGES",
    "LIGHTNING_ENTRY",
    "LIGHTNING_NAMES",
    "Address",
    "BesideCheckpoints",
    "CheckpointOptions",
    "Checkpoints",
    "DamagedError",
    "Generators",
    "HostedCheckpoints",
    "Location",
    "NativeRun",
    "SaveQueue",
    "SavedRun",
    "averages_in",
    "bare",
    "candidates",
    "check_private",
    "checked_options",
    "checkpoints_in",
    "download",
    "find_checkpoint",
    "is_in_run",
    "is_native",
    "is_reserved",
    "is_storable",
    "is_url",
    "lightning_weights_key",
    "locate",
    "logged_at",
    "matching",
    "scheme_of",
    "untrusted",
    "upload",
    "watch_frozen",
]
LIGHTNING_ENTRY, LIGHTNING_NAMES = lightning.ENTRY, lightning.NAMES
LIGHTNING_AVERAGES, lightning_weights_key = lightning.AVERAGES, lightning.weights_key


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


def averages_in(path: Location) -> dict[str, Tensor]:
    """A checkpoint's weights by name, with its optimizer's averages for the trained ones."""
    saved = find_checkpoint(path, "weights")
    assert saved is not None
    with untrusted(saved.path, CheckpointError):
        tensors, aliases = with_ema(read_model(saved, None)).tensors, saved.weights().aliases
        averages = {name: tensor.read() for name, tensor in tensors.items()}
        return averages | {name: averages[first] for name, first in aliases.items()}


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
