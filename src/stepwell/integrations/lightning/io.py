"""The plugin through which Lightning and Fabric write and read stepwell's checkpoints.

Each of Lightning's paths, such as `last.ckpt`, is a run's folder with `checkpoint-<step>` in it.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from stepwell.checkpoint.host import (
    LIGHTNING_ENTRY,
    Address,
    Location,
    NativeRun,
    SaveQueue,
    averages_in,
    candidates,
    checkpoints_in,
    locate,
    untrusted,
)
from stepwell.compat.lightning import packages
from stepwell.compat.lightning.packages import LightningDataModule, LightningModule, ModelCheckpoint
from stepwell.errors import CheckpointError
from stepwell.integrations.lightning import hyperparameters
from stepwell.integrations.lightning.contents import from_saved, to_state
from stepwell.names import canonical

Module = TypeVar("Module", LightningModule, LightningDataModule)


class CheckpointIO(packages.CheckpointIO):
    """A plugin for a `Trainer` or `Fabric` that writes crash-safe, verified checkpoints.

    Each checkpoint's path becomes a folder, without pickles. Lightning's own files are still read.

    Args:
        keep: How many versions to keep of a path that is written repeatedly, such as `last.ckpt`.
            If the newest is damaged, the one before it is loaded, with a warning.
        storage_options: The endpoint and credentials for URLs, as `Checkpoints` takes them.
    """

    def __init__(self, *, keep: int = 2, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep={keep!r}; give a whole number from 1 up")
        self.keep, self.storage_options = keep, storage_options
        self._queue = SaveQueue()
        self._savers: Sequence[ModelCheckpoint] = ()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Address, storage_options: Any = None
    ) -> None:
        """Commit Lightning's `checkpoint` dict to the folder `path`."""
        place = locate(path, storage_options or self.storage_options)
        self._queue.save(
            place,
            to_state(checkpoint),
            _step_of(checkpoint, place),
            keep=self.keep,
            background=any(path in _paths_of(each) for each in self._savers),
        )

    def load_checkpoint(
        self, path: Address, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify and read the checkpoint at `path`.

        `weights_only` limits unpickling, so it affects only files that Lightning itself wrote.
        """
        self._queue.wait()
        place = locate(path, self.storage_options)
        if place.is_file():
            stock = packages.in_each("plugins", "TorchCheckpointIO")[0]()
            checkpoint: dict[str, Any] = stock.load_checkpoint(
                str(place), weights_only=weights_only
            )
        else:
            checkpoint = _read(place)
        if isinstance(map_location, str | torch.device):
            checkpoint = apply_to_collection(checkpoint, torch.Tensor, lambda t: t.to(map_location))
        return checkpoint

    def remove_checkpoint(self, path: Address) -> None:
        """Delete the checkpoint at `path`, with all its versions, once earlier saves are whole."""
        self._queue.delete(locate(path, self.storage_options))

    def teardown(self) -> None:
        """Finish the background saves, and raise the error of one that failed."""
        self._queue.wait()

    def settle(self) -> None:
        """Let the background saves end. An error waits for `teardown`."""
        self._queue.settle()

    @contextmanager
    def in_background(self, savers: Sequence[ModelCheckpoint]) -> Iterator[None]:
        """Only these callbacks' saves, as any other caller may read its checkpoint at once."""
        self._savers = savers
        try:
            yield
        finally:
            self._savers = ()
            self._queue.release()

    def averages(self, path: Address, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's `weights`, with its optimizer's averages in place of those it trained."""
        averages = averages_in(locate(path, self.storage_options))
        return {
            name: averages.get(name, averages.get(canonical(name), value))
            for name, value in weights.items()
        }


def load_from_checkpoint(
    kind: type[Module],
    path: Address,
    *,
    storage_options: Mapping[str, Any] | None = None,
    averaged: bool = False,
    **options: Any,
) -> Module:
    """Build a module from one of stepwell's checkpoints, as `kind.load_from_checkpoint` would.

    Lightning's own method opens only a file, and these checkpoints are folders.

    Args:
        kind: A subclass of `LightningModule` or `LightningDataModule`.
        path: The checkpoint, such as `last.ckpt`, or its URL.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.
        averaged: Load the optimizer's EMA in place of the weights.
        **options: Passed on to `kind.load_from_checkpoint`. They must include any hyperparameter
            that the checkpoint could not hold.
    """
    plugin = CheckpointIO(storage_options=storage_options)
    checkpoint = plugin.load_checkpoint(path, weights_only=options.pop("weights_only", None))
    hyperparameters.check_given(checkpoint, kind.CHECKPOINT_HYPER_PARAMS_KEY, options)
    if averaged:
        checkpoint["state_dict"].update(plugin.averages(path, checkpoint["state_dict"]))
    torch.save(checkpoint, buffer := io.BytesIO())
    buffer.seek(0)
    return kind.load_from_checkpoint(buffer, weights_only=False, **options)  # our own pickle


def _paths_of(saver: ModelCheckpoint) -> list[str]:
    """It notes a path before it saves there."""
    return [saver.best_model_path, saver.last_model_path, *saver.best_k_models]


def _step_of(checkpoint: Mapping[str, Any], place: Location) -> int:
    """Fabric's dict need not have a step, and then the path's versions are counted."""
    for key in ("global_step", "step"):
        if type(step := checkpoint.get(key)) is int and step >= 0:
            return step
    earlier = checkpoints_in(place) if place.is_dir() else []
    numbers = (each.name.removeprefix("checkpoint-") for each in earlier)
    return max((int(each) + 1 for each in numbers if each.isdigit()), default=0)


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
