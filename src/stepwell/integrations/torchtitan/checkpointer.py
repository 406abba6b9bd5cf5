"""torchtitan's checkpoint manager, on stepwell's checkpoints."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torchtitan.components.checkpointer import BaseCheckpointManager, CheckpointManager
from torchtitan.components.checkpointer.base import EMA, MODEL, OPTIMIZER, TRAIN_STATE
from torchtitan.components.optim import EMA as Average
from torchtitan.config import derive

from stepwell.checkpoint.host import (
    CheckpointOptions,
    HostedCheckpoints,
    Location,
    checked_options,
    checkpoints_in,
    is_native,
    locate,
)
from stepwell.errors import CheckpointError, suggestion
from stepwell.integrations.torchtitan.optim import Optimizers

_SEED = "step-0"


class Checkpointer(CheckpointManager):  # type: ignore[misc]
    """torchtitan's own code still reads and writes what holds only weights.

    That is a seed checkpoint, the weights to start from, and the export at the last step.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        checkpoints: CheckpointOptions

    states: dict[str, Any]

    def __init__(self, config: Config, *, optimizers: Optimizers, **arguments: Any) -> None:
        for_weights = derive(config, self.Config, keep_latest_k=0, async_mode="disabled")
        super().__init__(for_weights, optimizers=optimizers, **arguments)
        self._optimizer = optimizers.optimizer
        self._ema: Average | None = self.states.get(EMA)
        ours: dict[str, Any] = {MODEL: optimizers.model, OPTIMIZER: self._optimizer}
        self._state = self.states | ours
        self.states = {MODEL: self.states[MODEL]}  # all that torchtitan's code may touch
        for name in set(config.exclude_from_loading) - self._state.keys():
            raise CheckpointError(
                f"exclude_from_loading has {name!r}; {suggestion(name, self._state)}"
            )
        self._options, self._open = config.checkpoints, ExitStack()
        self._checkpoints = self._open.enter_context(
            HostedCheckpoints(
                self.folder,
                self._state,
                config.checkpoints,
                every=config.interval,
                keep=config.keep_latest_k or None,
                background=config.async_mode != "disabled",
            )
        )

    def load(self, step: int = -1) -> bool:
        """Go on from the run's folder. While that is empty, start as the job's config says."""
        root = self._checkpoints.root
        found = {each.name for each in checkpoints_in(root)} - {_SEED}
        is_loaded = True
        if step > 0:
            ours = root / f"checkpoint-{step}"
            self._resume(ours if ours.name in found else root / f"step-{step}")
        elif step < 0 and found and not self._options.get("overwrite"):
            self._resume(None)
        elif step == 0 or (root / _SEED).is_dir():
            self._load_weights(self._create_checkpoint_id(0))
        elif self.initial_load_in_hf:
            self._load_weights(self.initial_load_path or self.sd_adapter.hf_assets_path, in_hf=True)
        elif self.initial_load_path and self.initial_load_model_only:
            self._load_weights(self.initial_load_path)
        elif self.initial_load_path:
            self._resume(self.initial_load_path)
        else:
            is_loaded = False
        if not self.load_only:
            self._checkpoints.begin(self._state[TRAIN_STATE].num_completed_steps)
        return is_loaded

    def _resume(self, path: Location | str | None) -> None:
        excluded = {name: self._state.pop(name) for name in self.exclude_from_loading}
        self._checkpoints.resume(path)
        self._state |= excluded
        if EMA in excluded:
            self._restart_average()

    def _load_weights(self, path: str, *, in_hf: bool = False) -> None:
        if not in_hf and is_native(locate(path, self._options.get("storage_options"))):
            self._checkpoints.resume(path, weights_only=True)
        else:
            is_quantized = in_hf and self.initial_load_in_hf_quantized
            self._load_checkpoint(self.states, path, from_hf=in_hf, from_quantized=is_quantized)
        self._restart_average()

    def _restart_average(self) -> None:
        if self._ema is not None:
            self._ema.load_state_dict({})

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        """torchtitan calls this after every update, and at step 0 for a seed checkpoint."""
        if self.load_only:
            return False
        if curr_step == 0 or (last_step and self.last_save_model_only):
            self._save_last_step(curr_step)  # first, as a job that has its last checkpoint is done
        if (result := self._optimizer.last_step) is None:
            return True
        checkpoints = self._checkpoints
        checkpoints.log(curr_step, result, in_history=False)
        try:
            path = checkpoints.save_if_due(curr_step)
        except SystemExit:  # after SIGTERM, for which torchtitan closes nothing
            self._close()
            raise
        if path is None and curr_step == 1 and self.enable_first_step_checkpoint:
            path = checkpoints.save(curr_step)
        if last_step:
            checkpoints.finish()
        return last_step or path is not None

    def _close(self) -> None:
        """torchtitan also closes while it handles an error, and then the state is no whole step."""
        self._open.__exit__(*sys.exc_info())

    def __del__(self) -> None:
        """The stock class closes here, where the ranks cannot act together."""


def checkpointer_config(
    job: BaseCheckpointManager.Config | None, checkpoints: CheckpointOptions
) -> Checkpointer.Config:
    job = job or CheckpointManager.Config()
    checked_options(checkpoints)
    if type(job) is not CheckpointManager.Config:
        raise CheckpointError(
            f"the job's checkpointer is a {type(job).__qualname__}, whose code stepwell would "
            "replace; use torchtitan's CheckpointManager.Config"
        )
    if job.purge_exempt is not None:
        raise CheckpointError(
            "stepwell's retention cannot call checkpointer.purge_exempt; remove it, and give "
            '{"checkpoints": {"keep_every": 1000}}'
        )
    derived: Checkpointer.Config = derive(job, Checkpointer.Config, checkpoints=checkpoints)
    return derived
