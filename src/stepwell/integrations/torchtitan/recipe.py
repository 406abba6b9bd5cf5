"""The recipe of a torchtitan job: its optimizers and its clip, under the user's sections."""

import math
from collections.abc import Sequence
from typing import Any

from torchtitan.components.optim import Adam, AdamW, BaseOptimizer, Optim

from stepwell.dialects.hf.keys import share
from stepwell.errors import RecipeError, listing
from stepwell.loading import load_recipe
from stepwell.recipe.schema import Recipe

_NAMES = {Adam.Config: "adam", AdamW.Config: "adamw"}
_THEIRS = {
    "schedule": "optim.lr_scheduler",
    "accumulation": "training.mixed_precision_reduce",
    "loss_scale": "training.mixed_precision_param",
}
"""The sections of a recipe that torchtitan's loop has settings of its own for."""


def recipe_of(job: Optim.Config, given: dict[str, Any]) -> Recipe:
    """An `optimizer` with a name replaces the job's. One without changes its options."""
    for name in given.keys() & _THEIRS:
        raise RecipeError(f"a recipe's {name} cannot apply in torchtitan; set {_THEIRS[name]}")
    configs, options = job.optimizer.optimizers, given["optimizer"]
    own = {"optimizer": {"lr": configs[-1].lr}} if "name" in options else _sections_of(configs)
    clip = {"norm": job.max_norm if math.isfinite(job.max_norm) else None}
    sections = {"clip": clip} | own | given | {"optimizer": own["optimizer"] | options}
    return load_recipe(sections, dialect="stepwell")


def _sections_of(configs: Sequence[BaseOptimizer.Config]) -> dict[str, Any]:
    """The last optimizer takes all that the others leave, so they become groups."""
    kinds = {type(each) for each in configs}
    if len(kinds) != 1 or not kinds <= _NAMES.keys():
        raise RecipeError(
            f"stepwell takes over AdamW or Adam alone, and the job's optimizers are "
            f"[{listing(sorted(each.__qualname__ for each in kinds))}]; name one in a recipe, as "
            'in {"recipe": {"optimizer": {"name": "muon", "lr": 0.02}}}'
        )
    *others, last = configs
    shared = _options_of(last)
    groups = [
        {"match": f"re:.*(?:{each.pattern}).*", "lr_scale": share(each.lr, last.lr)}
        | dict(_options_of(each).items() - shared.items())
        for each in others
    ]
    optimizer = {"name": _NAMES[type(last)], "lr": last.lr, **shared}
    return {"optimizer": optimizer, "groups": groups, "no_decay": "nothing"}


def _options_of(config: Adam.Config | AdamW.Config) -> dict[str, object]:
    return {
        "betas": tuple(config.betas),
        "eps": config.eps,
        "weight_decay": config.weight_decay,
        "state_bits": 16 if config.moment_dtype == "bfloat16" else 32,
    }
