"""Telling the engine from the model."""

import sys
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.distributed.shards import is_dtensor, world_size
from stepwell.engines.accelerate import prepared
from stepwell.engines.base import Engine
from stepwell.engines.deepspeed import DeepSpeed
from stepwell.errors import RecipeError, TrainingError, warn
from stepwell.names import is_deepspeed, reshard
from stepwell.recipe.building import build_optimizer
from stepwell.recipe.schema import Recipe

if TYPE_CHECKING:
    from accelerate import Accelerator


def engine_for(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
    accelerator: "Accelerator | None",
) -> Engine:
    given = [] if optimizer is None else optimizer.param_groups
    if recipe.groups and not all("lr_scale" in group for group in given):
        raise RecipeError(
            "the recipe's groups cannot apply to an optimizer that was built without them; "
            "leave out one of the two, or use build_optimizer"
        )
    if accelerator is not None:
        model, optimizer = prepared(accelerator, model, optimizer, recipe)
    if is_deepspeed(model):
        return DeepSpeed(model, recipe)
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in model.modules()):
        raise TrainingError(
            "FSDP1 is not supported, as it flattens parameters; use FSDP2, which is "
            "torch.distributed.fsdp.fully_shard"
        )
    reshard(model)
    optimizer = optimizer or build_optimizer(model, recipe)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        from stepwell.engines.parallel import DDP  # importing FSDP is slow

        return DDP(model, optimizer, recipe)
    if any(map(is_dtensor, model.parameters())):
        from stepwell.engines.parallel import FSDP2

        return FSDP2(model, optimizer, recipe)
    if world_size() > 1:
        warn(
            f"this run has {world_size()} ranks, but the model is not wrapped, so each trains its "
            "own; pass the DDP or fully_shard model, or accelerator="
        )
    return Engine(model, optimizer, recipe)
