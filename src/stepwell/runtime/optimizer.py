"""What every stepwell optimizer shares: the step, and state that round-trips exactly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from stepwell.distributed.shards import local, shape_of
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, suggestion, warn
from stepwell.names import canonical
from stepwell.rule import Rule
from stepwell.runtime.backlog import Backlog
from stepwell.runtime.checks import check_parameter
from stepwell.runtime.gradients import NO_CONTROLS, Controls, Outcome, Reading
from stepwell.runtime.loading import foreign, merged_groups
from stepwell.runtime.options import DEFAULT_EXTRAS, Extras, Group, common_options, global_clip
from stepwell.runtime.plan import Plan
from stepwell.runtime.release import Release
from stepwell.runtime.state import Demand, Layout, State


class Optimizer(torch.optim.Optimizer, ABC):
    """The base of stepwell's optimizers. A subclass gives the options and picks the rule."""

    _NEEDS_STEP: ClassVar[bool] = True
    """Whether a loaded state must hold its count of updates."""
    _IS_ELEMENTWISE: ClassVar[bool] = False
    """Whether it gives the same updates on parameters that were flattened together."""

    _plans: dict[int | None, Plan]
    """One for the whole step, under None; with gradient release, one for each parameter's id."""
    _reading: Reading | None
    _controls: Controls | None = None
    _had_matrices = False
    _release: Release | None = None
    _topology: Topology | None = None

    def __init__(self, params: ParamsT, defaults: Group, extras: Extras) -> None:
        self.topology = extras.pop("topology", None)
        for name in extras.keys() - DEFAULT_EXTRAS.keys():
            hint = suggestion(name, [*defaults, *DEFAULT_EXTRAS, "topology"])
            raise TypeError(f"{type(self).__name__} has no argument {name!r}; {hint}")
        defaults = {**defaults, **DEFAULT_EXTRAS, **extras}
        self._options(self._completed(dict(defaults)))
        self._start_afresh(skipped_steps=0)
        super().__init__(params, defaults)

    @abstractmethod
    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The group's options for the rule, checked. The rate and the decay are there already."""

    @abstractmethod
    def _rule(self, options: Mapping[str, Any]) -> Rule: ...

    def _completed(self, group: Group) -> Group:
        """A new group, with whatever follows from the options that it starts with."""
        return group

    @property
    def topology(self) -> Topology | None:
        """What was stated about the run's ranks. The rest is inferred from the parameters."""
        return self._topology

    @topology.setter
    def topology(self, topology: Topology | None) -> None:
        if not isinstance(topology, Topology | None):
            raise OptimizerError(f"topology={topology!r}; give a stepwell.Topology")
        self._topology, self._plans = topology, {}

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped. Waits for the device."""
        self._count_skips(wait=True)
        return self._skipped_steps

    @property
    def last_step(self) -> Outcome | None:
        """The latest step's `grad_norm`, `max_grad` and `skipped`; None before the first."""
        return None if self._reading is None else self._reading.outcome

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`: fp32, or fp64 for an fp64 weight.

        For a DTensor it is one too.
        """
        if (place := self._locate(param)) is None:
            raise OptimizerError("this tensor is not one of the optimizer's parameters")
        self._require(param, check_parameter(param))
        group, state = self.param_groups[place[0]], self.state.get(param, {})
        layout = self._demand(group, self._options(group)).layout(param)
        self._require(param, layout.misfit(state))
        weights, own = layout.program.weights, local(param).detach()
        hidden = list(map(local, layout.hidden(state, param).values()))
        is_whole = len(hidden) == len(weights.hidden)
        value = weights.load([own, *hidden]) if is_whole else own
        value = value.to(weights.dtype, copy=True)
        return value if layout.shard is None else layout.shard.wrap(value)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._options(self._completed(param_group))
            global_clip(self.param_groups)
            for param in param_group["params"]:
                if param.requires_grad:
                    self._require(param, check_parameter(param))
        except OptimizerError:
            self.param_groups.pop()
            raise
        self._had_matrices |= any(len(shape_of(param)) > 1 for param in param_group["params"])
        self._hook_parameters()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_disable_dynamo  # torch.compiler.disable would import the compiler along with stepwell
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Measure the gradients, then update in one pass. `.grad` is left as it is.

        With `gradient_release`, backward has done that already, and this only takes stock.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # torch.amp.GradScaler hands its scale over as an attribute that it deletes afterwards.
        controls = self._controls or Controls(vars(self).get("grad_scale"))
        if self._release is None:
            params = [group["params"] for group in self.param_groups]
            self._record(self._run(None, self.param_groups, params, controls), controls)
        else:
            self._finish_release(self._release, controls)
        return loss

    def _controlled_step(self, controls: Controls) -> Reading:
        """`step`, hooks and all, for a Stepper, which reports skips itself."""
        self._controls = controls
        try:
            self.step()
        finally:
            self._controls = None
        assert self._reading is not None
        return self._reading

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler refuses to unscale fp16 gradients, so those are unscaled in the update.

        Claiming this for other dtypes would gain nothing, and trainers treat it as a sign that
        they may not clip.
        """
        return any(p.dtype == torch.float16 for g in self.param_groups for p in g["params"])

    def state_dict(self) -> StateDict:
        state_dict: StateDict = super().state_dict()
        # Inside the groups, because torch's distributed checkpoints drop other top-level keys.
        for group in state_dict["param_groups"]:
            group["skipped_steps"] = self.skipped_steps
        return state_dict

    def load_state_dict(self, state_dict: StateDict, *, assign: bool = False) -> None:
        """Load this optimizer's state dict or its torch original's.

        Every bit is kept, unless it was saved at another precision than this optimizer's. With
        `assign`, tensors that already fit are taken over rather than copied.
        """
        states: dict[Tensor, State] = {}
        skipped_steps = 0

        # torch would cast every state tensor to its parameter's dtype, so the tensors go round
        # it: out after the user's pre-hooks, and back in before their post-hooks.
        def take_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            nonlocal skipped_steps
            groups = merged_groups(self.param_groups, saved["param_groups"])
            skipped_steps = max(group.pop("skipped_steps", 0) for group in groups)
            states.update(self._loaded_states(groups, saved["state"], copy=not assign))
            return {"state": {}, "param_groups": groups}

        def put_back(_: torch.optim.Optimizer) -> None:
            self.state.update(states)
            self._start_afresh(int(skipped_steps))

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_skipped_steps": self.skipped_steps, "_topology": self._topology}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh(self._skipped_steps)
        self._hook_parameters()

    def _options(self, group: Group) -> dict[str, Any]:
        return {**common_options(group), **self._rule_options(group)}

    def _demand(self, group: Group, options: Mapping[str, Any]) -> Demand:
        bits, clamp = (group["state_bits"], group["master_bits"]), options["max_grad_value"] > 0
        return Demand(self._rule(options), *bits, clamp, group["backend"], options["seed"])

    def _layouts(self, group: Group) -> list[Layout]:
        """The state that each of the group's parameters has, or will have."""
        return list(map(self._demand(group, self._options(group)).layout, group["params"]))

    @torch.no_grad()
    def _run(
        self,
        key: int | None,
        groups: Sequence[Group],
        params: Sequence[Sequence[Tensor]],
        controls: Controls,
    ) -> Reading:
        """Update `params`, which has a list for each of `groups`, by the plan kept under `key`."""
        max_norm = global_clip(self.param_groups or [self.defaults])
        options = [self._options(group) for group in groups]
        demands = list(map(self._demand, groups, options))
        plan = self._plans.pop(key, None)
        if plan is None or not plan.refresh(demands, params, self.state):
            del plan  # it may hold state that is about to be replaced
            self._check_not_flattened()
            topology = (self._topology or Topology()).including(*params)
            labels = self._labels_for(params)
            plan = Plan(demands, params, self.state, labels, self._require, topology)
        self._plans[key] = plan
        return plan.run(options, max_norm, controls)

    def _check_not_flattened(self) -> None:
        if self._IS_ELEMENTWISE:
            return
        params = [param for group in self.param_groups for param in group["params"]]
        lost_shapes = self._had_matrices and all(param.dim() < 2 for param in params)
        if lost_shapes or any(map(Topology.is_flattened, params)):
            raise OptimizerError(
                f"{type(self).__name__} needs each parameter's shape, and they have been "
                "flattened, as ZeRO does, and FSDP1; use FSDP2, or AdamW, Adam, Lion or SGD"
            )

    def _hook_parameters(self) -> None:
        if any(group["gradient_release"] for group in self.param_groups):
            self._release = self._release or Release(self._update_and_release)
            self._release.hook(self.param_groups)

    @_disable_dynamo
    def _update_and_release(self, param: Tensor, group: int) -> None:
        release = self._release
        assert release is not None
        if param.grad is None:
            self._require(param, "was released by another optimizer; delete the earlier one")
        if param in release.readings:
            release.repeated = param
            self._record(release.take(), NO_CONTROLS)
        groups = [self.param_groups[group]]
        release.readings[param] = self._run(id(param), groups, [[param]], NO_CONTROLS)
        param.grad = None

    def _finish_release(self, release: Release, controls: Controls) -> None:
        self._hook_parameters()
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param.grad is not None:  # set by hand, or unfrozen since the last step
                    self._update_and_release(param, index)
        self._record(release.take(), controls)
        repeated, release.repeated = release.repeated, None
        if repeated is not None:
            raise OptimizerError(
                f"{self._describe(repeated)} was updated more than once since the last step(), as "
                "gradient_release cannot accumulate; step after each backward, or turn it off"
            )

    def _record(self, reading: Reading, controls: Controls) -> None:
        self._reading = reading
        self._backlog.add(reading.outcome, self._controls is None and controls.loss_scale is None)
        self._count_skips(wait=False)

    def _count_skips(self, *, wait: bool) -> None:
        for outcome, announce in self._backlog.take(wait=wait):
            self._skipped_steps += outcome.skipped
            if announce and (culprit := outcome.culprit) is not None:
                what = "a step" if self._release is None else "a parameter's update"
                warn(f"skipped {what}: the gradient of {self._describe(culprit)} is not finite")

    def _start_afresh(self, skipped_steps: int) -> None:
        self._skipped_steps = skipped_steps
        self._plans, self._reading = {}, None
        self._labels: dict[Tensor, str] = {}
        self._backlog: Backlog[bool] = Backlog()

    def _loaded_states(
        self, groups: Sequence[Group], saved: Mapping[Any, State], *, copy: bool
    ) -> dict[Tensor, State]:
        global_clip(groups)
        states = {}
        for own, group in zip(self.param_groups, groups, strict=True):
            demand = self._demand(group, self._options(group))
            for param, key in zip(own["params"], group["params"], strict=True):
                if state := {k: v for k, v in saved.get(key, {}).items() if v is not None}:
                    self._require(param, check_parameter(param))
                    layout = demand.layout(param)
                    self._require(param, foreign(state, layout, needs_step=self._NEEDS_STEP))
                    states[param] = layout.conformed(state, param, copy=copy)
        return states

    def _labels_for(self, wanted: Sequence[Sequence[Tensor]]) -> dict[Tensor, str]:
        """A name for each parameter that is the same in every process and after a resume."""
        if not all(param in self._labels for params in wanted for param in params):
            params = [param for group in self.param_groups for param in group["params"]]
            names = [name for group in self.param_groups for name in group.get("param_names", ())]
            labels = names if len(names) == len(params) else map(str, range(len(params)))
            self._labels = dict(zip(params, map(canonical, labels), strict=True))
        return self._labels

    def _require(self, param: Tensor, problem: str | None) -> None:
        if problem is not None:
            raise OptimizerError(f"{self._describe(param)} {problem}")

    def _locate(self, param: Tensor) -> tuple[int, int] | None:
        for group_index, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param:
                    return group_index, index
        return None

    def _describe(self, param: Tensor) -> str:
        if (place := self._locate(param)) is None:
            return f"a parameter of shape {list(param.shape)}"
        group_index, index = place
        if names := self.param_groups[group_index].get("param_names"):
            return str(names[index])
        return f"parameter {index} of group {group_index} (shape {list(param.shape)})"
