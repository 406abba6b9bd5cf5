"""What a recipe will do to a model, worked out from shapes alone."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.errors import RecipeError
from stepwell.names import all_names
from stepwell.recipe.building import build_optimizer, parameter_groups
from stepwell.recipe.optimizers import NativeConfig
from stepwell.recipe.schema import Recipe
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.release import BUCKET_BYTES
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.layout import Layout, layout_of


@dataclass(frozen=True)
class RulePlan:
    """The parameters of a group that get the same update rule at the same peak rate."""

    rule: str
    lr: float
    names: tuple[str, ...]
    elements: int


@dataclass(frozen=True)
class GroupPlan:
    """One parameter group: its parameters' names, their number of weights, and its options."""

    names: tuple[str, ...]
    elements: int
    options: dict[str, Any]
    """The group's rate, and whatever else differs from the optimizer's options."""
    rules: tuple[RulePlan, ...] = ()
    """Each parameter's rule, such as Muon or its AdamW. Empty for another library's optimizer."""


@dataclass(frozen=True)
class Memory:
    """Bytes on the rank that holds the most. Activations and temporaries are not counted."""

    weights: int
    gradients: int
    state: int | None
    """The optimizer's moments and master bits. None for another library's optimizer."""
    offloaded: int = 0
    """The part of `state` that is on the host, under `state_device`."""
    base: int = 0
    """The part of `weights` that is a PEFT model's frozen base, which a checkpoint leaves out."""

    @property
    def on_device(self) -> int | None:
        """`total` without the state that is offloaded to the host."""
        return None if self.total is None else self.total - self.offloaded

    @property
    def total(self) -> int | None:
        """The weights, the gradients and the optimizer's state."""
        return None if self.state is None else self.weights + self.gradients + self.state

    @property
    def checkpoint(self) -> int | None:
        """This rank's share of a checkpoint: the weights and the optimizer's state."""
        return None if self.state is None else self.weights - self.base + self.state


@dataclass(frozen=True)
class RunPlan:
    """What `plan_run` returns: the parameter groups, and the memory that training will take."""

    groups: tuple[GroupPlan, ...]
    frozen_elements: int
    """The number of weights that are not trained."""
    memory: Memory


def plan_run(
    model: nn.Module, recipe: Recipe, *, world_size: int = 1, micro_batches: int = 1
) -> RunPlan:
    """Work out the parameter groups and the memory that a recipe gives a model, without training.

    Args:
        model: Only its shapes and dtypes are read, so it may be on the meta device.
        recipe: A recipe from `load_recipe`.
        world_size: The number of ranks that shard the model by rows, as under FSDP2. They shard
            the gradients too, unless the recipe turns `accumulation.sharded` off. With
            `shard_state` they are DDP's replicas, and divide only the optimizer's state.
        micro_batches: Those of one update. A long window has its gradients summed in fp32.
    """
    for name, count in ("world_size", world_size), ("micro_batches", micro_batches):
        if count < 1:
            raise RecipeError(f"{name}={count}; make it 1 or more")
    config = recipe.optimizer
    shards = 1 if isinstance(config, NativeConfig) and config.shard_state else world_size
    groups, params = parameter_groups(model, recipe), list(all_names(model))
    trained = [param for param in params if param.requires_grad]
    wide = 4 if recipe.accumulation.is_wide(micro_batches) else 0
    holders = shards if recipe.accumulation.sharded else 1
    gradients = [_elements(p, holders) * max(p.element_size(), wide) for p in trained]
    state, offloaded, release = None, 0, False
    rules: list[tuple[RulePlan, ...]] = [()] * len(groups)
    if isinstance(config, NativeConfig):
        release = config.gradient_release
        optimizer = build_optimizer(model, recipe.with_options(gradient_release=False), bare=True)
        assert isinstance(optimizer, Optimizer)
        layouts = [each for group in optimizer.param_groups for each in _layouts(optimizer, group)]
        state = sum(layout.nbytes(world_size) for layout in layouts)
        offloaded = sum(layout.host_nbytes(world_size) for layout in layouts)
        rules = [_rule_plans(optimizer, group) for group in optimizer.param_groups]
    held = min(sum(gradients), BUCKET_BYTES + max(gradients)) if release else sum(gradients)
    weights = _bytes(params, shards)
    has_base = "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)
    base = weights - _bytes(trained, shards) if has_base else 0
    return RunPlan(
        groups=tuple(map(_group_plan, groups, rules)),
        frozen_elements=sum(param.numel() for param in params if not param.requires_grad),
        memory=Memory(weights, held, state, offloaded, base),
    )


def _layouts(optimizer: Optimizer, group: dict[str, Any]) -> list[Layout]:
    settings = Settings.of(optimizer.rule, group)
    return [layout_of(settings, param) for param in group["params"]]


def _rule_plans(optimizer: Optimizer, group: dict[str, Any]) -> tuple[RulePlan, ...]:
    own = Settings.of(optimizer.rule, group).rule
    alike: dict[tuple[str, float], dict[str, int]] = {}
    for param, name in zip(group["params"], group["param_names"], strict=True):
        rule = own.for_shape(param.shape)
        label = type(rule).__name__.removesuffix("Rule")
        alike.setdefault((label, rule.rate(param.shape)), {})[name] = param.numel()
    return tuple(
        RulePlan(*kind, tuple(sizes), sum(sizes.values())) for kind, sizes in alike.items()
    )


def _group_plan(group: dict[str, Any], rules: tuple[RulePlan, ...]) -> GroupPlan:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    elements = sum(map(torch.numel, group["params"]))
    return GroupPlan(tuple(group["param_names"]), elements, options, rules)


def _bytes(params: Iterable[Tensor], world_size: int) -> int:
    return sum(_elements(param, world_size) * param.element_size() for param in params)


def _elements(param: Tensor, world_size: int) -> int:
    rows, *rest = param.shape or [1]
    return math.ceil(rows / world_size) * math.prod(rest)
