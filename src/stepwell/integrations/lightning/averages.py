"""Evaluating a Lightning module with its EMA: the optimizers' of weights, and ours of buffers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from stepwell.errors import TrainingError
from stepwell.runtime.optimizer import Optimizer
from stepwell.stepper.averages import BufferAverages


class Averages:
    """Those of one fit. They outlast it, for a test or a save that follows."""

    def __init__(self) -> None:
        self.buffers: BufferAverages | None = None
        self._optimizers: list[Optimizer] = []
        self._last_step: object = None
        self._state: Mapping[str, Any] | None = None
        """The buffers', before and after the fit, when the module may be on another device."""
        self._is_training = False
        self._swapped: ExitStack | None = None

    def begin(self, optimizers: Sequence[object]) -> None:
        ours = (each for each in optimizers if isinstance(each, Optimizer))
        self._optimizers = [
            each for each in ours if any(g["ema_decay"] is not None for g in each.param_groups)
        ]
        if self._optimizers and (buffers := BufferAverages(self._optimizers[0])).state_dict():
            buffers.load_state_dict(self._state)
            self.buffers, self._is_training = buffers, True

    def update(self) -> None:
        """After each batch, which need not have made a step."""
        if self.buffers is not None and (step := self._optimizers[0].last_step) is not None:
            if step is not self._last_step:
                self.buffers.update(step.decision)
            self._last_step = step

    def end(self) -> None:
        self._state, self._is_training = self.state_dict(), False

    def state_dict(self) -> Mapping[str, Any] | None:
        return self.buffers.state_dict() if self.buffers and self._is_training else self._state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Before `begin`."""
        self._state = state

    def swap_in(self) -> None:
        if not self._optimizers:
            raise TrainingError(
                "averaged=True needs one of stepwell's optimizers with ema_decay; train with one, "
                "or give the ckpt_path of such a run"
            )
        self._swapped = ExitStack()
        for optimizer in self._optimizers:
            self._swapped.enter_context(optimizer.averaged())
        if self.buffers is not None:
            self._swapped.enter_context(self.buffers.swapped_in())

    def swap_out(self) -> None:
        if (swapped := self._swapped) is not None:
            self._swapped = None
            swapped.close()
