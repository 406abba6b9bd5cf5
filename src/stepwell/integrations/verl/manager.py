"""What verl's FSDP engines call to save and load."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from stepwell.checkpoint.host import Checkpoints, checkpoints_in, save_step
from stepwell.errors import CheckpointError


class CheckpointManager(FSDPCheckpointManager):  # type: ignore[misc]
    """A replacement for verl's `FSDPCheckpointManager` that writes stepwell's checkpoints.

    It takes the same arguments, and an optional gradient `scaler` to save as well. Folders that
    verl's own manager wrote still load.
    """

    def __init__(self, *args: Any, scaler: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scaler = scaler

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
        # After a kill, verl may repeat a save that it had not yet recorded as finished.
        save_step(
            local_path,
            self._state(self.checkpoint_save_contents),
            global_step,
            keep=1,
            tokenizer=self.processing_class,
            consolidate=self.should_save_hf_model,
        )
        self.previous_global_step = global_step
        if self.rank == 0 and local_path not in self.previous_saved_paths:
            self.register_checkpoint(local_path, max_ckpt_to_keep)

    def load_checkpoint(
        self,
        local_path: str | None,
        hdfs_path: str | None = None,
        del_local_after_load: bool = False,
    ) -> None:
        """Verify and restore the checkpoint in `local_path`."""
        if local_path is None:
            return
        if not checkpoints_in(folder := Path(local_path)) and any(folder.glob("*_world_size_*.pt")):
            super().load_checkpoint(local_path, hdfs_path, del_local_after_load)
            return
        if not self.should_load_model:
            raise CheckpointError(
                "stepwell always restores the weights; add model to load_contents"
            )
        state = self._state(self.checkpoint_load_contents)
        with Checkpoints(local_path, state) as checkpoints:
            checkpoints.resume(local_path, weights_only=state.keys() == {"model"})

    def _state(self, contents: Collection[str]) -> dict[str, Any]:
        state = {"model": self.model}
        if "optimizer" in contents:
            state["optimizer"] = self.optimizer
        if "extra" in contents:
            state |= {"scheduler": self.lr_scheduler, "scaler": self._scaler}
        return {name: each for name, each in state.items() if each is not None}
