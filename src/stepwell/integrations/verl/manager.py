"""What verl's FSDP engines call to save and load."""

import time
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from verl.utils.checkpoint.checkpoint_manager import get_checkpoint_tracker_filename
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from stepwell.checkpoint.host import (
    CheckpointOptions,
    Checkpoints,
    HostedCheckpoints,
    checked_options,
    checkpoints_in,
)
from stepwell.errors import CheckpointError, listing
from stepwell.threads import start

_OF_A_WORKER = {"tokenizer", "trainable_only", "consolidate", "hub", "lease_seconds", "topology"}
_ROLES = "actor", "critic"
_PATIENCE = 3600
"""The seconds that one role's background save waits for the rest of its step."""


class CheckpointManager(FSDPCheckpointManager):  # type: ignore[misc]
    """A replacement for verl's `FSDPCheckpointManager` that writes stepwell's checkpoints.

    It takes the same arguments. Folders that verl's own manager wrote still load. With the
    config's `async_save`, it saves in the background.

    Args:
        scaler: A gradient scaler to save as well.
        checkpoints: Options of `Checkpoints`, except those that verl's driver decides.
        last_step: A save of this step is waited for, since Ray then ends the workers.
    """

    def __init__(
        self,
        *args: Any,
        scaler: Any = None,
        checkpoints: CheckpointOptions | None = None,
        last_step: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._scaler, self._last_step = scaler, last_step
        self._options = checked_options(checkpoints)
        self._is_async = bool(self.checkpoint_config and self.checkpoint_config.get("async_save"))
        self._saving: Checkpoints | None = None
        if self._options.pop("background", self._is_async) != self._is_async:
            raise CheckpointError(
                "verl's driver has to know of background saves; set checkpoint.async_save instead"
            )
        if drivers := sorted(self._options.keys() - _OF_A_WORKER):
            raise CheckpointError(
                f"under verl, {listing(drivers)} cannot apply: its driver has the step count, the "
                "data and the log; use trainer.save_freq, max_actor_ckpt_to_keep and logger"
            )

    def save_checkpoint(
        self,
        local_path: str | None,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Commit a checkpoint in `local_path`. Old ones are deleted only after that."""
        if local_path is None:
            return
        self.wait()
        # Only the drivers with a folder for each role leave their tracker file to the workers.
        tracks = self._is_async and Path(local_path).name in _ROLES
        background = tracks and global_step != self._last_step
        self._saving = checkpoints = HostedCheckpoints(
            local_path,
            self._state(self.checkpoint_save_contents),
            self._options,
            after_commit=partial(self._register, local_path, max_ckpt_to_keep, tracks=tracks),
            keep=1,
            on_signal=False,
            background=background,
            tokenizer=self.processing_class,
            consolidate=self.should_save_hf_model,
        )
        self.previous_global_step = global_step
        checkpoints.adopt(global_step)  # after a kill, verl may repeat a save
        checkpoints.save(global_step)
        if not background:
            self.wait()

    def load_checkpoint(
        self,
        local_path: str | None,
        hdfs_path: str | None = None,
        del_local_after_load: bool = False,
    ) -> None:
        """Verify and restore the checkpoint in `local_path`."""
        if local_path is None:
            return
        self.wait()
        if not checkpoints_in(folder := Path(local_path)) and any(folder.glob("*_world_size_*.pt")):
            super().load_checkpoint(local_path, hdfs_path, del_local_after_load)
            return
        if not self.should_load_model:
            raise CheckpointError(
                "stepwell always restores the weights; add model to load_contents"
            )
        state = self._state(self.checkpoint_load_contents)
        with HostedCheckpoints(local_path, state, self._options, on_signal=False) as checkpoints:
            checkpoints.resume(local_path, weights_only=state.keys() == {"model"})

    def wait(self) -> None:
        """Finish a background save, and raise its error if it had one. All ranks call this."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.close()

    def _register(self, local_path: str, most: int | None, step: int, *, tracks: bool) -> None:
        def register() -> None:
            if tracks:
                _track(Path(local_path), step)
            if local_path not in self.previous_saved_paths:
                self.register_checkpoint(local_path, most)

        if tracks and step == self._last_step:  # the driver goes on only once this save returns
            start(register)
        else:
            register()

    def _state(self, contents: Collection[str]) -> dict[str, Any]:
        state = {"model": self.model}
        if "optimizer" in contents:
            state["optimizer"] = self.optimizer
        if "extra" in contents:
            state |= {"scheduler": self.lr_scheduler, "scaler": self._scaler}
        return {name: each for name, each in state.items() if each is not None}


def _track(own: Path, step: int) -> None:
    """Name the step as the one to resume, once every role and the driver have saved it.

    The driver writes `data.pt` after it has asked all the roles, so their folders are there then.
    """
    folder, deadline = own.parent, time.monotonic() + _PATIENCE
    while not zipfile.is_zipfile(folder / "data.pt") or not all(
        checkpoints_in(folder / role) for role in _ROLES if (folder / role).is_dir()
    ):
        if time.monotonic() > deadline:
            raise CheckpointError(f"{folder} still lacks data.pt or a role; see the others' errors")
        time.sleep(0.05)
    (draft := own / ".tracker").write_text(str(step))
    draft.replace(get_checkpoint_tracker_filename(str(folder.parent)))
