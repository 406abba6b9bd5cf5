"""Setting one key of a recipe's data by its dotted path."""

from typing import Any

from stepwell.errors import RecipeError
from stepwell.recipe.files import parse_yaml
from stepwell.recipe.schedule import ALTERNATIVES

_ALTERNATIVES = (*ALTERNATIVES, ("norm", "value"))
"""Two ways to say one thing: an override of either replaces the other."""


def parse_override(override: str) -> tuple[str, object]:
    """The key and the value of "optimizer.lr=1e-4", which is read as YAML and never evaluated."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key or not text:
        raise RecipeError(f"the override {override!r} is not key=value, as in optimizer.lr=1e-4")
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    try:
        value = text if text.startswith("*") else parse_yaml(text)
    except ValueError as cause:
        raise RecipeError(f"cannot parse the override {override!r}: {cause}") from cause
    return key, value


def set_key(data: dict[str, Any], key: str, value: object, *, exclusive: bool = True) -> None:
    """Set `key`, such as "groups.0.lr_scale", making any sections on the way.

    If `exclusive`, a recipe's other way to say the same thing is dropped.
    """
    *parents, last = key.split(".")
    node: Any = data
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = [] if part == "groups" else {}
        node = node[slot]
    slot = _slot(node, last, key)
    for names in _ALTERNATIVES:
        if exclusive and last in names and isinstance(node, dict):
            for name in names:
                node.pop(name, None)
    node[slot] = value


def _slot(node: object, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise RecipeError(f"cannot set {key}: what comes before {part!r} is a value, not a section")
    if not part.isdecimal() or int(part) >= len(node):
        raise RecipeError(
            f"cannot set {key}: the list has {len(node)} entries, counted from 0; "
            "name one of them, or set the whole list"
        )
    return int(part)
