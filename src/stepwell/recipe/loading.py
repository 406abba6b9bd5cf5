"""`load_recipe`: from a file or a mapping to a checked `Recipe`."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from stepwell.errors import RecipeError, suggestion
from stepwell.recipe.fields import UnknownKeyError
from stepwell.recipe.files import read_file
from stepwell.recipe.overrides import apply_override, set_key
from stepwell.recipe.schema import GroupError, Recipe

Source = str | os.PathLike[str] | Mapping[str, Any] | Recipe

_MAX_DEPTH = 32

_PLAIN_WORDS = {
    "model_type": "should be a section of keys and values",
    "tuple_type": "should be a list",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "int_type": "should be a whole number",
    "bool_parsing": "should be true or false",
}


def load_recipe(
    source: Source,
    *,
    dialect: str | None = None,
    section: str | None = None,
    total_steps: int | None = None,
    overrides: Iterable[str] = (),
) -> Recipe:
    """Read a recipe from a YAML, JSON or TOML file, a mapping, or another recipe.

    Args:
        dialect: Whose spelling the source uses. Only "stepwell" is known.
        section: The dotted path of the recipe within a larger config.
        total_steps: The run's length, which beats the source's and any override's.
        overrides: Strings such as "optimizer.lr=1e-4".
    """
    if dialect not in (None, "stepwell"):
        raise RecipeError(f"the dialect {dialect!r} is unknown; the only one is 'stepwell'")
    is_path = isinstance(source, str | os.PathLike)
    origin = str(source) if is_path else "the recipe"
    if isinstance(source, str | os.PathLike):
        raw = read_file(source)
    else:
        raw = source.to_dict() if isinstance(source, Recipe) else source
    data = _section(_copied(raw, origin), section, origin)

    for override in [overrides] if isinstance(overrides, str) else overrides:
        apply_override(data, override)
    if total_steps is not None:
        set_key(data, "schedule.total_steps", total_steps)
    try:
        return Recipe.model_validate(data)
    except ValidationError as errors:
        problems = "\n".join(_problems(errors))
        raise RecipeError(f"{origin}: {problems}" if is_path else problems) from None


def _copied(value: object, origin: str, depth: int = 0) -> Any:
    """A copy in dicts and lists, so an override edits one place and never the caller's data."""
    if depth > _MAX_DEPTH:
        raise RecipeError(f"{origin} is nested too deeply: over {_MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {str(key): _copied(item, origin, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copied(item, origin, depth + 1) for item in value]
    return value


def _section(data: Any, section: str | None, origin: str) -> dict[str, Any]:
    for part in section.split(".") if section else ():
        keys = data if isinstance(data, dict) else {}
        if part not in keys:
            hint = suggestion(part, keys) if keys else "check the path"
            raise RecipeError(f"{origin} has no section {section!r}: {part!r} is missing; {hint}")
        data = data[part]
    if not isinstance(data, dict):
        found = "is empty" if data is None else f"holds {reprlib.repr(data)}"
        raise RecipeError(f"{origin} {found}; write sections, such as 'optimizer: {{lr: 3e-4}}'")
    return data


def _problems(errors: ValidationError, within: tuple[str | int, ...] = ()) -> Iterator[str]:
    for error in errors.errors():
        place, value = (*within, *error["loc"]), error["input"]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, GroupError):
            yield from _problems(cause.errors, (*place, cause.index))
            continue
        if isinstance(cause, UnknownKeyError):
            place = (*place, cause.key)
        key = ".".join(map(str, place))
        if error["type"] == "missing":
            yield f"{key} is missing; add it"
        elif cause is not None and isinstance(value, dict | list):
            yield f"{key} {cause}".lstrip()
        else:
            words = _PLAIN_WORDS.get(error["type"], cause or error["msg"].removeprefix("Input "))
            yield f"{key} is {reprlib.repr(value)}, but {str(words).replace('Tuple ', '')}"
