"""What every stepwell optimizer shares: the step, and state that round-trips exactly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from stepwell.errors import OptimizerError, listing, suggestion, warn
from stepwell.kernels.backends import BACKENDS
from stepwell.kernels.program import Program
from stepwell.optim.backlog import Backlog
from stepwell.optim.checks import check_parameter, number
from stepwell.optim.gradients import Outcome, Reading
from stepwell.optim.plan import Demand, Plan
from stepwell.optim.state import State, conformed, misfit
from stepwell.rules.base import Rule
from stepwell.storage.masters import WEIGHT_FORMATS

Group = dict[str, Any]

_OWN_OPTIONS = (
    *("backend", "state_bits", "master_bits", "param_names"),
    *("foreach", "fused", "capturable", "differentiable"),
)
"""These say how this optimizer runs, not where a run has got to, so loading leaves them alone."""


class Optimizer(torch.optim.Optimizer, ABC):
    """The base of stepwell's optimizers. A subclass gives the options and picks the rule."""

    _REQUIRED_STATE: ClassVar[tuple[str, ...]]
    """What a loaded parameter's state must hold, unless it is empty."""

    _plan: Plan | None
    _reading: Reading | None

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._options(defaults)
        super().__init__(params, defaults)
        self._start_afresh(skipped_steps=0)

    @abstractmethod
    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The group's options for `Rule.coefficients`, checked, but for the rate and the decay."""

    @abstractmethod
    def _rule(self, group: Group) -> Rule: ...

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite. Waits for the device."""
        self._count_skips(wait=True)
        return self._skipped_steps

    @property
    def last_step(self) -> Outcome | None:
        """The latest step's `grad_norm`, `max_grad` and `skipped`; None before the first."""
        return None if self._reading is None else self._reading.outcome

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`: fp32, or fp64 for an fp64 weight."""
        if self._locate(param) is None:
            raise OptimizerError("this tensor is not one of the optimizer's parameters")
        self._require(param, check_parameter(param))
        weights, state = WEIGHT_FORMATS[param.dtype], self.state.get(param, {})
        self._require(param, misfit(state, param, weights.hidden))
        hidden = conformed(state, param, weights.hidden, copy=False)
        return weights.load([param.detach(), *(hidden[name] for name in weights.hidden)]).clone()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._options(param_group)
            self._shared_options()
            for param in param_group["params"]:
                if param.requires_grad:
                    self._require(param, check_parameter(param))
        except OptimizerError:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_disable_dynamo  # torch.compiler.disable would import the compiler along with stepwell
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Measure the gradients, then update in one pass. `.grad` is left as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # torch.amp.GradScaler hands its scale over as an attribute that it deletes afterwards.
        loss_scale: Tensor | None = vars(self).get("grad_scale")
        with torch.no_grad():
            max_norm, backend = self._shared_options()
            options = [self._options(group) for group in self.param_groups]
            reading = self._current_plan(backend).run(options, max_norm, loss_scale)
            self._record(reading, announce=not self._watched and loss_scale is None)
        return loss

    def _scaled_step(self, loss_scale: Tensor | None) -> Reading:
        """`step`, hooks and all, for a Stepper: it scales the loss, and reports skips itself."""
        self.grad_scale, self._watched = loss_scale, True
        try:
            self.step()
        finally:
            del self.grad_scale
            self._watched = False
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
        """Load this optimizer's state dict or its torch original's, keeping every bit.

        With `assign`, tensors that already fit are taken over rather than copied.
        """
        states: dict[Tensor, State] = {}
        skipped_steps = 0

        # torch would cast every state tensor to its parameter's dtype, so the tensors go round
        # it: out after the user's pre-hooks, and back in before their post-hooks.
        def take_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            nonlocal skipped_steps
            groups = self._loaded_groups(saved["param_groups"])
            skipped_steps = max((group.pop("skipped_steps", 0) for group in groups), default=0)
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
        return {**super().__getstate__(), "_skipped_steps": self.skipped_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh(self._skipped_steps)

    def _options(self, group: Group) -> dict[str, Any]:
        """The group's options as plain numbers. They are read, and so checked, at every step."""
        for name in ("capturable", "differentiable"):
            if group.get(name):
                raise OptimizerError(f"{name}=True is not supported; use torch.optim for that")
        for name in ("state_bits", "master_bits"):
            if group[name] != 32:
                raise OptimizerError(f"{name}={group[name]!r} is not supported; use 32")
        if group["backend"] not in BACKENDS:
            raise OptimizerError(
                f"backend={group['backend']!r} is not available; "
                + suggestion(str(group["backend"]), BACKENDS)
            )
        for name in ("max_grad_norm", "max_grad_value"):
            number(name, group[name] or 0, finite=False)
        return {
            # torch's recursive schedulers can undershoot zero by a rounding error.
            "lr": number("lr", group["lr"], least=-1e-15),
            "weight_decay": number("weight_decay", group["weight_decay"]),
            "max_grad_value": float(group["max_grad_value"] or 0),
            "maximize": bool(group.get("maximize")),
            **self._rule_options(group),
        }

    def _shared_options(self) -> tuple[float, str]:
        """The clipping limit and the backend, which belong to the whole optimizer."""
        groups = self.param_groups or [self.defaults]
        limits = {number("max_grad_norm", g["max_grad_norm"] or 0, finite=False) for g in groups}
        backends = {group["backend"] for group in groups}
        for name, values in (("max_grad_norm", limits), ("backend", backends)):
            if len(values) > 1:
                raise OptimizerError(
                    f"{name} holds for all groups at once, but they have "
                    f"{listing(sorted(map(str, values)))}; give every group the same value"
                )
        return limits.pop(), backends.pop()

    def _current_plan(self, backend: str) -> Plan:
        """The last step's plan if it still holds, or else a new one."""
        demands = [
            Demand(self._rule(group), bool(group["max_grad_value"]), backend)
            for group in self.param_groups
        ]
        params = [group["params"] for group in self.param_groups]
        if self._plan is None or not self._plan.refresh(demands, params, self.state):
            self._plan = None
            self._plan = Plan(demands, params, self.state, self._require)
        return self._plan

    def _record(self, reading: Reading, *, announce: bool) -> None:
        self._reading = reading
        self._backlog.add(reading.outcome, announce)
        self._count_skips(wait=False)

    def _count_skips(self, *, wait: bool) -> None:
        for outcome, announce in self._backlog.take(wait=wait):
            if (culprit := outcome.culprit) is not None:
                self._skipped_steps += 1
                if announce:
                    warn(
                        f"skipped a step: the gradient of {self._describe(culprit)} is not finite",
                    )

    def _start_afresh(self, skipped_steps: int) -> None:
        self._skipped_steps = skipped_steps
        self._plan = None
        self._reading = None
        self._watched = False
        self._backlog: Backlog[bool] = Backlog()

    def _loaded_groups(self, saved_groups: Sequence[Group]) -> list[Group]:
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        if sizes != saved_sizes:
            raise OptimizerError(
                f"the state dict has parameter groups of sizes {saved_sizes}, but this optimizer's "
                f"are {sizes}; build it with the same groups"
            )
        groups = []
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            kept = {name: own[name] for name in _OWN_OPTIONS if name in own}
            groups.append({**self.defaults, **_without_params(own), **saved, **kept})
            self._options(groups[-1])
        return groups

    def _loaded_states(
        self, groups: Sequence[Group], saved: Mapping[Any, State], *, copy: bool
    ) -> dict[Tensor, State]:
        states = {}
        for own, group in zip(self.param_groups, groups, strict=True):
            for param, key in zip(own["params"], group["params"], strict=True):
                if not (state := saved.get(key)):
                    continue
                self._require(param, check_parameter(param))
                dtypes = Program(self._rule(group), param.dtype, param.dtype).state
                if missing := [name for name in self._REQUIRED_STATE if name not in state]:
                    self._require(
                        param,
                        f"has no {listing(missing)} in the state dict, which holds "
                        f"{listing(map(str, state))}; was it saved by another kind of optimizer?",
                    )
                if problem := misfit(state, param, dtypes):
                    self._require(param, f"{problem}; was the state dict saved for another model?")
                states[param] = conformed(state, param, dtypes, copy=copy)
        return states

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


def _without_params(group: Group) -> Group:
    return {name: value for name, value in group.items() if name != "params"}
