"""A recipe that a plug-in lays over its host's settings, and that may lack any section or key."""

from collections.abc import Mapping
from typing import Any

from stepwell.errors import RecipeError
from stepwell.recipe.files import read_file


def read_sections(recipe: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The unchecked sections of a mapping or a file, always with `optimizer` among them."""
    sections = read_file(recipe) if isinstance(recipe, str) else recipe or {}
    if not isinstance(sections, Mapping) or not isinstance(sections.get("optimizer", {}), Mapping):
        raise RecipeError(f"the recipe is {sections!r}; write sections, as in optimizer: {{lr: 1}}")
    return {"optimizer": {}, **sections}
