"""A fit's own folder, for the saves that no `ModelCheckpoint` makes, and for its log."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from stepwell.checkpoint.host import (
    LIGHTNING_ENTRY,
    BesideCheckpoints,
    CheckpointOptions,
    Location,
    checkpoints_in,
    is_url,
)
from stepwell.compat.lightning.connectors import dump, is_logged, metrics_of
from stepwell.compat.lightning.packages import Trainer, beside
from stepwell.errors import CheckpointError
from stepwell.integrations.lightning.contents import Rest, rest_beside
from stepwell.integrations.lightning.io import CheckpointIO
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer
from stepwell.stepper import averages

_NEED_SAVES = {"every", "every_epochs", "every_seconds", "keep", "keep_best", "keep_every"}
_NEED_SAVES |= {"hub", "roll_back"}
"""Without any of these options, only a signal makes a save here."""
_TERMINATED = 128 + 15


class Run:
    """It lives for one fit. All ranks make one, and make the same calls."""

    def __init__(
        self,
        trainer: Trainer,
        root: Location,
        options: Mapping[str, Any],
        plugin: CheckpointIO,
        epochs: Callable[[], float],
        buffers: averages.BufferAverages | None,
    ) -> None:
        self._trainer, self._options, self._plugin = trainer, options, plugin
        self._ours = {
            place: each
            for place, each in enumerate(trainer.optimizers)
            if isinstance(each, GuardedOptimizer)
        }
        if options.get("roll_back") and len(self._ours) < len(trainer.optimizers):
            raise CheckpointError(
                "roll_back restores only stepwell's optimizers; return no other from "
                "configure_optimizers"
            )
        self._names = {
            place: f"optimizer_{place}" if place else "optimizer" for place in self._ours
        }
        self._rest, self._has_stepped = Rest({}), False
        self._logged: dict[str, object] = {}
        self._results: dict[int, object] = {}
        """The metrics, and each optimizer's result, that were logged last."""
        state = {
            "model": trainer.lightning_module,
            **{self._names[place]: each for place, each in self._ours.items()},
            averages.ENTRY: buffers,  # for a roll-back
            LIGHTNING_ENTRY: self._rest,
        }
        saves = any(options.get(name) for name in _NEED_SAVES)
        is_monitored = any(each.guard_options.monitor_every for each in self._ours.values())
        self._is_used = saves or is_monitored or bool(options.get("loggers"))
        defaults: CheckpointOptions = {
            "every_seconds": None if saves else math.inf,
            "at_end": saves,
            "keep": None if saves else plugin.keep,
            "trainable_only": False,
            "storage_options": plugin.storage_options,
        }
        self._checkpoints = BesideCheckpoints(
            root,
            state,
            options,
            alone=trainer.world_size == 1,
            claims=self._is_used,
            save=self._save,
            epoch=epochs,
            local=Path() if is_url(trainer.default_root_dir) else Path(trainer.default_root_dir),
            **defaults,
        )

    def begin(self, *, goes_on: bool) -> None:
        """With `goes_on`, the checkpoints that are in the folder are this run's."""
        trainer, root = self._trainer, self._checkpoints.root
        if not (goes_on or self._options.get("overwrite")):
            found = trainer.is_global_zero and [each.name for each in checkpoints_in(root)]
            if found := trainer.strategy.broadcast(found):
                raise CheckpointError(
                    f"{root} holds {found[-1]} of an earlier run; go on from it with "
                    "ckpt_path='last', or to start afresh, delete that folder or give "
                    "Stepwell(checkpoints={'overwrite': True})"
                )
        self._logged = dict(metrics_of(trainer))
        self._checkpoints.begin_at(trainer.global_step, goes_on=goes_on)

    def after_step(self) -> None:
        trainer = self._trainer
        if self._is_used:
            self._log(trainer.global_step)
        if not self._has_stepped:  # only now has the data a position, for a roll-back's first save
            self._has_stepped = True
            self._checkpoints.begin(trainer.global_step)
        self._checkpoints.save_if_due(trainer.global_step)
        if trainer.received_sigterm:  # Lightning's handler was called once the save was whole
            raise beside(trainer, "utilities.exceptions", "SIGTERMException")(_TERMINATED)

    def end(self, error: BaseException | None = None) -> None:
        self._checkpoints.__exit__(None if error is None else type(error), error, None)

    def _log(self, step: int) -> None:
        """Reading a metric waits for the device, so that is done only now and then."""
        trainer, is_due = self._trainer, False
        for place, optimizer in reversed(self._ours.items()):  # the first one's totals win
            result = optimizer.last_step
            if result is not None and result is not self._results.get(place):
                self._results[place] = result
                self._checkpoints.log(step, result, in_history=False)
                is_due |= result.monitored
        metrics = metrics_of(trainer)
        fresh = {
            name: value
            for name, value in metrics.items()
            if value is not self._logged.get(name) and name != "step" and _is_real(value)
        }
        best = self._options.get("keep_best")
        is_due |= best is not None and best.metric in fresh
        if is_due or is_logged(trainer, step):
            self._logged = dict(metrics)
            rate = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
            self._checkpoints.log(step, {"lr": rate, **fresh})

    def _save(self, step: int) -> None:
        trainer = self._trainer
        if self._checkpoints.is_ending:
            self._plugin.settle()  # as the process ends next
        with ExitStack() as undo:  # each rank writes its own share, so Lightning need gather none
            for optimizer in self._ours.values():
                if isinstance(optimizer, Optimizer):
                    vars(optimizer)["consolidate_state_dict"] = lambda: None
                    undo.callback(vars(optimizer).pop, "consolidate_state_dict")
            checkpoint = dump(trainer)
        if trainer.is_global_zero:
            self._rest.state = rest_beside(checkpoint, trainer.lightning_module, self._names)
        try:
            self._checkpoints.save(step)
        finally:
            self._rest.state = {}


def _is_real(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float)
