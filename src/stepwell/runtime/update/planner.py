"""One update, start to end: fetch the tensors, measure the gradients, decide, and apply."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError, warn
from stepwell.kernels.uploads import is_capturing
from stepwell.names import canonical
from stepwell.rule import Rule
from stepwell.runtime.options import Group
from stepwell.runtime.settings import Settings, check_together
from stepwell.runtime.update.batch import States
from stepwell.runtime.update.group_state import Transition, advance_groups, has_group_state
from stepwell.runtime.update.passes import Progress
from stepwell.runtime.update.plan import Measured, Plan, Tensors
from stepwell.runtime.update.sorting import batches_of, members_of

_EXTRAS = attrgetter("extras")


class Moves(NamedTuple):
    """What a monitored update did to this rank's part of some parameters."""

    params: Sequence[Tensor]
    squares: Tensor
    """A row for each, as `Result.MONITORED` gives it."""


class Step(NamedTuple):
    """An update that is ready to run."""

    plan: Plan
    tensors: Tensors
    settings: Sequence[Settings]
    groups: Sequence[Group]

    def measure(self) -> Measured:
        return self.plan.measure(self.tensors)

    def apply(
        self,
        measured: Measured,
        decision: Tensor,
        progress: Progress,
        moves: list[Moves] | None,
        transitions: Sequence[Transition] = (),
    ) -> Sequence[Transition]:
        """Update every batch. `transitions` are the groups', if this step has made them already.

        If there is a list of `moves`, the update is monitored, and each batch adds to it.
        """
        plan = self.plan
        batches = plan.passes(self.tensors, measured, decision, progress)
        if not transitions and has_group_state(type(self.settings[0].rule)):
            transitions = advance_groups(
                self.groups, self.settings, batches, plan.topology, decision, progress
            )
        for batch, passes in batches:
            if transitions:
                before, after = transitions[batch.group]
                passes = replace(passes, group_state=before, next_group_state=after)
            passes.monitored = moves is not None
            passes.rule.apply(passes)
            if passes.outputs is None:
                name = type(passes.rule).__name__
                raise OptimizerError(f"{name}.apply stored nothing; end it with batch.update()")
            if moves is not None:
                moves.append(Moves(batch.params, passes.outputs[0]))
        plan.mark_written(self.tensors)
        return transitions


