"""Sorting a model's parameters into a recipe's groups, and building its optimizer."""

from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from stepwell.errors import RecipeError, listing
from stepwell.names import all_names
from stepwell.optim.base import Optimizer
from stepwell.recipe.schema import GroupConfig, Recipe


def build_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    """The recipe's optimizer over the model's trainable parameters, at the peak rate.

    Clipping is folded in. Each group has `param_names` and an `lr_scale`.
    """
    options = {
        **recipe.optimizer.options(),
        "max_grad_norm": recipe.clip.norm,
        "max_grad_value": recipe.clip.value,
    }
    return recipe.optimizer.builds(parameter_groups(model, recipe), **options)


def parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    """The recipe's groups in order, then the rest; each split in two if decay divides it."""
    names = all_names(model)
    trainable = [param for param in names if param.requires_grad]
    if not trainable:
        raise RecipeError("the model has no trainable parameters; set requires_grad on some")

    groups = []
    unclaimed = dict.fromkeys(trainable)
    for index, config in enumerate(recipe.groups):
        claimed = set()
        for pattern in config.match:
            matching = {p for p in names if any(fnmatchcase(name, pattern) for name in names[p])}
            if matching.isdisjoint(unclaimed):
                raise RecipeError(f"groups.{index}.match: {_why_empty(pattern, matching, names)}")
            claimed |= matching
        groups += _split(config, [p for p in unclaimed if p in claimed], recipe)
        unclaimed = {p: None for p in unclaimed if p not in claimed}
    groups += _split(GroupConfig(match=("*",)), list(unclaimed), recipe)
    return [{**group, "params": [(names[p][0], p) for p in group["params"]]} for group in groups]


def _split(config: GroupConfig, params: list[Tensor], recipe: Recipe) -> list[dict[str, Any]]:
    """Unless the group names a decay, nothing of fewer than two dimensions gets one."""
    group = {"lr": recipe.optimizer.lr * config.lr_scale, "lr_scale": config.lr_scale}
    group |= config.options
    if "weight_decay" in group:
        parts = [{**group, "params": params}]
    else:
        parts = [
            {**group, "params": [p for p in params if p.dim() >= 2]},
            {**group, "params": [p for p in params if p.dim() < 2], "weight_decay": 0.0},
        ]
    return [part for part in parts if part["params"]]


def _why_empty(pattern: str, matching: set[Tensor], names: dict[Tensor, list[str]]) -> str:
    if not matching:
        every = [aliases[0] for aliases in names.values()]
        hint = f"try '*{pattern}*'" if any(pattern in name for name in every) else "check it"
        return f"{pattern!r} matches no parameter's whole name ({listing(every)}); {hint}"
    if not any(param.requires_grad for param in matching):
        return f"{pattern!r} matches only frozen parameters; remove it, or unfreeze them"
    return (
        f"{pattern!r} matches only what earlier groups took, and the first match wins; move it up"
    )
