"""One update of a Stepper: the loss scale, the spike guard, the skip and the report."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from stepwell.engines.base import Engine
from stepwell.errors import StepwellError, TrainingError
from stepwell.kernels.decision import Slot
from stepwell.recipe.schema import Recipe
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import Outcome, SkipCounter
from stepwell.stepper.features import loss_scale_for, spike_guard_for
from stepwell.stepper.guards.skips import Skips
from stepwell.stepper.monitor.monitor import Monitor
from stepwell.stepper.report import StepReport


class Updater:
    """Keeps everything that decides whether an update is made, and at what scale."""

    def __init__(
        self, engine: Engine, recipe: Recipe, monitor: Monitor, *, fp16_products: bool
    ) -> None:
        self._engine, self.monitor = engine, monitor
        self.loss_scale = scale = loss_scale_for(engine, recipe, fp16_products=fp16_products)
        self._spikes = spike_guard_for(engine.optimizer, recipe)
        backs_off_from = engine.backs_off_from if scale is None else scale.can_back_off_from
        self._bad_steps = Skips(recipe.skip.max_consecutive, backs_off_from)
        optimizer = None if engine.owns_optimizer else engine.optimizer
        self._native = optimizer if isinstance(optimizer, Optimizer) else None
        self._own_skips = SkipCounter()
        self._unfinished = False

    @property
    def skipped_steps(self) -> int:
        return self._skips.total

    @property
    def recent_skips(self) -> dict[int, str | None]:
        self._skips.read(wait=True)
        return dict(self._bad_steps.recent)

    def begin(self) -> None:
        """From here until `count`, an interrupt leaves a state that must not be saved."""
        self.check_whole("step")
        self._unfinished = True

    def update(self, loss: Tensor | None) -> Outcome:
        """Update from the gradients of `loss`, which is this rank's. The host reads nothing."""
        scale = None if self.loss_scale is None else self.loss_scale.value
        limit = None if self._spikes is None else self._spikes.limit
        writes = None if self._native is None else self._native._progress.writes
        self.monitor.before_update()
        self.begin()
        try:
            outcome = self._engine.update(Controls(scale, limit, loss))
        except BaseException as cause:
            if self._native is None:  # a refusal comes before any write
                self._unfinished = not isinstance(cause, StepwellError)
            else:
                self._unfinished = self._native._progress.writes != writes
            raise
        if self.loss_scale is not None:
            self.loss_scale.update(overflow=~outcome.decision[Slot.NORM].isfinite())
        if self._spikes is not None:
            self._spikes.update(outcome.decision[Slot.NORM])
        return outcome

    def count(self, report: StepReport) -> None:
        """End the step, and raise if too many in a row were skipped."""
        self._unfinished = False
        self._skips.add(report._outcome, partial(self._note, report))

    def _note(self, report: StepReport, outcome: Outcome) -> None:
        if not outcome.skipped:
            self.monitor.usual = report._norms
        self._bad_steps.note(report)

    def accept_interrupted_step(self) -> None:
        self._unfinished = False
        if self._native is not None:
            self._native.accept_interrupted_step()

    def state_dict(self) -> dict[str, Any]:
        self.check_whole("save the Stepper")
        return {
            "skipped_steps": self.skipped_steps,
            **self._bad_steps.state_dict(),
            "loss_scale": None if self.loss_scale is None else self.loss_scale.state_dict(),
            "spikes": None if self._spikes is None else self._spikes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skips.restart(state["skipped_steps"])
        self._bad_steps.load_state_dict(state)
        self._unfinished, self.monitor.usual = False, None
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale.load_state_dict(state["loss_scale"])
        if self._spikes is not None and state["spikes"] is not None:
            self._spikes.load_state_dict(state["spikes"])

    @property
    def _skips(self) -> SkipCounter:
        """There is one count, which is the optimizer's if it keeps one."""
        return self._own_skips if self._native is None else self._native._skips

    def check_whole(self, doing: str) -> None:
        if self._unfinished:
            raise TrainingError(
                f"cannot {doing}: a step was interrupted after its update had begun; resume from a "
                "checkpoint, or call stepper.accept_interrupted_step() to go on from these weights"
            )
