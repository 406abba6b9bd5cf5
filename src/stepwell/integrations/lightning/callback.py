"""The callback that switches a Lightning `Trainer` over."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from stepwell.checkpoint.host import (
    LIGHTNING_AVERAGES,
    LIGHTNING_NAMES,
    Address,
    CheckpointOptions,
    Generators,
    Location,
    checked_options,
    locate,
)
from stepwell.compat.lightning import connectors
from stepwell.compat.lightning.data import DataPosition
from stepwell.compat.lightning.loops import Follower
from stepwell.compat.lightning.packages import (
    Callback,
    LightningModule,
    ModelCheckpoint,
    Trainer,
    beside,
    in_each,
    savers,
)
from stepwell.errors import CheckpointError, TrainingError, warn
from stepwell.integrations.lightning.averages import Averages
from stepwell.integrations.lightning.io import CheckpointIO
from stepwell.integrations.lightning.run import Run
from stepwell.integrations.lightning.search import RUN, Search
from stepwell.names import names_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.named import group_names

_BYPASSING = in_each("strategies", "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_GENERATORS = "stepwell_generators"


class Stepwell(Callback):
    """A callback that gives a Lightning `Trainer` stepwell's checkpoints, and its clipping.

    It installs `CheckpointIO`, makes a resume exact, and saves after SIGTERM. If all the optimizers
    are stepwell's, they apply `gradient_clip_val` within the update; otherwise Lightning clips.

    Args:
        checkpoints: Options of `Checkpoints`, for the run's own folder. `background` and
            `storage_options` also apply to the saves of each `ModelCheckpoint`.
        checkpoint_dir: The run's own folder, or its URL. By default, `stepwell_run` in the
            `dirpath` that `ModelCheckpoint` was given, or else in `default_root_dir`.
        averaged: Validate, test and predict with the optimizers' EMA in place of the weights.
        keep: How many versions to keep of a path that is written repeatedly, such as `last.ckpt`.
        restart: With ["data"], data whose position cannot be restored begins its epoch afresh.
        storage_options: The endpoint and credentials for URLs, as `Checkpoints` takes them.
    """

    def __init__(
        self,
        *,
        checkpoints: CheckpointOptions | None = None,
        checkpoint_dir: Address | None = None,
        averaged: bool = False,
        keep: int = 2,
        restart: Collection[str] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._options = checked_options(checkpoints)
        if self._options.get("trainable_only"):
            raise CheckpointError(
                "Lightning loads a whole state dict, so trainable_only has no meaning here; delete "
                "the frozen weights from checkpoint['state_dict'] in on_save_checkpoint"
            )
        if set([restart] if isinstance(restart, str) else restart) - {"data"}:
            raise CheckpointError(f"restart={restart!r}; under Lightning only ['data'] can restart")
        self.restarts_data = bool(restart)
        storage_options = self._options.get("storage_options", storage_options)
        self._io = CheckpointIO(keep=keep, storage_options=storage_options)
        self._folder, self._is_averaged = checkpoint_dir, averaged
        self._unplaced: ModelCheckpoint | None = None
        """The saver, if its `dirpath` was Lightning's choice, which changes with each start."""
        self._fit: _Fit | None = None
        self._record: dict[str, Any] = {}
        """The run's folder, and the checkpoint that the job was told to begin from."""
        self._position: dict[str, Any] | None = None
        """Where the last fit ended."""
        self._averages = Averages()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._install(trainer)
        self._check(trainer)
        self._record = {"folder": str(self._root(trainer))}
        if stage == "fit":
            self._fit, self._position, self._averages = _Fit(trainer, self), None, Averages()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end(None)
        if connectors.is_spawned(trainer):  # its parent, which has no plugin, reads one more file
            trainer.strategy.checkpoint_io = beside(trainer, "plugins", "TorchCheckpointIO")()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._averages.swap_out()
        self._end(exception)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.fold_clip(pl_module)
        for optimizer in _ours(trainer):
            optimizer.watch(pl_module)
        self._averages.begin(trainer.optimizers)
        self._fit.ending.callback(self._averages.end)
        if not connectors.is_trial(trainer):
            root, epochs = self._root(trainer), self._fit.follower.epochs
            buffers = self._averages.buffers
            self._fit.run = Run(trainer, root, self._options, self._io, epochs, buffers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) is None or fit.run is None:
            return
        fit.run.begin(
            goes_on=fit.goes_on or (trainer.ckpt_path is None and trainer.global_step > 0)
        )
        if self._options.get("background"):
            fit.ending.enter_context(self._io.in_background(savers(trainer)))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._averages.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_averaged and (trainer.state.fn == "fit" or trainer.ckpt_path is None):
            self._averages.swap_in()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._averages.swap_out()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._install(trainer)  # a trainer may save before it has run
        fit = self._fit
        position = self._position if fit is None else fit.follower.position(on_all_ranks=True)
        states: list[Any] = [(Generators().state_dict(), position)] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(states, states[0])
        checkpoint[_GENERATORS] = {"ranks": [generators for generators, _ in states]}
        checkpoint[RUN] = {**self._record, "positions": [position for _, position in states]}
        if (averages := self._averages.state_dict()) is not None:
            checkpoint[LIGHTNING_AVERAGES] = averages
        names = names_of(pl_module)
        checkpoint[LIGHTNING_NAMES] = [
            [name for group in group_names(each, names) for name in group]
            for each in trainer.optimizers
        ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._fit is None:
            if self._is_averaged and trainer.ckpt_path is not None:
                averages = self._io.averages(trainer.ckpt_path, checkpoint["state_dict"])
                pl_module.load_state_dict(averages, strict=pl_module.strict_loading)
            return
        self._averages.load_state_dict(checkpoint.get(LIGHTNING_AVERAGES))
        states = checkpoint.get(_GENERATORS, {}).get("ranks", [])
        record, rank = checkpoint.get(RUN, {}), trainer.global_rank
        positions = record.get("positions", [])
        if states and len(states) != trainer.world_size:
            warn(
                f"the checkpoint was saved by {len(states)} ranks, and this run has "
                f"{trainer.world_size}, so dropout is no longer exact"
            )
        if checkpoint.get("global_step"):  # Lightning's tuner saves and loads before the first
            self._fit.goes_on |= record.get("folder") == self._record["folder"]
        position = positions[rank % len(positions)] if positions else None
        own = Generators().state_dict() if states else None  # a new rank keeps its own
        self._fit.follower.resume(checkpoint, position, states[rank] if rank < len(states) else own)

    def choose(
        self, trainer: Trainer, asked: Address | None, stock: Callable[[], Address | None]
    ) -> Address | None:
        """The checkpoint that `ckpt_path=asked` stands for. Lightning would take `stock()`."""
        options, root = self._io.storage_options, self._root(trainer)
        is_named = asked not in (None, "last", "hpc", "best")
        if asked is not None and is_named:
            self._record["origin"] = str(locate(asked, options))
            if self._options.get("overwrite"):
                return stock()
        chosen = Search(trainer, options, root).choose(asked, stock)
        if self._fit is not None and chosen is not None:
            place = locate(chosen, options)
            self._fit.goes_on = not is_named or root in (place, place.parent)
        return chosen

    def _install(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        if isinstance(strategy, _BYPASSING):
            raise TrainingError(
                f"{type(strategy).__name__} writes checkpoints without any plugin; remove the "
                "Stepwell callback (stepwell's optimizers need none), or use strategy='ddp'"
            )
        if isinstance(strategy.checkpoint_io, CheckpointIO):
            self._io = strategy.checkpoint_io
        elif type(strategy.checkpoint_io) in in_each("plugins", "TorchCheckpointIO"):
            strategy.checkpoint_io = self._io
        else:
            raise TrainingError(
                f"the trainer has the plugin {type(strategy.checkpoint_io).__name__}; remove that "
                "or the Stepwell callback"
            )

    def _check(self, trainer: Trainer) -> None:
        if _callback_of(trainer) is not self:
            raise TrainingError("the trainer has two Stepwell callbacks; remove one")
        if self._options.get("background") and any(e.save_last == "link" for e in savers(trainer)):
            raise CheckpointError(
                "save_last='link' would link to a background save before it is whole; give "
                "save_last=True, or turn background off"
            )
        for logger in filter(connectors.uploads_files, trainer.loggers):
            raise CheckpointError(
                f"{type(logger).__name__}'s log_model uploads only files, and stepwell's "
                "checkpoints are folders; turn it off, and upload with checkpoints={'hub': ...}"
            )

    def _root(self, trainer: Trainer) -> Location:
        options, saver = self._io.storage_options, next(iter(savers(trainer)), None)
        if self._folder is not None:
            return locate(self._folder, options)
        if saver is None or saver.dirpath is None or saver is self._unplaced:
            self._unplaced = saver
            return locate(trainer.default_root_dir, options) / RUN
        return locate(saver.dirpath, options) / RUN

    def _end(self, error: BaseException | None) -> None:
        if (fit := self._fit) is None:
            return
        try:
            with fit.ending:
                if fit.run is not None:
                    fit.run.end(error)
        finally:
            self._fit, self._position = None, fit.follower.position(on_all_ranks=False)


class _Fit:
    """What the callback has changed in a trainer for one fit. Closing `ending` undoes it."""

    def __init__(self, trainer: Trainer, callback: Stepwell) -> None:
        self._trainer, self.ending = trainer, ExitStack()
        data = DataPosition(trainer.fit_loop, Generators(), may_restart=callback.restarts_data)
        self.follower = Follower(trainer, callback, data, self._after_step)
        self.ending.callback(self.follower.close)
        self.run: Run | None = None
        self.goes_on = False
        """Whether the fit resumes the run that its folder belongs to."""

    def fold_clip(self, module: LightningModule) -> None:
        trainer, optimizers = self._trainer, _ours(self._trainer)
        stock = beside(trainer, "core", "LightningModule.configure_gradient_clipping")
        if (
            not (limit := trainer.gradient_clip_val)
            or len(optimizers) < len(trainer.optimizers)
            or type(module).configure_gradient_clipping is not stock
        ):
            return
        for optimizer in optimizers:
            if trainer.gradient_clip_algorithm == "value":
                optimizer.configure("the trainer", max_grad_value=limit)
            else:
                optimizer.configure("the trainer", max_grad_norm=limit)
        trainer.gradient_clip_val = None
        self.ending.callback(setattr, trainer, "gradient_clip_val", limit)

    def _after_step(self) -> None:
        if self.run is not None:
            self.run.after_step()


def _ours(trainer: Trainer) -> list[GuardedOptimizer]:
    return [each for each in trainer.optimizers if isinstance(each, GuardedOptimizer)]


def _callback_of(trainer: Any) -> Stepwell | None:
    return next((each for each in trainer.callbacks if isinstance(each, Stepwell)), None)


def _is_ours(trainer: Trainer) -> bool:
    return _callback_of(trainer) is not None or connectors.has_plugin(trainer, CheckpointIO)


def _choose(
    trainer: Any, asked: Address | None, stock: Callable[[], Address | None]
) -> Address | None:
    if (callback := _callback_of(trainer)) is not None:
        return callback.choose(trainer, asked, stock)
    return Search(trainer, trainer.strategy.checkpoint_io.storage_options).choose(asked, stock)


connectors.choose_checkpoints_with(_choose, _is_ours)
