"""The plugin through which Lightning writes and reads stepwell's checkpoints.

Each of Lightning's paths, such as `last.ckpt`, is a run's folder with `checkpoint-<step>` in it.
"""

import io
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule, plugins
from lightning.pytorch.utilities import move_data_to_device

from stepwell.checkpoint.discovery import listed, named
from stepwell.checkpoint.format.values import too_deep
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.native import NativeReader, is_native
from stepwell.checkpoint.saved import Reader
from stepwell.checkpoint.stores.disk import flush_folder
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.urls import Address, locate, run_store
from stepwell.errors import CheckpointError, warn
from stepwell.integrations.lightning.contents import from_reader, to_state

Module = TypeVar("Module", LightningModule, LightningDataModule)


class _OfOneProcess(Checkpoints):
    """Lightning calls the plugin on the first rank only."""

    _ALONE = True


class CheckpointIO(plugins.CheckpointIO):
    """A Lightning plugin that writes crash-safe, verified checkpoints without pickles.

    Each checkpoint's path becomes a folder. Lightning's own `.ckpt` files are still read.

    Args:
        keep: How many versions to keep of a path that is written repeatedly, such as `last.ckpt`.
            If the newest is damaged, the one before it is loaded, with a warning.
        storage_options: The endpoint and credentials for URLs, as `Checkpoints` takes them.
    """

    def __init__(self, *, keep: int = 2, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep={keep!r}; give a whole number from 1 up")
        self._keep, self._storage_options = keep, storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Address, storage_options: Any = None
    ) -> None:
        """Commit Lightning's `checkpoint` dict to the folder `path`."""
        place = locate(path, storage_options or self._storage_options)
        if not isinstance(place, Path) or (place.is_dir() and not place.is_symlink()):
            self._write(checkpoint, place)
            return
        # Lightning takes any `last.ckpt` for a checkpoint, so a new folder appears only when whole.
        for leftover in place.parent.glob(".*.ckpt.staging-*"):
            if leftover.name.rpartition(".staging-")[0] == f".{place.name}":
                _delete(leftover)
        draft, displaced = _hidden(place), _hidden(place)
        try:
            self._write(checkpoint, draft)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        if place.is_symlink() or place.exists():  # a link, or a file of Lightning's own
            place.rename(displaced)
        draft.rename(place)
        flush_folder(place.parent)
        _delete(displaced)

    def load_checkpoint(
        self, path: Address, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify and read the checkpoint at `path`.

        `weights_only` limits unpickling, so it affects only files that Lightning itself wrote.
        """
        place = locate(path, self._storage_options)
        checkpoint: dict[str, Any] = {}

        def load(saved: Reader) -> None:
            if not isinstance(saved, NativeReader) or "lightning" not in saved.manifest.entries:
                raise CheckpointError(
                    f"{saved.folder} was not saved from Lightning; to start from its weights, "
                    "use stepwell.Checkpoints(...).resume(path, weights_only=True)"
                )
            checkpoint.update(from_reader(saved))

        if place.is_file():
            stock = plugins.TorchCheckpointIO()
            checkpoint = stock.load_checkpoint(str(place), weights_only=weights_only)
        else:
            named(place, weights_only=False, load=load)
        is_device = isinstance(map_location, str | torch.device)
        return move_data_to_device(checkpoint, map_location) if is_device else checkpoint

    def remove_checkpoint(self, path: Address) -> None:
        """Delete the checkpoint at `path`, with all its versions."""
        place = locate(path, self._storage_options)
        if not isinstance(place, Path):
            store = run_store(place)
            store.hold()
            try:
                for name in store.survey().committed.values():
                    for leftover, reason in store.remove(name).items():
                        warn(f"cannot delete {leftover}: {reason}")
            finally:
                store.release()
        elif place.is_symlink() or place.is_file():
            place.unlink()
        elif place.exists():
            if not any(map(is_native, listed(place))):
                raise CheckpointError(f"{place} holds no checkpoint of stepwell's; check the path")
            _delete(place.rename(_hidden(place)))  # so a kill leaves no half of a checkpoint

    def _write(self, checkpoint: dict[str, Any], root: Location) -> None:
        step = checkpoint.get("global_step", 0)
        try:
            state = to_state(checkpoint)
        except RecursionError as cause:
            raise too_deep("Lightning's checkpoint") from cause
        with _OfOneProcess(root, state, keep=self._keep) as checkpoints:
            checkpoints._go_on_from(step)
            checkpoints.save(step)


def load_from_checkpoint(
    kind: type[Module],
    path: Address,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Module:
    """Build a module from one of stepwell's checkpoints, as `kind.load_from_checkpoint` would.

    Lightning's own method opens only a file, and these checkpoints are folders.

    Args:
        kind: A subclass of `LightningModule` or `LightningDataModule`.
        path: The checkpoint, such as `last.ckpt`, or its URL.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.
        **options: Passed on to `kind.load_from_checkpoint`.
    """
    buffer = io.BytesIO()
    torch.save(CheckpointIO(storage_options=storage_options).load_checkpoint(path), buffer)
    buffer.seek(0)
    return kind.load_from_checkpoint(buffer, weights_only=False, **options)  # our own pickle


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.staging-{secrets.token_hex(4)}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
