"""An optimizer's step, with and without gradient release: measure, decide, apply."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from stepwell.compat.autograd import backward_id
from stepwell.compat.step_wrappers import set_grad_enabled
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.decision import Slot
from stepwell.kernels.program import widest_float
from stepwell.rule import Rule
from stepwell.runtime.grad_stats import NO_CONTROLS, Controls, GradStats
from stepwell.runtime.release import Bucket, Release
from stepwell.runtime.result import Outcome
from stepwell.runtime.settings import Settings
from stepwell.runtime.update.group_state import Transition
from stepwell.runtime.update.passes import Progress
from stepwell.runtime.update.planner import Moves, Planner, describe


class Stepping(torch.optim.Optimizer):
    """The part of `Optimizer` that updates the weights."""

    rule: type[Rule]

    _topology: Topology | None = None
    _planner: Planner
    _progress: Progress
    _release: Release | None = None
    _released: list[GradStats]
    """What was measured of the gradients that were released since the last step."""
    _transitions: Sequence[Transition] = ()
    """How the first of those buckets advanced the groups' state."""
    _moves: list[Moves] | None = None
    """A Stepper's list, while it monitors a step. Under release, backward adds to it."""
    _lent: str | None = None
    """Why the weights are not the trained ones just now, if they are not."""

    def accept_interrupted_step(self) -> None:
        """Go on after a step was interrupted, though some parameters have missed its update."""
        self._progress.unfinished = False
        self._released, self._transitions = [], ()
        if self._moves:
            self._moves.clear()
        if self._release is not None:
            self._release.start_afresh()

    def _settings(self) -> list[Settings]:
        return self._planner.settings(self.param_groups, self.defaults)

    def _check_whole(self, doing: str) -> None:
        if self._progress.unfinished:
            raise OptimizerError(
                f"cannot {doing}: a step was interrupted after it had updated some parameters; "
                "resume from a checkpoint, or call optimizer.accept_interrupted_step() to go on "
                "from these weights"
            )
        if self._lent is not None:
            raise OptimizerError(f"cannot {doing}: {self._lent}")

    def _update(self, controls: Controls) -> Outcome:
        """One step. The caller counts its outcome."""
        self._check_whole("step")
        was_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            if self._release is not None:
                return self._take_stock(self._release, controls)
            return self._update_all(controls)
        finally:
            set_grad_enabled(was_enabled)

    def _update_all(self, controls: Controls) -> Outcome:
        step = self._planner.step(self, self._topology)
        plan, extras = step.plan, step.settings[0].extras
        if extras.gradient_release:  # turned on since the last step
            self._hook_parameters()
        measured = step.measure()
        stats, controls = measured.stats.over_ranks(plan.topology, plan.replicas, controls)
        decision = stats.decide(extras.max_grad_norm, controls, extras.backend)
        step.apply(measured, decision, self._progress, self._moves)
        self._progress.unfinished = False
        return Outcome(decision, measured.stats, live=extras.capturable)

    def _hook_parameters(self) -> None:
        groups = self.param_groups
        if not any(group["gradient_release"] for group in groups):
            self._release = None
            return

        def is_split() -> bool:  # ranks then agree on each parameter's skip by itself
            return (self._topology or Topology()).including(*(g["params"] for g in groups)).is_split

        self._release = self._release or Release(self._update_bucket, self._end_backward)
        if self._release.hook(groups, one_by_one=is_split):
            self._planner.forget_plans()

    @_disable_dynamo
    @torch.no_grad()
    def _update_bucket(self, bucket: Bucket) -> None:
        if self._lent is not None:
            self._check_whole("update during backward")
        for param in bucket.ready.values():
            if param.grad is None and backward_id() is not None:
                raise OptimizerError(
                    f"the gradient of {describe(self.param_groups, param)} was released by "
                    "another optimizer; delete the earlier one"
                )
        step = self._planner.step(self, self._topology, bucket, bucket.params, bucket.ready)
        measured = step.measure()
        stats, decision = measured.stats, _proceed(measured.stats.sizes.device)
        if step.plan.topology.is_split:
            stats, _ = stats.over_ranks(step.plan.topology, step.plan.replicas, NO_CONTROLS)
            decision = stats.decide(None, NO_CONTROLS, step.settings[0].extras.backend)
        self._transitions = step.apply(
            measured, decision, self._progress, self._moves, self._transitions
        )
        self._released.append(stats._replace(sizes=stats.sizes.clone()))

    def _end_backward(self) -> None:
        self._progress.unfinished = False

    def _take_stock(self, release: Release, controls: Controls) -> Outcome:
        """Backward has updated already; but not what was unfrozen since, or set by hand."""
        extras = self._settings()[0].extras
        self._hook_parameters()
        repeated = release.end_step(self.param_groups)
        self._progress.unfinished = False
        stats, self._released, self._transitions = GradStats.merged(self._released), [], ()
        if repeated is not None:
            raise OptimizerError(
                f"{describe(self.param_groups, repeated)} was updated more than once since the "
                "last step(), as gradient_release cannot accumulate; step after each backward, or "
                "turn it off"
            )
        decision = stats.decide(None, controls, extras.backend)
        return Outcome(decision, stats, live=extras.capturable)


@cache
def _proceed(device: torch.device) -> Tensor:
    """The decision for a bucket: no clip, and no skip but that of a gradient that is not finite."""
    numbers = [float(slot is Slot.FACTOR) for slot in Slot]
    return torch.tensor(numbers, dtype=widest_float(device), device=device)
