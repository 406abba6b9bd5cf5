"""From a config in any form and dialect to a checked `Recipe`, and to its optimizer."""

import os
import reprlib
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from stepwell.dialects.base import NATIVE, Context, Data
from stepwell.dialects.detection import checked_name, locate
from stepwell.dialects.strays import check_composed, check_strays, note_defaults, written_options
from stepwell.dialects.translation import translate
from stepwell.errors import RecipeError, suggestion
from stepwell.recipe import building
from stepwell.recipe.fields import PositiveCount
from stepwell.recipe.files import read_file
from stepwell.recipe.overrides import parse_override, set_key
from stepwell.recipe.problems import problems
from stepwell.recipe.schema import Origin, Recipe
from stepwell.recipe.sources import plain, with_references

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Source: TypeAlias = (
    "str | os.PathLike[str] | Mapping[str, Any] | Recipe | DataclassInstance | Namespace"
)

_TOTAL = "schedule.total_steps"


def load_recipe(
    source: Source,
    *,
    dialect: str | None = None,
    section: str | None = None,
    total_steps: int | None = None,
    overrides: Iterable[str] = (),
    host: "Source | None" = None,
) -> Recipe:
    """Read and check a recipe, or translate another framework's config into one.

    Args:
        source: The path of a YAML, JSON or TOML file; or a mapping, a dataclass, a namespace, an
            OmegaConf node or a `Recipe`.
        dialect: The framework whose keys the source uses, such as "verl-fsdp". By default it is
            detected. `stepwell.dialects.list_dialects()` gives the names.
        section: The dotted path of the block to read, in a config that has several.
        total_steps: The number of updates in the run. It replaces any in the source or overrides.
        overrides: Strings such as "optimizer.lr=1e-4", in a recipe's keys or the dialect's.
        host: If the source is a DeepSpeed config, the trainer's config, which fills in "auto".

    Raises:
        RecipeError: The source cannot be read, or a key or value is wrong. The message names it.
    """
    dialect = dialect and checked_name(dialect)
    changes = dict(map(parse_override, [overrides] if isinstance(overrides, str) else overrides))
    if total_steps is not None:
        changes[_TOTAL] = total_steps
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    origin = "the recipe" if file is None else str(source)
    root = _read(source, origin)
    within = tuple(section.split(".")) if section else ()
    block = _section(root, within, origin)
    context = Context(root=root, folder=file and file.parent)
    if host is not None:
        context.host = _section(_read(host, "the host"), (), "the host")

    where = [origin] if file else []
    try:
        path, name = locate(block, dialect, within, has_defaults="defaults" in root)
        named = dialect is not None
        check_composed(root, within + path, context, named=named)
        check_strays(name, block, path, context, named=named)
        path = within + path
        where += [".".join(path)] if path else []
        block = with_references(_section(root, path, origin), root)
        context.parent = _section(root, path[:-1], origin) if path else {}
        recipe = _recipe(name, block, _relative(changes, path), context)
        if not named:
            note_defaults(name, block, context)
    except (RecipeError, ValidationError) as error:
        message = "\n".join(problems(error)) if isinstance(error, ValidationError) else str(error)
        raise RecipeError(": ".join([*where, message])) from None
    overridden = {key.split(".")[1] for key in context.overrides if key.startswith("optimizer.")}
    if isinstance(source, Recipe):
        return recipe.read_from(source.origin._replace(written=source.written | overridden))
    written = recipe.written if name == NATIVE else written_options(context) | overridden
    notes, unmet = tuple(dict.fromkeys(context.notes)), tuple(dict.fromkeys(context.unmet))
    return recipe.read_from(Origin(name, notes, unmet, written, context.has_deepspeed))


def as_recipe(source: Source) -> Recipe:
    """The recipe of a run that is about to start."""
    return (source if isinstance(source, Recipe) else load_recipe(source)).for_training()


def build_optimizer(model: nn.Module, recipe: Source) -> torch.optim.Optimizer:
    """Build a recipe's optimizer over the model's trainable parameters, at the peak rate.

    Each parameter group has `param_names` and an `lr_scale`. The optimizer clips, skips and
    monitors as the recipe says. For that, or for 16-bit weights, another library's comes wrapped
    in `MasterCopies`. Add a `Scheduler` to follow the recipe's schedule.

    Args:
        recipe: A `Recipe`, or anything that `load_recipe` reads.
    """
    return building.build_optimizer(model, as_recipe(recipe))


def _recipe(name: str, block: Data, changes: Data, context: Context) -> Recipe:
    if name != NATIVE:
        if (total := changes.pop(_TOTAL, None)) is not None:
            context.total_steps = _checked_total(total)
        block = plain(translate(name, block, changes, context), name)
    elif context.host is not None:
        raise RecipeError("host= goes with a DeepSpeed config, and this is a recipe; remove it")
    else:
        context.overrides = changes
    for key, value in context.overrides.items():
        set_key(block, key, value)
    return Recipe.model_validate(block)


def _checked_total(total: object) -> int:
    try:
        return TypeAdapter(PositiveCount).validate_python(total)
    except ValidationError:
        raise RecipeError(f"total_steps is {total!r}; give a whole number from 1 up") from None


def _read(source: Source, origin: str) -> Any:
    if isinstance(source, str | os.PathLike):
        return plain(read_file(source), origin)
    return plain(source.to_dict() if isinstance(source, Recipe) else source, origin)


def _relative(changes: Data, path: tuple[str, ...]) -> Data:
    """An override may give the whole path to its key, as on Hydra's command line."""
    prefix = "".join(f"{part}." for part in path)
    return {key.removeprefix(prefix): value for key, value in changes.items()}


def _section(data: Any, path: tuple[str, ...], origin: str) -> Data:
    for part in path:
        keys = data if isinstance(data, dict) else {}
        if part not in keys:
            hint = suggestion(part, keys) if keys else "check the path"
            raise RecipeError(
                f"{origin} has no section {'.'.join(path)!r}: {part!r} is missing; {hint}"
            )
        data = data[part]
    if not isinstance(data, dict):
        found = "is empty" if data is None else f"holds {reprlib.repr(data)}"
        raise RecipeError(f"{origin} {found}; write sections, such as 'optimizer: {{lr: 3e-4}}'")
    return data
