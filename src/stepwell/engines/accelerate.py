"""Having Accelerate prepare the model. What it returns then runs on its own engine."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stepwell.engines import deepspeed
from stepwell.errors import TrainingError
from stepwell.loading import load_recipe
from stepwell.names import Modules, unwrap
from stepwell.recipe.building import build_optimizer, optimizer_over, parameter_groups
from stepwell.recipe.schema import Recipe
from stepwell.runtime.optimizer import Optimizer

if TYPE_CHECKING:
    from accelerate import Accelerator

_AGREE = "remove that block, or read the recipe from that config with load_recipe"


def prepared(
    accelerator: "Accelerator",
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
) -> tuple[nn.Module, torch.optim.Optimizer | None]:
    """The model to call, and the bare optimizer. None is DeepSpeed's, or one yet to be built."""
    from accelerate.optimizer import AcceleratedOptimizer

    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if (own := _prepared_by_user(accelerator, model)) is not None:
        return own, optimizer
    if isinstance(model, Modules):
        return _several(accelerator, model, optimizer, recipe)
    if accelerator.distributed_type == "DEEPSPEED":
        return _on_deepspeed(accelerator, model, optimizer, recipe), None
    if optimizer is None and not accelerator.is_fsdp2:
        model = accelerator.prepare(model)
        return model, _registered(accelerator, model, recipe)
    optimizer = optimizer or optimizer_over(parameter_groups(model, recipe), recipe)
    return accelerator.prepare(model, optimizer)[0], optimizer


def consolidate_for_save_state(
    accelerator: "Accelerator", optimizer: torch.optim.Optimizer
) -> None:
    """`save_state` writes the main process's state dict, which `shard_state` leaves partial."""
    if isinstance(optimizer, Optimizer) and optimizer.param_groups[0]["shard_state"]:
        accelerator.register_save_state_pre_hook(lambda *_: optimizer.consolidate_state_dict())


def _prepared_by_user(accelerator: "Accelerator", model: nn.Module) -> nn.Module | None:
    for each in accelerator._models:
        if unwrap(each) is unwrap(model):
            return each if model is unwrap(model) else model
    return None


def _registered(
    accelerator: "Accelerator", model: nn.Module, recipe: Recipe
) -> torch.optim.Optimizer:
    optimizer = optimizer_over(parameter_groups(model, recipe), recipe)
    accelerator.prepare_optimizer(optimizer)  # for save_state
    return optimizer


def _several(
    accelerator: "Accelerator",
    model: Modules,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Each module gets its own wrapper, since the loop calls each by itself."""
    if accelerator.distributed_type == "DEEPSPEED":
        raise TrainingError(
            "a DeepSpeed engine runs one module; give one whose forward() calls the others"
        )
    modules = {}
    for name, module in model.items():
        if (own := _prepared_by_user(accelerator, module)) is not None:
            modules[name] = own
        elif accelerator.is_fsdp2:  # Accelerate shards a model only together with an optimizer
            modules[name], placeholder = accelerator.prepare(
                module, torch.optim.SGD(module.parameters())
            )
            accelerator._optimizers.remove(placeholder)
        else:
            modules[name] = accelerator.prepare(module)
    model = Modules(modules)
    return model, optimizer or _registered(accelerator, model, recipe)


def _on_deepspeed(
    accelerator: "Accelerator",
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    recipe: Recipe,
) -> nn.Module:
    from accelerate.utils import DummyOptim

    config: dict[str, Any] = accelerator.deepspeed_plugin.deepspeed_config
    deepspeed.check_recipe(recipe, config.get("zero_optimization", {}).get("stage", 0))
    limit = recipe.clip.norm or 0.0
    if (own := config.get("gradient_clipping", "auto")) not in ("auto", limit):
        raise TrainingError(deepspeed.clip_conflict(own, recipe))
    if "optimizer" in config and optimizer is None:
        client = DummyOptim(_groups_for_its_own(model, recipe, config), lr=recipe.optimizer.lr)
    else:
        client = optimizer or build_optimizer(model, recipe, bare=True)
        deepspeed.check_optimizer(client)
        config.setdefault("zero_force_ds_cpu_optimizer", False)  # Accelerate would swap ours
    if config.get("scheduler") and not recipe.origin.has_deepspeed:
        raise TrainingError(f"DeepSpeed's config has a scheduler, and the recipe its own; {_AGREE}")
    config.pop("scheduler", None)
    config["gradient_clipping"] = limit
    if recipe.accumulation.fp32:
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        config.setdefault("communication_data_type", "fp32")
    if config.get("train_micro_batch_size_per_gpu", "auto") == "auto":
        config["train_micro_batch_size_per_gpu"] = 1  # it feeds only DeepSpeed's own statistics
    engine: nn.Module = accelerator.prepare(model, client)[0]
    return engine


def _groups_for_its_own(
    model: nn.Module, recipe: Recipe, config: dict[str, Any]
) -> list[dict[str, Any]]:
    """The recipe's groups and rates, for the optimizer in DeepSpeed's config."""
    params, ours = config["optimizer"].setdefault("params", {}), recipe.optimizer.model_dump()
    params |= {key: ours[key] for key, value in params.items() if value == "auto" and key in ours}
    theirs = load_recipe({"optimizer": config["optimizer"]}).optimizer.model_dump()
    compared = ["name", "betas", "eps", "weight_decay"]
    compared += ["lr"] if "lr" in params and not recipe.origin.has_deepspeed else []
    if differing := [
        f"{key}={theirs[key]}" for key in compared if theirs.get(key) != ours.get(key)
    ]:
        raise TrainingError(
            f"the optimizer in DeepSpeed's config has {', '.join(differing)}, unlike the recipe's; "
            f"{_AGREE}"
        )
    kept = "params", "lr", "lr_scale", "weight_decay", "betas", "eps", "scheduled_decay"
    groups = parameter_groups(model, recipe)
    return [{key: group[key] for key in kept if key in group} for group in groups]
