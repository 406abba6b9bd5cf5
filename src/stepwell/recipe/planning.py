"""What a recipe will do to a model, worked out from shapes alone."""

import math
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


@dataclass(frozen=True)
class GroupPlan:
    names: tuple[str, ...]
    elements: int
    options: dict[str, Any]
    """Its rate, and whatever else differs from the optimizer's options."""


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest rank. Activations and temporaries come on top."""

    weights: int
    gradients: int
    state: int | None
    """Moments and master bits. None for another library's optimizer."""

    @property
    def total(self) -> int | None:
        return None if self.state is None else self.weights + self.gradients + self.state

    @property
    def checkpoint(self) -> int | None:
        return None if self.state is None else self.weights + self.state


@dataclass(frozen=True)
class RunPlan:
    groups: tuple[GroupPlan, ...]
    frozen_elements: int
    memory: Memory


def plan_run(model: nn.Module, recipe: Recipe, *, world_size: int = 1) -> RunPlan:
    """The model may be on the meta device. Several ranks share it by rows, as under FSDP2.

    They share the gradients too, unless the recipe turns `accumulation.sharded` off.
    """
    if world_size < 1:
        raise RecipeError(f"world_size={world_size}; make it 1 or more")
    groups, params = parameter_groups(model, recipe), list(all_names(model))
    trained = [param for param in params if param.requires_grad]
    wide = 4 if recipe.accumulation.fp32 else 0
    holders = world_size if recipe.accumulation.sharded else 1
    gradients = [_elements(p, holders) * max(p.element_size(), wide) for p in trained]
    state, release = None, False
    if isinstance(config := recipe.optimizer, NativeConfig):
        release = config.gradient_release
        unhooked = recipe.changed(optimizer=config.changed(gradient_release=False).model_dump())
        optimizer = build_optimizer(model, unhooked)
        assert isinstance(optimizer, Optimizer)
        state = sum(
            layout.nbytes(world_size)
            for group in optimizer.param_groups
            for layout in optimizer._layouts(group)
        )
    weights = sum(_elements(param, world_size) * param.element_size() for param in params)
    return RunPlan(
        groups=tuple(map(_group_plan, groups)),
        frozen_elements=sum(param.numel() for param in params if not param.requires_grad),
        memory=Memory(weights, max(gradients) if release else sum(gradients), state),
    )


def _group_plan(group: dict[str, Any]) -> GroupPlan:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return GroupPlan(tuple(group["param_names"]), sum(map(torch.numel, group["params"])), options)


def _elements(param: Tensor, world_size: int) -> int:
    rows, *rest = param.shape or [1]
    return math.ceil(rows / world_size) * math.prod(rest)
