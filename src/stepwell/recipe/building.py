"""Sorting a model's parameters into a recipe's groups, and building its optimizer."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from stepwell.errors import RecipeError, listing
from stepwell.names import all_names
from stepwell.optim.base import Optimizer
from stepwell.recipe.roles import embeddings, heads
from stepwell.recipe.schema import GroupConfig, Recipe

Options = dict[str, Any]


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


def parameter_groups(model: nn.Module, recipe: Recipe) -> list[Options]:
    """The recipe's groups in order, then the rest; each split where the defaults differ."""
    names = all_names(model)
    trainable = [param for param in names if param.requires_grad]
    if not trainable:
        raise RecipeError("the model has no trainable parameters; set requires_grad on some")

    groups, by_default = [], _defaults(model, recipe)
    unclaimed = dict.fromkeys(trainable)
    for index, config in enumerate(recipe.groups):
        claimed = set()
        for pattern in config.match:
            matching = {p for p in names if any(fnmatchcase(name, pattern) for name in names[p])}
            if matching.isdisjoint(unclaimed):
                raise RecipeError(f"groups.{index}.match: {_why_empty(pattern, matching, names)}")
            claimed |= matching
        groups += _split(config, [p for p in unclaimed if p in claimed], recipe, by_default)
        unclaimed = {p: None for p in unclaimed if p not in claimed}
    groups += _split(GroupConfig(match=("*",)), list(unclaimed), recipe, by_default)
    return [{**group, "params": [(names[p][0], p) for p in group["params"]]} for group in groups]


def _split(
    config: GroupConfig,
    params: list[Tensor],
    recipe: Recipe,
    by_default: Callable[[Tensor], Options],
) -> list[Options]:
    """One group for each set of options that `params` end up with."""
    rates = {"lr": recipe.optimizer.lr * config.lr_scale, "lr_scale": config.lr_scale}
    parts: dict[frozenset[tuple[str, Any]], Options] = {}
    for param in sorted(params, key=lambda param: param.dim() < 2):
        options = {**rates, **by_default(param), **config.options}
        parts.setdefault(frozenset(options.items()), {**options, "params": []})["params"].append(
            param
        )
    return list(parts.values())


def _defaults(model: nn.Module, recipe: Recipe) -> Callable[[Tensor], Options]:
    """How a parameter's options differ from the optimizer's, unless its group says otherwise."""
    tables, outputs = embeddings(model), heads(model)

    def by_default(param: Tensor) -> Options:
        options = recipe.optimizer.options_by_role(embedding=param in tables, head=param in outputs)
        return {**options, "weight_decay": 0.0} if param.dim() < 2 else options

    return by_default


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
