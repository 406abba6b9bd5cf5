"""Writing a native `optimizer` section from the settings that a trainer hands to any optimizer."""

from collections.abc import Mapping
from typing import Any

from stepwell.dialects.base import Context, Data
from stepwell.errors import RecipeError
from stepwell.recipe.catalogue import look_up

_SPEED_SWITCHES = ("foreach", "fused", "triton", "kahan_sum")


def optimizer(
    context: Context,
    key: str,
    name: str,
    *,
    shared: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Data:
    """`shared` has Adam's `betas` and `eps`, which reach only the optimizers that use them.

    `key` is where the name stood. `arguments` are the user's own, and replace anything.
    """
    try:
        known = look_up(name)
    except ValueError as cause:
        raise RecipeError(f"{key} {cause}") from None
    passed = {option: value for option, value in (shared or {}).items() if option in known.shares}
    section = {"name": name, **settings, **passed, **(arguments or {})}
    for switch in _SPEED_SWITCHES if known.is_native else ():
        if section.pop(switch, None) is not None:
            context.notes.append(f"{switch} has no effect, as stepwell's update is always fused")
    return section
