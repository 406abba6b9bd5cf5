"""The recipe of an axolotl run: what its config says, under the user's sections."""

from typing import Any

import transformers
import yaml
from axolotl.utils.dict import DictDefault

from stepwell.dialects.hf.axolotl import Axolotl
from stepwell.loading import load_recipe
from stepwell.recipe.catalogue import look_up

_REPLACED = "bitsandbytes.", "torchao."
"""Their low-bit states cannot be saved in shards, so stepwell's own take their place."""
_KEPT = {"lr", "weight_decay", "betas", "eps"}


def recipe_of(
    cfg: DictDefault, args: transformers.TrainingArguments, given: dict[str, Any]
) -> dict[str, Any]:
    """The keys of the given `optimizer` go over the config's. Other sections replace its own."""
    options = given["optimizer"]
    keys = {key: value for key, value in cfg.to_dict().items() if key in Axolotl.model_fields}
    keys |= {"warmup_steps": args.warmup_steps, "max_steps": args.max_steps, "deepspeed": None}
    if "name" in options:
        keys |= {"optimizer": options["name"], "optim_args": None}
    sections = {"optimizer", "clip", "groups", "no_decay"}
    if "schedule" in given or cfg.lr_scheduler in ("one_cycle", "rex"):  # axolotl builds these two
        keys |= {"lr_scheduler": "constant", "lr_scheduler_kwargs": None}
    else:
        sections.add("schedule")
    recipe = load_recipe(keys, dialect=Axolotl.dialect).for_training()
    own = recipe.model_dump(mode="json", include=sections)
    optimizer, known = own["optimizer"], look_up(recipe.optimizer.name)
    if "name" not in options and known.instead and known.target.startswith(_REPLACED):
        kept = {key: optimizer[key] for key in optimizer.keys() & (_KEPT | recipe.written)}
        optimizer = kept | yaml.safe_load(known.instead)
    return own | given | {"optimizer": optimizer | options}
