"""The base of every stepwell optimizer: torch's interface around a rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT, StateDict

from stepwell.compat import step_wrappers
from stepwell.distributed.shards import local, shape_of
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, warn
from stepwell.runtime.arguments import check_rule, defaults_from, signature_of
from stepwell.runtime.checks import check_parameter
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.options import REQUIRED, Extras, Group, options_of
from stepwell.runtime.result import Outcome, SkipCounter
from stepwell.runtime.settings import Settings, all_options, check_together
from stepwell.runtime.state import averages, fitting, placement
from stepwell.runtime.state.layout import Layout, layout_of
from stepwell.runtime.state_dicts import foreign, merged_groups
from stepwell.runtime.stepping import Stepping
from stepwell.runtime.update.group_state import start_group_state
from stepwell.runtime.update.passes import Progress
from stepwell.runtime.update.planner import Planner, describe, is_elementwise

Result = TypeVar("Result")


class Optimizer(Stepping):
    """A `torch.optim.Optimizer` that runs a `Rule`. A subclass needs only to set `rule`.

    The constructor takes the parameters, then the rule's options in their order, and then by name
    the options that every optimizer has, which docs/optimizers.md lists.
    """

    _NEEDS_STEP: ClassVar[bool] = True
    """Whether a loaded state must hold its count of updates."""
    _IS_ELEMENTWISE: ClassVar[bool]
    _PEAK_OPTIONS: ClassVar[tuple[str, ...]] = ()
    """The options that follow from the peak of the schedule."""
    _RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ in a recipe."""

    _last_step: Outcome | None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "rule" not in vars(cls):
            return
        check_rule(cls.rule)
        cls._IS_ELEMENTWISE = is_elementwise(cls.rule)
        if "__init__" not in vars(cls):

            @wraps(Optimizer.__init__, assigned=("__name__",))
            def __init__(self: Optimizer, params: ParamsT, *args: Any, **named: Any) -> None:
                super(cls, self).__init__(params, *args, **named)

            vars(__init__)["__signature__"] = signature_of(cls.rule)
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        if not self._has_rule():
            raise OptimizerError(f"{type(self).__name__} has no rule; set `rule` in its class")
        self._planner = Planner(self.rule, type(self).__name__)
        self.topology = options.pop("topology", None)
        defaults = defaults_from(type(self).__name__, self.rule, arguments, options)
        if not isinstance(params, Tensor):  # which torch refuses
            params = cast(ParamsT, list(params))
        self._complete_defaults(defaults, [each for each in params if isinstance(each, dict)])
        self.defaults = defaults
        self._complete_group(sample := dict(defaults))
        check_together([Settings.of(self.rule, sample)])
        self._start_afresh(skipped_steps=0)
        super().__init__(params, defaults)

    @classmethod
    def _has_rule(cls) -> bool:
        return any("rule" in vars(base) for base in cls.__mro__)

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        """Fill in defaults that follow from the constructor's other arguments."""

    def _complete_group(self, group: Group) -> None:
        """Fill in the options that follow from those that a new group starts with."""

    def _adopt_peak(self, group: Group, peak: float) -> None:
        """A Stepper takes over the group's rate, whose highest value will be `peak`."""

    @classmethod
    def _options_by_role(cls, *, embedding: bool, head: bool) -> Group:
        """What a recipe sets for embeddings and output heads, unless their group says otherwise."""
        return {}

    @classmethod
    def _options_for_convolution(cls, options: Group, dimensions: int) -> Group:
        """What a recipe changes in `options` for a convolution's kernel of so many dimensions."""
        return {}

    @classmethod
    def _why_pointless(cls, groups: Sequence[Group]) -> str | None:
        """Why a recipe with these groups, each with every option, must be a mistake."""
        return None

    @property
    def topology(self) -> Topology | None:
        """What was stated about the run's ranks. The rest is inferred from the parameters."""
        return self._topology

    @topology.setter
    def topology(self, topology: Topology | None) -> None:
        if not isinstance(topology, Topology | None):
            raise OptimizerError(f"topology={topology!r}; give a stepwell.Topology")
        self._topology = topology
        self._planner.forget_plans()

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped. Waits for the device."""
        return self._skips.total

    @property
    def last_step(self) -> Outcome | None:
        """The latest step's `grad_norm`, `max_grad` and `skipped`; None before the first."""
        return self._last_step

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        params = [param for param in param_group["params"] if not is_lazy(param)]
        try:
            self._complete_group(param_group)
            start_group_state(self.param_groups, self._settings()[-1].rule)
            for param in params:
                if param.requires_grad:
                    self._require(param, check_parameter(param))
        except OptimizerError:
            self.param_groups.pop()
            raise
        self._planner.note_shapes(any(len(shape_of(param)) > 1 for param in params))
        self._hook_parameters()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Measure the gradients, then update in one pass. `.grad` is left as it is.

        With `gradient_release`, backward has done that already, and this only takes stock.
        """
        if step_wrappers.are_needed(self):
            arguments = [] if closure is None else [closure]
            return self._wrapped(Optimizer._step, *arguments, with_hooks=self._has_own_step())
        return self._step(closure)

    vars(step)["hooked"] = True  # so that torch puts no wrapper of its own around it

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or step_wrappers.are_needed(self):
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @classmethod
    def _has_own_step(cls) -> bool:
        """False for a subclass that overrides `step`. torch runs the hooks around that one."""
        return cls.step is Optimizer.step

    @_disable_dynamo  # torch.compiler.disable would import the compiler along with stepwell
    def _wrapped(self, step: Callable[..., Result], *arguments: object, with_hooks: bool) -> Result:
        return (self.profile_hook_step(step) if with_hooks else step)(self, *arguments)

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # torch.amp.GradScaler hands its scale over as an attribute that it deletes afterwards.
        scale = vars(self).get("grad_scale")
        self._last_step = outcome = self._update(Controls(scale))
        if (self.param_groups or [self.defaults])[0]["capturable"]:
            self._skips.add_on_device(outcome)
        else:  # under a loss scale, an overflow now and then is expected
            self._skips.add(outcome, self._warn_of_skip if scale is None else None)
        return loss

    def _step_under(self, controls: Controls) -> Outcome:
        """A step, hooks and all, for a Stepper, which counts the outcome itself."""

        def step(optimizer: "Optimizer", closure: None = None) -> Outcome:
            optimizer._last_step = outcome = optimizer._update(controls)
            return outcome

        if step_wrappers.are_needed(self):
            return self._wrapped(step, with_hooks=self._has_own_step())
        return step(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler refuses to unscale fp16 gradients, so those are unscaled in the update.

        Claiming this for other dtypes would gain nothing, and trainers treat it as a sign that
        they may not clip.
        """
        return any(p.dtype == torch.float16 for g in self.param_groups for p in g["params"])

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`: fp32, or fp64 for an fp64 weight.

        For a DTensor it is one too.
        """
        _, layout, state = self._state_of(param)
        value = fitting.master_of(layout, state, local(param))
        return value if layout.shard is None else layout.shard.wrap(value)

    def average(self, param: Tensor) -> Tensor:
        """A full-precision copy of the EMA of `param`, or of a schedule-free average."""
        settings, layout, state = self._state_of(param)
        if not averages.has_average(settings):
            self._require(param, "has no average; pass ema_decay to the optimizer or its group")
        value = averages.average_of(settings, layout, state, local(param))
        return value if layout.shard is None else layout.shard.wrap(value)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block the model holds the averages. Afterwards every bit is as it was."""
        self._check_whole("swap the averages in")
        params = self._averaged_parameters()
        with averages.weights_kept(params):
            try:
                self._lent = "the model holds the averages; do it outside optimizer.averaged()"
                for param in params:
                    averages.overwrite(param, local(self.average(param)))
                yield
            finally:
                self._lent = None

    def move_state(self, device: torch.device | str) -> None:
        """Move all state, as between rollouts. The next step brings it back to where it belongs."""
        placement.wait_for_kernels(self.state)
        self._planner.forget_plans()
        placement.move(self.state, torch.empty(0, device=device).device)

    def state_dict(self) -> StateDict:
        self._check_whole("save the optimizer")
        self._wait_if_offloaded()
        state_dict: StateDict = super().state_dict()
        # Inside the groups, because torch's distributed checkpoints drop other top-level keys.
        for group, settings in zip(state_dict["param_groups"], self._settings(), strict=False):
            group["skipped_steps"] = self.skipped_steps
            group.update({n: float(group[n]) for n in settings.rule.group_state() if n in group})
        return state_dict

    def torch_state_dict(self) -> StateDict:
        """A state dict that the torch original loads: unpacked moments, and no hidden bits.

        Give the original `master(param)` as its weights, to keep their precision too.
        """
        state_dict = self.state_dict()
        ours = {*options_of(Extras), "skipped_steps"} - {"maximize", "capturable", "differentiable"}
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params, states = [param for group in self.param_groups for param in group["params"]], {}
        for key, param in zip(keys, params, strict=True):
            if self.state.get(param):
                _, layout, state = self._state_of(param)
                values = fitting.unpacked(layout, state, local(param).device)
                states[key] = {"step": torch.as_tensor(state["step"]).to("cpu", copy=True)}
                for name in values.keys() & layout.moment_names:
                    shard = layout.shard if name in layout.program.state else None
                    states[key][name] = values[name] if shard is None else shard.wrap(values[name])
        groups = [{k: v for k, v in g.items() if k not in ours} for g in state_dict["param_groups"]]
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, state_dict: StateDict, *, assign: bool = False) -> None:
        """Load this optimizer's state dict or its torch original's.

        Every bit is kept, unless it was saved at another precision than this optimizer's. With
        `assign`, tensors that already fit are taken over rather than copied.
        """
        states: dict[Tensor, fitting.StateDict] = {}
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
            for group, earlier in zip(self.param_groups, before, strict=True):
                if earlier["capturable"] and isinstance(earlier["lr"], Tensor):
                    group["lr"] = earlier["lr"].fill_(float(group["lr"]))

        before = self.param_groups
        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._check_whole("copy or pickle the optimizer")
        self._wait_if_offloaded()
        own = {"_skipped_steps": self.skipped_steps, "_topology": self._topology}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It ends `load_state_dict` too. An earlier release's pickle lacks the newer options."""
        super().__setstate__(state)
        for name, option in all_options(self.rule).items():
            if option.default is not REQUIRED:
                for group in (self.defaults, *self.param_groups):
                    group.setdefault(name, option.default)
        if "_planner" not in vars(self):
            self._planner = Planner(self.rule, type(self).__name__)
        self._start_afresh(vars(self).pop("_skipped_steps", 0))
        self._hook_parameters()

    def _start_afresh(self, skipped_steps: int) -> None:
        self._planner.forget_plans()
        self._skips, self._progress = SkipCounter(skipped_steps), Progress()
        self._last_step = None
        self.accept_interrupted_step()

    def _group_state_names(self) -> list[str]:
        """The keys of a group that say where the run has got to, and are no options."""
        return list(self._settings()[0].rule.group_state())

    def _layouts(self, group: Group) -> list[Layout]:
        """The state that each of the group's parameters has, or will have."""
        settings = Settings.of(self.rule, group)
        return [layout_of(settings, param) for param in group["params"]]

    def _state_of(self, param: Tensor) -> tuple[Settings, Layout, fitting.StateDict]:
        groups = zip(self.param_groups, self._settings(), strict=False)
        settings = next((s for g, s in groups if id(param) in map(id, g["params"])), None)
        if settings is None:
            raise OptimizerError("this tensor is not one of the optimizer's parameters")
        self._require(param, check_parameter(param))
        layout, state = layout_of(settings, param), self.state.get(param, {})
        self._require(param, fitting.misfit(layout, state))
        placement.wait_for_kernels([param] if layout.offloaded else [])
        return settings, layout, state

    def _averaged_parameters(self) -> list[Tensor]:
        groups = zip(self.param_groups, self._settings(), strict=False)
        if not (kept := [group for group, settings in groups if averages.has_average(settings)]):
            raise OptimizerError("this optimizer keeps no averages; pass ema_decay")
        return list(
            dict.fromkeys(p for group in kept for p in group["params"] if self.state.get(p))
        )

    def _loaded_states(
        self, groups: Sequence[Group], saved: Mapping[Any, fitting.StateDict], *, copy: bool
    ) -> dict[Tensor, fitting.StateDict]:
        every = [Settings.of(self.rule, group) for group in groups]
        check_together(every)
        found = []
        for own, group, settings in zip(self.param_groups, groups, every, strict=True):
            for param, key in zip(own["params"], group["params"], strict=True):
                if state := {k: v for k, v in saved.get(key, {}).items() if v is not None}:
                    self._require(param, check_parameter(param))
                    layout = layout_of(settings, param)
                    self._require(param, foreign(state, layout, needs_step=self._NEEDS_STEP))
                    found.append((layout, state, param))
        self._wait_if_offloaded()
        with placement.slab_for(layout for layout, _, _ in found) as slab:
            return {each[2]: fitting.fitted(*each, slab, copy=copy) for each in found}

    def _wait_if_offloaded(self) -> None:
        for group in self.param_groups:
            placement.wait_for_kernels(group["params"] if group.get("state_device") else [])

    def _warn_of_skip(self, outcome: Outcome) -> None:
        if (culprit := outcome.culprit) is not None:
            what = "a step" if self._release is None else "a parameter's update"
            name = describe(self.param_groups, culprit)
            warn(f"skipped {what}: the gradient of {name} is not finite")

    def _require(self, param: Tensor, problem: str | None) -> None:
        if problem is not None:
            raise OptimizerError(f"{describe(self.param_groups, param)} {problem}")
