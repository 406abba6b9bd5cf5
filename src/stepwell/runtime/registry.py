"""The optimizers that recipes know by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from stepwell.errors import OptimizerError
from stepwell.runtime.optimizer import Optimizer

Kind = TypeVar("Kind", bound=type[Optimizer])


class Registered(NamedTuple):
    kind: type[Optimizer]
    aliases: Mapping[str, Mapping[str, Any]]


REGISTRY: dict[str, Registered] = {}


def register_optimizer(
    name: str, *, aliases: Iterable[str] | Mapping[str, Mapping[str, Any]] = ()
) -> Callable[[Kind], Kind]:
    """A class decorator that gives an optimizer its name in recipes.

    The recipe's keys, defaults and checks follow from the fields of the class's rule.

    Args:
        name: In lower case, with underscores. `NAME_8bit` and `NAME_4bit` come with it.
        aliases: Other names for it. A mapping gives each of them the options that it implies.
    """
    presets = dict(aliases) if isinstance(aliases, Mapping) else {each: {} for each in aliases}
    for each in (name, *presets):
        if not isinstance(each, str) or not each.isidentifier() or each != each.lower():
            raise OptimizerError(
                f"{each!r} cannot name an optimizer; use lower case and underscores"
            )

    def register(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Optimizer) and kind._has_rule()):
            raise OptimizerError(
                f"{kind!r} cannot be registered; subclass stepwell.Optimizer, and set its rule"
            )
        for other, (owner, others) in REGISTRY.items():
            taken = {name, *presets} & {other, *others}
            # A notebook defines a class again each time that its cell runs.
            if taken and (owner.__module__, owner.__qualname__) != (
                kind.__module__,
                kind.__qualname__,
            ):
                raise OptimizerError(
                    f"{min(taken)!r} is the name of {owner.__name__}; pick another"
                )
        REGISTRY[name] = Registered(kind, presets)
        return kind

    return register


def list_optimizers() -> dict[str, type[Optimizer]]:
    """Each registered optimizer's class, by its name in recipes. `help()` shows its options."""
    return {name: REGISTRY[name].kind for name in sorted(REGISTRY)}
