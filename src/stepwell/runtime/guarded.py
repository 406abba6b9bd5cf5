"""The guarded step, which every loop and every host goes through."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack, overload

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from stepwell.compat import step_wrappers
from stepwell.compat.devices import table_device
from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, TrainingError
from stepwell.kernels.uploads import is_capturing
from stepwell.names import names_of, unwrap
from stepwell.runtime import resume
from stepwell.runtime.buffers import Buffers
from stepwell.runtime.grad_stats import NO_CONTROLS, Controls, Measurement
from stepwell.runtime.groups import Group, parameters_of
from stepwell.runtime.guards import Guards
from stepwell.runtime.monitor import Monitor
from stepwell.runtime.options import GuardArguments, GuardOptions, options_of
from stepwell.runtime.result import HostCopy, StepResult
from stepwell.runtime.schedulers import realign_schedulers
from stepwell.runtime.state_dicts import keys_for

_CPU = torch.device("cpu")


@dataclass(slots=True)
class WriteFlag:
    """Set from an update's first write until the step has been counted."""

    is_set: bool = False


class GuardedOptimizer(torch.optim.Optimizer):
    """A step that measures the gradients, clips or skips, and reports what it found.

    A subclass makes the update itself, in `_update`.

    Attributes:
        guards: The counts of steps and skips, and the recent gradient norms.
        names: The model's names for the parameters, in its order. By default, the groups' names.
        buffers: The model's running statistics, which are kept from batches that are not finite.
    """

    guards: Guards
    names: Mapping[Tensor, str] = {}
    buffers: Buffers | None = None

    grad_scale: Tensor | float = 1.0
    """`torch.amp.GradScaler` multiplies this by its scale, for the length of a step."""
    _controls: Controls | None = None
    _topology: Topology | None = None
    _last_step: StepResult | None

    @cached_property
    def _writing(self) -> WriteFlag:
        return WriteFlag()

    @property
    def topology(self) -> Topology | None:
        """What was stated about the run's ranks. The rest is inferred from the parameters."""
        return self._topology

    @topology.setter
    def topology(self, topology: Topology | None) -> None:
        if not isinstance(topology, Topology | None):
            raise OptimizerError(f"topology={topology!r}; give a stepwell.Topology")
        self._topology = topology
        self._forget_plans()

    @property
    def last_step(self) -> StepResult | None:
        """What the latest step found and did. None before the first."""
        return self._last_step

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, loss-scale back-offs included. Waits for the device."""
        return self.guards.skipped_steps

    @property
    def recent_skips(self) -> dict[int, str | None]:
        """The last 64 skipped steps, each with its culprit. Waits for the device.

        Overflows that only made a loss scale back off are left out.
        """
        return self.guards.recent_skips

    @property
    def guard_options(self) -> GuardOptions:
        """The clip, the limits on skips and spikes, and the steps between monitored ones."""
        raise NotImplementedError

    @property
    def interrupted(self) -> bool:
        """Whether a step ended after its first write, so that some parameters have missed it."""
        return self._writing.is_set

    def accept_interrupted_step(self) -> None:
        """Go on after a step was interrupted, though some parameters have missed its update."""
        self._writing.is_set = False

    def configure(self, source: str, /, **options: Unpack[GuardArguments]) -> None:
        """Set guards and clips for a host, such as "the recipe", as if given to the constructor.

        One that the optimizer was built with, at another value, raises `TrainingError`.
        """
        declared, holders = options_of(GuardOptions), self._option_holders()
        checked = {name: declared[name].checked(value) for name, value in options.items()}
        for name, wanted in checked.items():
            for own in {declared[name].checked(holder[name]) for holder in holders}:
                if own not in (declared[name].default, wanted):
                    raise TrainingError(
                        f"the optimizer has {name}={own}, but {source} sets {wanted}; set it in "
                        "one place"
                    )
        for holder in holders:
            holder.update(checked)
            if resume.INITIAL in holder:
                resume.note_initial(holder, checked)
        _ = self.guard_options  # which raises if the options do not go together

    def watch(self, model: nn.Module) -> None:
        """Take the parameters' names from `model`, and guard its buffers from now on."""
        self.names, self.buffers = names_of(model), Buffers(unwrap(model).named_modules())

    def resume_rules(self) -> resume.Rules:
        """Which options are stepwell's own, and which of them a saved state depends on."""
        return resume.Rules()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Measure the gradients, and then update or skip.

        With `gradient_release`, backward has done that already, and this only counts the step.
        """
        if step_wrappers.are_needed(self):
            return self._step_with_hooks(*([] if closure is None else [closure]))
        return self._step(closure)

    vars(step)["hooked"] = True  # so that torch puts no wrapper of its own around it

    def update(self, controls: Controls) -> StepResult:
        """`step`, under a loss scale and with a loss to report. This is a Stepper's one call."""
        earlier, self._controls = self._last_step, controls
        try:
            self.step()
        finally:
            self._controls = None
        if (result := self._last_step) is None or result is earlier:
            raise OptimizerError(f"{type(self).__name__}.step made no update; call super().step()")
        return result

    def replay(self, graph: torch.cuda.CUDAGraph, captured: StepResult, controls: Controls) -> None:
        """One more step, from the CUDA graph in which `update` gave `captured`."""
        self._writing.is_set = True
        graph.replay()
        self._last_step = self.guards.add_replay(captured, self.guard_options, controls)
        self._writing.is_set = False
        self._check_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or step_wrappers.are_needed(self):
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @_disable_dynamo  # torch.compiler.disable would import the compiler along with stepwell
    def _step_with_hooks(self, *closure: Callable[[], float]) -> float | None:
        if type(self).step is not GuardedOptimizer.step:  # torch ran them around the override
            return self._step(*closure)
        loss: float | None = self.profile_hook_step(GuardedOptimizer._step)(self, *closure)
        return loss

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_usable("step")
        realign_schedulers(self)
        options, guards = self.guard_options, self.guards
        scale = self.grad_scale
        controls = self._controls or (Controls(scale) if isinstance(scale, Tensor) else NO_CONTROLS)
        capturing = is_capturing()
        was_enabled = torch.is_grad_enabled()
        try:
            step_wrappers.set_grad_enabled(False)
            if options.spike_sigmas:
                controls = controls._replace(
                    spike_limit=guards.spike_limit(options, self._device())
                )
            measurement = self._update(controls, monitored=self._is_monitored(options))
            decision, squares = measurement.decision, None
            if options.spike_sigmas:
                guards.note_norm(decision)
            if measurement.stats is not None:
                groups = self.param_groups
                squares = self._monitor.squares(groups, self.names, measurement, live=capturing)
        finally:
            step_wrappers.set_grad_enabled(was_enabled)
        if not capturing:
            self._last_step = guards.add(decision, squares, options, controls)
        else:
            numbers = HostCopy(decision, live=True)
            self._last_step = StepResult(guards.steps + 1, decision, numbers, squares, None)
            if not controls.driven:
                guards.count_replays(decision, controls)
        self._writing.is_set = False
        if not capturing:
            self._check_step()
        return loss

    def _check_step(self) -> None:
        """The part of a step that a CUDA graph leaves to the host."""
        if self.buffers is not None:
            self.buffers.repair()
        try:
            self.guards.check()
        finally:
            if self.buffers is None and self.guards.has_seen_non_finite:
                self.buffers = Buffers.around(parameters_of(self))

    def _is_monitored(self, options: GuardOptions) -> bool:
        """Whether the step under way sums the squares of each weight and update too."""
        every = options.monitor_every
        return every is not None and (self.guards.steps + 1) % every == 0 and not is_capturing()

    def _device(self) -> torch.device:
        devices = (local(param).device for group in self.param_groups for param in group["params"])
        return table_device(next(devices, _CPU))

    def _restart(self, guards: Mapping[str, Any]) -> None:
        """Begin from a saved state of the guards, and forget the steps that were made here."""
        self.guards, self._monitor, self._last_step = Guards(guards), Monitor(), None
        self._forget_plans()
        self.accept_interrupted_step()

    def _resumed(self, saved: Mapping[str, Any]) -> AbstractContextManager[list[Group]]:
        keys = keys_for(self.param_groups, saved["param_groups"])
        return resume.resumed(self, keys, saved, self.resume_rules())

    def _check_usable(self, doing: str) -> None:
        if self._writing.is_set:
            raise OptimizerError(
                f"cannot {doing}: a step was interrupted after it had updated some parameters; "
                "resume from a checkpoint, or call optimizer.accept_interrupted_step() to go on "
                "from these weights"
            )

    def _update(self, controls: Controls, *, monitored: bool) -> Measurement:
        """Measure, decide, and update unless the step is skipped. Set `_writing` before a write."""
        raise NotImplementedError

    def _option_holders(self) -> list[Group]:
        """The dicts that have the guards' options."""
        raise NotImplementedError

    def _forget_plans(self) -> None:
        """Drop whatever was prepared for the present state, ranks and groups."""
