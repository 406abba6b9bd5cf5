"""The base of every stepwell optimizer: torch's interface around a rule."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from operator import attrgetter, is_
from typing import Any, ClassVar, Self, Unpack, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT, StateDict

from stepwell import migrations
from stepwell.compat import zero_redundancy
from stepwell.compat.autograd import backward_id
from stepwell.distributed.rows import check_averaged, replica_mesh
from stepwell.distributed.shards import (
    Shard,
    block_of,
    is_dtensor,
    local,
    shape_of,
    shard_of,
    whole,
)
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.rule import Rule, Scope
from stepwell.runtime import resume, state_dicts
from stepwell.runtime.arguments import check_rule, defaults_from, signature_of
from stepwell.runtime.checks import check_parameter, check_shapes
from stepwell.runtime.grad_stats import Controls, Measurement, WeightSquares
from stepwell.runtime.groups import Group, Places, parameters_of, require
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.options import (
    REQUIRED,
    WHOLE_OPTIMIZER,
    Extras,
    SharedArguments,
    all_options,
    options_of,
    whole_number,
)
from stepwell.runtime.release import Bucket, Release
from stepwell.runtime.settings import Settings, check_together
from stepwell.runtime.state import averages, fitting, placement
from stepwell.runtime.state.layout import Layout, layout_of, shard_for
from stepwell.runtime.update.group_state import start_group_state
from stepwell.runtime.update.plan import UpdatePlan
from stepwell.threads import finished

_EXTRAS = attrgetter("extras")
_NO_RULES_OPTIONS = {"params", *SharedArguments.__annotations__}


class Optimizer(GuardedOptimizer):
    """A `torch.optim.Optimizer` that runs a `Rule`. A subclass needs only to set `rule`.

    The constructor takes the parameters, then the rule's options in their order, and then by name
    the options that every optimizer has, which docs/optimizers.md lists.
    """

    rule: type[Rule]

    _NEEDS_STEP: ClassVar[bool] = True
    """Whether a loaded state must hold its count of updates."""
    _TORCH_KEYS: ClassVar[tuple[str, ...]] = ()
    """The keyword-only options that torch's original has in its state dict."""
    _RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ in a recipe."""

    _checked: Sequence[Settings] = ()
    _plans: dict[Bucket | None, UpdatePlan]
    _release: Release | None = None
    _names_options: bool
    """Whether the call that built it gave any of the rule's options."""
    _had_matrices = False
    _is_averaged = False
    _has_compared_gradients = False
    _lent: Future[None] | None = None
    _consolidated: dict[int, fitting.StateDict] | None = None
    """For the next `state_dict`: the whole of each sharded state, by the id of that."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A class that sets a rule and writes no constructor gets one from the rule's fields."""
        super().__init_subclass__(**options)
        if "rule" not in vars(cls):
            return
        check_rule(cls.rule)
        if "__init__" not in vars(cls):
            bases = (vars(base) for base in cls.__mro__)
            general = next(
                own["__init__"]
                for own in bases
                if own.keys() & {"__init__", "rule"} == {"__init__"}
            )

            @wraps(general, assigned=("__name__",))
            def __init__(self: Optimizer, params: ParamsT, *args: Any, **named: Any) -> None:
                general(self, params, *args, **named)

            cls.__init__ = __init__  # type: ignore[method-assign]
        elif cls.__init__.__annotations__.get("shared") != Unpack[SharedArguments]:
            return
        vars(cls.__init__)["__signature__"] = signature_of(cls.rule)  # with the shared ones by name

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        self = super().__new__(cls)
        self._names_options = len(arguments) > 1 or not options.keys() <= _NO_RULES_OPTIONS
        return self

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        if not self._has_rule():
            raise OptimizerError(f"{type(self).__name__} has no rule; set `rule` in its class")
        self._plans, self._places = {}, Places()
        self._restart({})
        self.topology = options.pop("topology", None)
        self.defaults = defaults = defaults_from(type(self).__name__, self.rule, arguments, options)
        if not isinstance(params, Tensor):  # which torch refuses
            params = cast(ParamsT, list(params))
        self._complete_defaults(defaults, [each for each in params if isinstance(each, dict)])
        self._complete_group(sample := dict(defaults))
        check_together([Settings.of(self.rule, sample)])
        self._building: set[int] | None = set()
        super().__init__(params, defaults)
        self._building = None
        self._hook_parameters()

    @classmethod
    def _has_rule(cls) -> bool:
        return any("rule" in vars(base) for base in cls.__mro__)

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        """Fill in defaults that follow from the constructor's other arguments."""

    def _complete_group(self, group: Group) -> None:
        """Fill in the options that follow from those that a new group starts with."""

    @classmethod
    def options_by_role(cls, *, table: bool, head: bool) -> Group:
        """What a recipe sets for lookup tables and heads, unless their group says otherwise."""
        return {}

    @classmethod
    def options_for_convolution(cls, options: Group, dimensions: int) -> Group:
        """What a recipe changes in `options` for a convolution's kernel of so many dimensions."""
        return {}

    @classmethod
    def why_pointless(cls, groups: Sequence[Group]) -> str | None:
        """Why a recipe with these groups, each with every option, must be a mistake."""
        return None

    def add_param_group(self, param_group: Group) -> None:
        groups = self.param_groups
        given = set(param_group) if isinstance(param_group, dict) else set()
        if groups and given and self._building is None:
            param_group |= {n: groups[0][n] for n in WHOLE_OPTIMIZER if n not in param_group}
        # torch goes through every earlier group for each new one, so it is shown only the first.
        self.param_groups = groups[:1]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        held = self._building
        held = {id(p) for group in groups for p in group["params"]} if held is None else held
        if not held.isdisjoint(ids := list(map(id, param_group["params"]))):
            raise OptimizerError("some parameters appear in more than one parameter group")
        params = [param for param in param_group["params"] if not is_lazy(param)]
        groups.append(param_group)
        try:
            self._complete_group(param_group)
            settings = Settings.of(self.rule, param_group)
            check_together([self._settings_at(0), settings])
            for param in params:
                require(groups, param, check_parameter(param) if param.requires_grad else None)
        except OptimizerError:
            groups.pop()
            raise
        held.update(ids)
        options = {*given, *self.defaults} - {resume.INITIAL, *settings.rule.group_state()}
        resume.note_initial(param_group, {k: v for k, v in param_group.items() if k in options})
        start_group_state(groups, settings.rule)
        self._had_matrices |= any(len(shape_of(param)) > 1 for param in params)
        if (wrapper := zero_redundancy.calling_wrapper()) is not None:
            # Each rank has other tensors, so the norm and the skip take all the ranks.
            self.topology = Topology(wrapper.process_group, per_rank=parameters_of(wrapper))
        if self._building is None:
            self._hook_parameters()

    @property
    def state(self) -> Any:
        """As in torch. While a background save is copying the state, this waits for the copy."""
        if self._lent is not None:
            finished(self._lent)
            self._lent = None
        try:
            return vars(self)["state"]
        except KeyError:  # Lightning's wrappers take on this class, and then ask the optimizer
            raise AttributeError("state") from None

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    def lendable_state(self) -> list[Tensor]:
        """The tensors that nothing writes without asking for `state`, as a CUDA graph would."""
        if self.guard_options.capturable:
            return []
        values = (value for state in self.state.values() for value in state.values())
        return [each for each in values if isinstance(each, Tensor) and not each.is_inference()]

    def lend_state(self, until: Future[None]) -> None:
        """Leave the state as it is while another thread reads it."""
        self._lent = until

    @property
    def takes_unread_state(self) -> bool:
        """Whether a state dict gets to `load_state_dict` without any other code seeing it."""
        is_own = type(self).load_state_dict is Optimizer.load_state_dict
        return is_own and not self._optimizer_load_state_dict_pre_hooks

    @property
    def guard_options(self) -> Extras:
        return self._settings()[0].extras

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler refuses to unscale fp16 gradients, so those are unscaled in the update.

        Claiming this for other dtypes would gain nothing, and trainers treat it as a sign that
        they may not clip.
        """
        params = (param for group in self.param_groups for param in group["params"])
        return any(param.dtype == torch.float16 and param.requires_grad for param in params)

    def accept_interrupted_step(self) -> None:
        super().accept_interrupted_step()
        if self._release is not None:
            self._release.start_afresh()

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`: fp32, or fp64 for an fp64 weight.

        It is a DTensor if `param` is one, or if `shard_state` has divided its state.
        """
        _, layout, state = self._state_of(param)
        value = fitting.master_of(layout, state, block_of(param, layout.shard))
        return value if layout.shard is None else layout.shard.wrap(value)

    def average(self, param: Tensor) -> Tensor:
        """A full-precision copy of the EMA of `param`, or of a schedule-free average."""
        settings, layout, state = self._state_of(param)
        if not averages.has_average(settings):
            problem = "has no average; pass ema_decay to the optimizer or its group"
            require(self.param_groups, param, problem)
        value = averages.average_of(settings, layout, state, block_of(param, layout.shard))
        return value if layout.shard is None else layout.shard.wrap(value)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block the model holds the averages. Afterwards every bit is as it was."""
        self._check_usable("swap the averages in")
        groups = zip(self.param_groups, self._settings(), strict=False)
        if not (kept := [group for group, settings in groups if averages.has_average(settings)]):
            raise OptimizerError("this optimizer keeps no averages; pass ema_decay")
        params = list(dict.fromkeys(p for g in kept for p in g["params"] if self.state.get(p)))
        with averages.weights_kept(params):
            try:
                self._is_averaged = True
                for param in params:
                    average = self.average(param)
                    averages.overwrite(param, local(average), shard_of(average))
                yield
            finally:
                self._is_averaged = False

    def move_state(self, device: torch.device | str) -> None:
        """Move all state, as between rollouts. The next step brings it back to where it belongs."""
        placement.wait_for_kernels(self.state)
        self._forget_plans()
        placement.move(self.state, torch.empty(0, device=device).device)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Under `shard_state`, make the next `state_dict` of rank `to` whole, and on the CPU.

        All ranks call this. `Checkpoints` has no need of it.
        """
        self._check_usable("save the optimizer")
        self._wait_if_offloaded()
        self._consolidated = {}
        for param in dict.fromkeys(parameters_of(self)):
            if (mesh := _divided_over(param, state := self.state.get(param, {}))) is not None:
                keeps = whole_number("to", to, below=mesh.size()) == mesh.get_local_rank()
                gathered = {name: whole(value) for name, value in state.items()}
                if keeps:
                    self._consolidated[id(state)] = {n: v.cpu() for n, v in gathered.items()}

    def state_dict(self) -> StateDict:
        wholes = self._consolidated
        self._check_usable("save the optimizer")
        self._wait_if_offloaded()
        state_dict: StateDict = super().state_dict()
        if wholes:
            states = state_dict["state"].items()
            state_dict["state"] = {key: wholes.get(id(state), state) for key, state in states}
        for group, settings in zip(state_dict["param_groups"], self._settings(), strict=False):
            group.update({n: float(group[n]) for n in settings.rule.group_state() if n in group})
        added = [
            name
            for name, option in all_options(self.rule).items()
            if (option.keyword_only or option.scope is Scope.IGNORED)
            and name not in self._TORCH_KEYS
        ]
        carrier = "foreach" if self._TORCH_KEYS else "backend"
        return state_dicts.pack(state_dict, self.guards.state_dict(), added, carrier)

    def torch_state_dict(self) -> StateDict:
        """A state dict that the torch original loads: unpacked moments, and no hidden bits.

        Give the original `master(param)` as its weights, to keep their precision too.
        """
        saved, states = state_dicts.unpack(self.state_dict())["param_groups"], {}
        ours = {*options_of(Extras), resume.INITIAL} - {"maximize", "capturable", "differentiable"}
        for own, group in zip(self.param_groups, saved, strict=True):
            for param, key in zip(own["params"], group["params"], strict=True):
                if self.state.get(param):
                    states[key] = fitting.as_in_torch(*self._state_of(param)[1:], param)
        groups = [{key: v for key, v in group.items() if key not in ours} for group in saved]
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, state_dict: StateDict, *, assign: bool = False) -> None:
        """Load this optimizer's state dict or its torch original's.

        An option that this optimizer was built with differently wins, and one that the saved run
        had edited is restored. Every bit of the state is kept, unless it was saved at another
        precision. With `assign`, tensors that already fit are taken over rather than copied.
        """
        states: dict[Tensor, fitting.StateDict] = {}
        guards: dict[str, Any] = {}

        # torch would cast every state tensor to its parameter's dtype, so the tensors go round
        # it: out after the user's pre-hooks, and back in before their post-hooks.
        def take_out(_: torch.optim.Optimizer, given: StateDict) -> StateDict:
            saved = state_dicts.unpack(given)
            groups = loading.enter_context(self._resumed(saved))
            guards.update(saved.get("guards", {}))
            states.update(self._loaded_states(groups, saved["state"], copy=not assign))
            return {"state": {}, "param_groups": groups}

        def put_back(_: torch.optim.Optimizer) -> None:
            self.state.update(states)
            self._consolidated = None
            self._restart(guards)

        with (
            ExitStack() as loading,
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._check_usable("copy or pickle the optimizer")
        self._wait_if_offloaded()
        own = {"_names_options": self._names_options, "_topology": self._topology}
        return {**super().__getstate__(), **own, "guards": self.guards.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch ends `load_state_dict` with this too, and then gives only the state and groups."""
        options = all_options(self.rule).items()
        defaults = {name: each.default for name, each in options if each.default is not REQUIRED}
        super().__setstate__(state := migrations.optimizer_pickle(state, defaults))
        if "guards" in state:
            self._plans, self._places, self._building = {}, Places(), None
            self._restart(state["guards"])
        self._hook_parameters()

    def _update(self, controls: Controls, *, monitored: bool) -> Measurement:
        extras = self._checked[0].extras
        if extras.capturable:
            self.guards.prepare_for_replays(extras, self._device())
        if self._release is not None:  # backward has updated, but not what was unfrozen since
            release = self._release
            self._hook_parameters()
            return release.end_step(
                self.param_groups, controls, extras.backend, monitored=monitored
            )
        plan, moves = self._plan(), list[WeightSquares]() if monitored else None
        try:
            if plan.divided is not None and not self._has_compared_gradients:
                check_averaged(plan.params, plan.topology)
                self._has_compared_gradients = True
            own = plan.measure()
            stats, controls = own.over_ranks(plan.topology, plan.replicas, controls)
            decision = stats.decide(extras.max_grad_norm, controls, extras.backend)
            plan.apply(decision, self.param_groups, [], moves)
        finally:
            plan.finish()
        if extras.gradient_release:  # turned on since the last step
            self._hook_parameters()
        return Measurement(decision, own, plan.topology, moves)

    @_disable_dynamo
    @torch.no_grad()
    def _update_bucket(self, release: Release, bucket: Bucket) -> None:
        if self._is_averaged:
            self._check_usable("update during backward")
        for param in bucket.ready.values():
            if param.grad is None and backward_id() is not None:
                problem = "had its gradient released by another optimizer; delete the earlier one"
                require(self.param_groups, param, problem)
        extras = self.guard_options
        plan = self._plan(bucket)
        try:
            monitored = self._is_monitored(extras)
            release.update(plan, self.param_groups, extras.backend, monitored=monitored)
        finally:
            plan.finish()

    def _plan(self, bucket: Bucket | None = None) -> UpdatePlan:
        """The plan for all parameters or for one bucket, holding this step's tensors."""
        groups, settings, states = self.param_groups, self._checked, self.state
        params = [group["params"] for group in groups] or [[]] if bucket is None else bucket.params
        ready = None if bucket is None else bucket.ready
        if (plan := self._plans.get(bucket)) is not None:
            if plan.fetch(settings, params, states, ready):
                return plan
            self._plans.pop(bucket).retire()
        check_shapes(type(self).__name__, settings, groups, had_matrices=self._had_matrices)
        self._plans[bucket] = plan = UpdatePlan(
            groups, settings, params, states, self._topology, self._writing, ready
        )
        holds = plan.fetch(settings, params, states, ready)
        assert holds
        return plan

    def _forget_plans(self) -> None:
        while self._plans:
            self._plans.popitem()[1].retire()

    def _hook_parameters(self) -> None:
        groups = self.param_groups
        if not any(group["gradient_release"] for group in groups):
            self._release = None
            return
        self._release = self._release or Release(self._update_bucket, self._writing)
        if self._release.hook(groups, self._topology or Topology()):
            self._forget_plans()

    def _settings(self) -> Sequence[Settings]:
        """Each group's checked options, with a default for any that the group lacks."""
        groups, earlier = self.param_groups or [self.defaults], self._checked
        known = earlier if len(earlier) == len(groups) else [None] * len(groups)
        try:
            now = [Settings.of(self.rule, *pair) for pair in zip(groups, known, strict=True)]
        except KeyError:
            for group in groups:
                group.update({**self.defaults, **group})
            now = [Settings.of(self.rule, group) for group in groups]
        if now == earlier:  # the same list tells a plan that no option has changed
            return earlier
        if known is not earlier or not all(map(is_, map(_EXTRAS, now), map(_EXTRAS, earlier))):
            check_together(now)
        self._checked = now
        return now

    def _settings_at(self, index: int) -> Settings:
        """One group's, in a time that does not depend on the number of groups."""
        group = self.param_groups[index]
        if index >= len(self._checked) or not group.keys() >= self.defaults.keys():
            self._settings()
        return Settings.of(self.rule, group, self._checked[index])

    def _option_holders(self) -> list[Group]:
        return [self.defaults, *self.param_groups]

    def _check_usable(self, doing: str) -> None:
        super()._check_usable(doing)
        self._consolidated = None  # whatever comes next may change the state
        if self._is_averaged:
            raise OptimizerError(
                f"cannot {doing}: the model holds the averages; do it outside averaged()"
            )

    def _state_of(self, param: Tensor) -> tuple[Settings, Layout, fitting.StateDict]:
        settings = self._settings_at(self._places.group_of(self.param_groups, param))
        require(self.param_groups, param, check_parameter(param))
        state = self.state.get(param, {})
        layout = layout_of(settings, param, _divided_over(param, state))
        require(self.param_groups, param, fitting.misfit(layout, state))
        placement.wait_for_kernels([param] if layout.offloaded else [])
        return settings, layout, state

    def moment_names(self, param: Tensor) -> list[str]:
        """The keys in a 32-bit state of `param` that the original optimizer has too."""
        return self._state_of(param)[1].moment_names

    def state_shards(self) -> dict[Tensor, Shard | None]:
        """The part of each parameter for which this rank keeps the state. None is all of it."""
        every = self._settings()
        mesh = self._replica_mesh(every)
        groups = zip(self.param_groups, every, strict=False)
        return {p: shard_for(each, p, mesh) for group, each in groups for p in group["params"]}

    def group_state_names(self) -> set[str]:
        """The keys in the groups that the updates write."""
        return {name for settings in self._settings() for name in settings.rule.group_state()}

    def resume_rules(self) -> resume.Rules:
        options = all_options(self.rule)
        ignored = [name for name, each in options.items() if each.scope is Scope.IGNORED]
        fits = partial(state_dicts.fits, self.rule, needs_step=self._NEEDS_STEP)
        own = {name: each.default for name, each in options_of(self.rule).items()}
        stamps = (group.get(resume.INITIAL, {}) for group in self.param_groups)
        is_blank = not self._names_options and all(own.items() <= each.items() for each in stamps)
        return resume.Rules({*options_of(Extras), *ignored}, fits, own, is_blank)

    def _loaded_states(
        self, groups: Sequence[Group], saved: Mapping[Any, fitting.StateDict], *, copy: bool
    ) -> dict[Tensor, fitting.StateDict]:
        every = [Settings.of(self.rule, group) for group in groups]
        check_together(every)
        found, mesh = [], self._replica_mesh(every) if saved else None
        for own, group, settings in zip(self.param_groups, groups, every, strict=True):
            for param, key in zip(own["params"], group["params"], strict=True):
                if state := {k: v for k, v in saved.get(key, {}).items() if v is not None}:
                    require(self.param_groups, param, check_parameter(param))
                    layout = layout_of(settings, param, mesh)
                    problem = state_dicts.why_foreign(state, layout, needs_step=self._NEEDS_STEP)
                    require(self.param_groups, param, problem)
                    found.append((layout, state, param))
        self._wait_if_offloaded()
        with placement.slab_for(layout for layout, _, _ in found) as slab:
            return {each[2]: fitting.fitted(*each, slab, copy=copy) for each in found}

    def _replica_mesh(self, settings: Sequence[Settings]) -> DeviceMesh | None:
        if not settings[0].extras.shard_state:
            return None
        params = parameters_of(self)
        return replica_mesh((self._topology or Topology()).including(params), params)

    def _wait_if_offloaded(self) -> None:
        offloaded = (group for group in self.param_groups if group.get("state_device"))
        placement.wait_for_kernels(param for group in offloaded for param in group["params"])


def _divided_over(param: Tensor, state: fitting.StateDict) -> DeviceMesh | None:
    """The ranks among which `shard_state` has divided this state."""
    meshes = (value.device_mesh for value in state.values() if is_dtensor(value))
    return None if is_dtensor(param) else next(meshes, None)
