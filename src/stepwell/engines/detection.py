"""Telling the engine from the model."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from stepwell.distributed.shards import is_dtensor
from stepwell.distributed.topology import Topology
from stepwell.engines.accelerate import consolidate_for_save_state, prepared
from stepwell.engines.base import Engine
from stepwell.engines.deepspeed import DeepSpeed
from stepwell.engines.parallel import Parallel, Pipeline, wrappers_in
from stepwell.errors import RecipeError, TrainingError
from stepwell.names import Modules, is_deepspeed, reshard
from stepwell.recipe.building import Stages, optimizer_over, parameter_groups
from stepwell.recipe.schema import Recipe
from stepwell.runtime.guarded import GuardedOptimizer

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.distributed.pipelining import PipelineStage

Trainable: TypeAlias = "nn.Module | PipelineStage | Mapping[str, nn.Module | PipelineStage]"


def engine_for(
    trainable: Trainable,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
    accelerator: "Accelerator | None",
    stated: Topology | None,
) -> tuple[Engine, torch.optim.Optimizer]:
    """The model's engine, and the optimizer: the one that was given, or else the recipe's."""
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TrainingError(
            f"optimizer= is a {type(optimizer).__name__}; give one torch optimizer. stepwell.Muon "
            "runs AdamW beside Muon, and other optimizers can each have a Stepper of their own"
        )
    given = [] if optimizer is None else optimizer.param_groups
    if recipe.groups and not all("lr_scale" in group for group in given):
        raise RecipeError(
            "the recipe's groups cannot apply to an optimizer that was built without them; "
            "leave out one of the two, or use build_optimizer"
        )
    if not isinstance(stated, Topology | None):
        raise TrainingError(f"topology={stated!r}; give a stepwell.Topology")
    model, implied = _module_of(trainable)
    if accelerator is not None:
        model, optimizer = prepared(accelerator, model, optimizer, recipe)
    own = optimizer.topology if isinstance(optimizer, GuardedOptimizer) else None
    known = [each for each in (stated, own, *implied) if each is not None]
    if is_deepspeed(model):
        engine = DeepSpeed(model, recipe, Topology.joined(known))
        return engine, engine.model.basic_optimizer
    if any(map(is_deepspeed, model.children())):
        raise TrainingError("a DeepSpeed engine has its own optimizer; give it its own Stepper")
    reshard(model)
    topology = Topology.joined(known).including(model)
    if optimizer is None:
        groups = parameter_groups(model, recipe, Stages.around(model, recipe, topology))
        optimizer = optimizer_over(groups, recipe)
    if accelerator is not None:
        consolidate_for_save_state(accelerator, optimizer)
    wrappers = list(wrappers_in(model, recipe, topology))
    if topology.stages > 1:
        return Pipeline(model, topology, wrappers), optimizer
    if wrappers or topology.size > 1 or any(map(is_dtensor, model.parameters())):
        return Parallel(model, topology, wrappers), optimizer
    return Engine(model, topology), optimizer


def _module_of(trainable: Any) -> tuple[nn.Module, list[Topology]]:
    """The module to train, and the topologies that pipeline stages imply."""
    if isinstance(trainable, nn.Module):
        return trainable, []
    pipelining = sys.modules.get("torch.distributed.pipelining")
    if pipelining and isinstance(trainable, pipelining.PipelineStage.__base__):
        group = trainable.group or torch.distributed.group.WORLD
        return trainable.submod, [Topology(pipeline=group)]
    if not isinstance(trainable, Mapping) or not trainable:
        found = f"a {type(trainable).__name__}" if trainable != {} else "an empty mapping"
        raise TrainingError(
            f"the model is {found}; give a module, or name several, as in "
            '{"unet": unet, "text": encoder}'
        )
    for name in trainable:
        if not isinstance(name, str) or not name or "." in name:
            raise TrainingError(f"{name!r} cannot name a module; use text without a dot")
    parts = {name: _module_of(each) for name, each in trainable.items()}
    modules = Modules({name: module for name, (module, _) in parts.items()})
    return modules, [topology for _, implied in parts.values() for topology in implied]