class Planner:
    """Keeps an optimizer's checked options and its plans, and renews them when they are stale."""

    def __init__(self, kind: type[Rule], name: str) -> None:
        self._kind, self._name = kind, name
        self._settings: list[Settings] = []
        self._plans: dict[Hashable, Plan] = {}
        self._labels: dict[Tensor, str] = {}
        self._captured: dict[Plan, Tensors] = {}
        """What CUDA graphs point to. It stays alive, so that a stale replay harms nothing else."""
        self._had_matrices = False

    def forget_plans(self) -> None:
        self._plans, self._labels = {}, {}

    def note_shapes(self, had_matrices: bool) -> None:
        self._had_matrices |= had_matrices

    def settings(self, groups: Sequence[Group], defaults: Group) -> list[Settings]:
        """Each group's, with a default for any option that the group lacks."""
        groups, earlier = groups or [defaults], self._settings
        known = earlier if len(earlier) == len(groups) else [None] * len(groups)
        try:
            now = [Settings.of(self._kind, *pair) for pair in zip(groups, known, strict=True)]
        except KeyError:
            for group in groups:
                group.update({**defaults, **group})
            now = [Settings.of(self._kind, group) for group in groups]
        if known is not earlier or not all(map(is_, map(_EXTRAS, now), map(_EXTRAS, earlier))):
            check_together(now)
        self._settings = now
        return now

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        topology: Topology | None,
        key: Hashable = None,
        params: Sequence[Sequence[Tensor]] | None = None,
        ready: Container[int] | None = None,
    ) -> Step:
        """The update of `params`, a list for each group, by the plan that is kept under `key`.

        By default that is all parameters. With `ready`, only those with these ids are updated.
        """
        groups = optimizer.param_groups
        settings, states = self.settings(groups, optimizer.defaults), optimizer.state
        if params is None:
            params = [group["params"] for group in groups] or [[]]
        plan = self._plans.get(key)
        tensors = None if plan is None else plan.fetch(settings, params, states, ready)
        if plan is None or tensors is None:
            self._note_stale(self._plans.pop(key, None))
            self._plans[key] = plan = self._planned(
                groups, settings, params, states, topology, ready
            )
            tensors = plan.fetch(settings, params, states, ready)
            assert tensors is not None
        if plan.batches and is_capturing(plan.batches[0].device):
            if not settings[0].extras.capturable:
                raise OptimizerError("a CUDA graph is being captured; pass capturable=True")
            self._captured[plan] = tensors._replace(grads=())
        return Step(plan, tensors, settings, groups or [optimizer.defaults])

    def _note_stale(self, plan: Plan | None) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise OptimizerError(
                "the optimizer must allocate its state and tables before a CUDA graph is "
                "captured; run one step with the same parameters and options first"
            )
        if plan in self._captured:
            warn(
                "the optimizer's tensors or options have changed since its step was captured, and "
                "the CUDA graph still updates the old ones; capture the step again"
            )

    def _planned(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        params: Sequence[Sequence[Tensor]],
        states: States,
        stated: Topology | None,
        ready: Container[int] | None,
    ) -> Plan:
        def require(param: Tensor, problem: str | None) -> None:
            if problem is not None:
                raise OptimizerError(f"{describe(groups, param)} {problem}")

        everything = [param for group in groups for param in group["params"]]
        self._check_shapes(settings, everything)
        members = list(members_of(settings, params, states, require, ready))
        topology = (stated or Topology()).including(*params)
        if not all(member.param in self._labels for member in members):
            # A label is the same in every process and after a resume.
            names = [name for group in groups for name in group.get("param_names", ())]
            labels = names if len(names) == len(everything) else map(str, range(len(everything)))
            self._labels = dict(zip(everything, map(canonical, labels), strict=True))
        # Plain tensors do not show that their gradients were averaged, so it has to be stated.
        are_replicas = stated is not None and topology.size > 1 and not topology.is_split
        replicas = topology if are_replicas and ready is None else None
        batches = batches_of(members, settings, states, self._labels, replicas)
        return Plan(settings, params, members, batches, states, topology)

    def _check_shapes(self, settings: Sequence[Settings], params: Sequence[Tensor]) -> None:
        adaptive = any(each.extras.adaptive_clip for each in settings)
        if is_elementwise(self._kind) and not adaptive:
            return
        lost_shapes = self._had_matrices and all(param.dim() < 2 for param in params)
        if lost_shapes or any(map(Topology.is_flattened, params)):
            raise OptimizerError(
                f"{'adaptive_clip' if adaptive else self._name} needs each parameter's shape, and "
                "they have been flattened, as ZeRO does, and FSDP1; use FSDP2, or plain AdamW, "
                "Adam, Lion or SGD"
            )


def is_elementwise(kind: type[Rule]) -> bool:
    """Whether the rule gives the same updates on parameters that were flattened together."""
    return kind.elementwise or all(
        own is base
        for own, base in (
            (kind.apply, Rule.apply),
            (kind.sums, Rule.sums),
            (kind.for_shape, Rule.for_shape),
        )
    )


def describe(groups: Sequence[Group], param: Tensor) -> str:
    """A parameter's name if it has one, and otherwise its place."""
    shape = "unknown" if torch.nn.parameter.is_lazy(param) else list(param.shape)
    for group_index, group in enumerate(groups):
        for index, candidate in enumerate(group["params"]):
            if candidate is param:
                if names := group.get("param_names"):
                    return str(names[index])
                return f"parameter {index} of group {group_index} (shape {shape})"
    return f"a parameter of shape {shape}"
