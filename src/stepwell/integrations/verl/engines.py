"""Subclasses of verl's FSDP engines, and their entry in verl's registry."""

from typing import Any, ClassVar

from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl

from stepwell.checkpoint.host import CheckpointOptions
from stepwell.errors import TrainingError
from stepwell.integrations.verl.manager import CheckpointManager
from stepwell.logs.journal import norms_in
from stepwell.runtime.guarded import GuardedOptimizer

_BACKENDS = ["fsdp", "fsdp2"]


class _WithOurCheckpoints(transformer_impl.FSDPEngine):  # type: ignore[misc]
    checkpoint_manager: Any
    options: ClassVar[CheckpointOptions | None] = None

    def initialize(self) -> None:
        super().initialize()
        if "checkpoint_manager" not in vars(self):
            raise TrainingError("this verl has no checkpoint_manager to replace; use verl 0.9")
        self.checkpoint_manager = CheckpointManager(
            model=self.module,
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            processing_class=self.model_config.get_processor(),
            checkpoint_config=self.checkpoint_config,
            trust_remote_code=self.model_config.trust_remote_code,
            scaler=self.scaler,
            checkpoints=self.options,
            last_step=self.optimizer_config and self.optimizer_config.total_training_steps,
        )
        if isinstance(self.optimizer, GuardedOptimizer):
            self.optimizer.watch(self.module)

    def train_batch(self, *args: Any, **kwargs: Any) -> Any:
        """The norms by layer join verl's metrics, in the steps that `monitor_every` picks."""
        optimizer = self.optimizer if isinstance(self.optimizer, GuardedOptimizer) else None
        earlier = optimizer and optimizer.last_step
        outputs = super().train_batch(*args, **kwargs)
        last = optimizer.last_step if optimizer else None
        if last and last is not earlier and last.monitored and self.is_mp_src_rank_with_outputs():
            outputs["metrics"].update(norms_in(last))
        return outputs


class LanguageModelEngine(_WithOurCheckpoints, transformer_impl.FSDPEngineWithLMHead):  # type: ignore[misc]
    pass


class ValueModelEngine(_WithOurCheckpoints, transformer_impl.FSDPEngineWithValueHead):  # type: ignore[misc]
    pass


_ENGINES = {"language_model": LanguageModelEngine, "value_model": ValueModelEngine}
_registered: set[str] = set()


def use_checkpoints(checkpoints: CheckpointOptions | None = None) -> None:
    """Have the FSDP engines that verl makes in this process save and load stepwell's checkpoints.

    verl prefers an engine that is registered for the device's vendor to its general one.

    Args:
        checkpoints: Options of `Checkpoints`, as `CheckpointManager` takes them.
    """
    if checkpoints is not None:
        _WithOurCheckpoints.options = checkpoints
    for model_type in _ENGINES.keys() - _registered:
        register = EngineRegistry.register(model_type, _BACKENDS, get_device_name(), get_vendor())
        try:
            register(_ENGINES[model_type])
        except AssertionError as cause:
            raise TrainingError(
                f"another plugin has replaced verl's FSDP engine for a {model_type}; have that "
                "engine use stepwell.integrations.verl.CheckpointManager"
            ) from cause
        _registered.add(model_type)
