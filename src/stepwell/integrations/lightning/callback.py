"""The callback that switches a Lightning `Trainer` over."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer, plugins, strategies

from stepwell.checkpoint.host import LIGHTNING_NAMES, Generators
from stepwell.errors import TrainingError, warn
from stepwell.integrations.lightning.io import CheckpointIO
from stepwell.names import names_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.named import group_names

_BYPASSING = strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy
_KEY = "stepwell_generators"


class Stepwell(Callback):
    """A callback that gives a Lightning `Trainer` stepwell's checkpoints, and its clipping.

    It installs `CheckpointIO`, and adds each rank's random generators to the checkpoints. If all
    the optimizers are stepwell's, they apply `gradient_clip_val` within the update; otherwise
    Lightning clips as usual.

    Args:
        keep: How many versions to keep of a path that is written repeatedly, such as `last.ckpt`.
        storage_options: The endpoint and credentials for URLs, as `Checkpoints` takes them.
    """

    def __init__(self, *, keep: int = 2, storage_options: Mapping[str, Any] | None = None) -> None:
        self._io = CheckpointIO(keep=keep, storage_options=storage_options)
        self._limit: float | None = None
        """The trainer's `gradient_clip_val`, while the optimizers have it."""
        self._between_epochs = True
        self._restored: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if isinstance(strategy, _BYPASSING):
            raise TrainingError(
                f"{type(strategy).__name__} writes checkpoints without any plugin; remove the "
                "Stepwell callback (stepwell's optimizers need none), or use strategy='ddp'"
            )
        if type(strategy.checkpoint_io) is plugins.TorchCheckpointIO:
            strategy.checkpoint_io = self._io
        elif not isinstance(strategy.checkpoint_io, CheckpointIO):
            raise TrainingError(
                f"the trainer has the plugin {type(strategy.checkpoint_io).__name__}; remove that "
                "or the Stepwell callback"
            )
        self._between_epochs, self._restored = True, None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._limit is not None:
            trainer.gradient_clip_val, self._limit = self._limit, None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Between epochs, the loader's next seed must come from the restored generators."""
        if self._restored is not None and self._restored["between_epochs"]:
            self._restore(trainer)
        self._fold(trainer, pl_module)
        for optimizer in _ours(trainer):
            optimizer.watch(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Within an epoch, the seed that the restarted loader has drawn must not count."""
        if self._restored is not None:
            self._restore(trainer)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._between_epochs = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """From an epoch's last batch Lightning resumes at the next epoch, without validating."""
        self._between_epochs = batch_idx + 1 == trainer.num_training_batches

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._between_epochs = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._between_epochs = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states: list[Any] = [Generators().state_dict()] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(states, states[0])
        checkpoint[_KEY] = {"between_epochs": self._between_epochs, "ranks": states}
        names = names_of(pl_module)
        checkpoint[LIGHTNING_NAMES] = [
            [name for group in group_names(each, names) for name in group]
            for each in trainer.optimizers
        ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._restored = checkpoint.get(_KEY)

    def _restore(self, trainer: Trainer) -> None:
        assert self._restored is not None
        states, self._restored = self._restored["ranks"], None
        if len(states) != trainer.world_size:
            warn(
                f"the checkpoint was saved by {len(states)} ranks, and this run has "
                f"{trainer.world_size}, so the data's order and dropout are no longer exact"
            )
        if trainer.global_rank < len(states):
            Generators().load_state_dict(states[trainer.global_rank])

    def _fold(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers, hook = _ours(trainer), type(module).configure_gradient_clipping
        if (
            not (limit := trainer.gradient_clip_val)
            or len(optimizers) < len(trainer.optimizers)
            or hook is not LightningModule.configure_gradient_clipping
        ):
            return
        by_value = trainer.gradient_clip_algorithm == "value"
        for optimizer in optimizers:
            if by_value:
                optimizer.configure("the trainer", max_grad_value=limit)
            else:
                optimizer.configure("the trainer", max_grad_norm=limit)
        self._limit, trainer.gradient_clip_val = limit, None


def _ours(trainer: Trainer) -> list[GuardedOptimizer]:
    return [each for each in trainer.optimizers if isinstance(each, GuardedOptimizer)]
