"""The plugin through which Lightning writes and reads stepwell's checkpoints.

Each of Lightning's paths, such as `last.ckpt`, is a run's folder with `checkpoint-<step>` in it.
"""

import io
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule, plugins
from lightning.pytorch.utilities import move_data_to_device

from stepwell.checkpoint.host import (
    LIGHTNING_ENTRY,
    Address,
    Location,
    NativeRun,
    candidates,
    delete_run,
    locate,
    save_step,
    untrusted,
)
from stepwell.errors import CheckpointError
from stepwell.integrations.lightning.contents import from_saved, to_state

Module = TypeVar("Module", LightningModule, LightningDataModule)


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
        step = checkpoint.get("global_step", 0)
        save_step(place, to_state(checkpoint), step, alone=True, keep=self._keep)

    def load_checkpoint(
        self, path: Address, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify and read the checkpoint at `path`.

        `weights_only` limits unpickling, so it affects only files that Lightning itself wrote.
        """
        place = locate(path, self._storage_options)
        if place.is_file():
            stock = plugins.TorchCheckpointIO()
            checkpoint = stock.load_checkpoint(str(place), weights_only=weights_only)
        else:
            checkpoint = _read(place)
        is_device = isinstance(map_location, str | torch.device)
        return move_data_to_device(checkpoint, map_location) if is_device else checkpoint

    def remove_checkpoint(self, path: Address) -> None:
        """Delete the checkpoint at `path`, with all its versions."""
        delete_run(locate(path, self._storage_options))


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


def _read(place: Location) -> dict[str, Any]:
    for candidate in candidates(place, "resume"):
        with candidate:
            saved = candidate.open()
            if not isinstance(saved, NativeRun) or LIGHTNING_ENTRY not in saved.entries:
                raise CheckpointError(
                    f"{saved.folder} was not saved from Lightning; to start from its weights, "
                    "use stepwell.Checkpoints(...).resume(path, weights_only=True)"
                )
            with untrusted(saved.path, CheckpointError):
                return from_saved(saved)
    raise AssertionError("the search raises if no checkpoint serves")
