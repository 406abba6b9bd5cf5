"""The `optimizer` section. A native optimizer's keys and defaults are the fields of its rule."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    cast,
    get_args,
    get_origin,
)

from pydantic import ConfigDict, Field, create_model, model_validator

from stepwell.errors import OptimizerError
from stepwell.recipe.arguments import parse_arguments, typed
from stepwell.recipe.catalogue import look_up
from stepwell.recipe.fields import AnyCase, Finite, Integer, Number, Section, Whole
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import (
    REQUIRED,
    all_options,
    is_union,
    options_of,
    range_of,
    unwrapped,
)
from stepwell.runtime.registry import REGISTRY


class OptimizerConfig(Section):
    name: str
    lr: Number = 1e-3
    weight_decay: Number | None

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's class."""
        return self.model_dump(exclude={"name"})

    def options_by_role(self, *, embedding: bool, table: bool, head: bool) -> dict[str, Any]:
        """What differs for a parameter in such a role, unless its group says otherwise."""
        return {}


class ForeignConfig(OptimizerConfig):
    """Another library's class, by its path. Any other key is an argument of that class."""

    model_config = ConfigDict(extra="allow")

    weight_decay: Number | None = None
    """None leaves it to the class."""
    master_bits: Annotated[Literal[32, 24, 16] | None, Whole] = None
    """16 goes without fp32 copies of 16-bit weights. Only stepwell's own classes have 24."""

    @model_validator(mode="before")
    @classmethod
    def _typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = {key: typed(value) for key, value in data.items()}
        for key, value in data.items():
            values = value if isinstance(value, tuple) else [value]
            if any(isinstance(each, int | float) and not abs(each) < 1e38 for each in values):
                raise ValueError(f"has {key}={value}; give finite numbers that fit fp32")
        return data

    def options(self) -> dict[str, Any]:
        unset = {"weight_decay"} if self.weight_decay is None else set()
        return self.model_dump(exclude={"name", "master_bits", *unset})


class NativeConfig(OptimizerConfig):
    builds: ClassVar[type[Optimizer]]

    if TYPE_CHECKING:  # like every other option, these are added by `config_for`
        state_bits: int
        gradient_release: bool
        shard_state: bool

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        own = options_of(self.builds.rule)
        try:
            self.builds.rule(**{name: value for name, value in vars(self).items() if name in own})
        except OptimizerError as cause:
            raise ValueError(f"has options that do not go together: {cause}") from None
        return self

    def options_by_role(self, *, embedding: bool, table: bool, head: bool) -> dict[str, Any]:
        # A rare token's moments get no gradient to correct them, and its few updates matter.
        bits = {"state_bits": 32} if embedding and self.state_bits < 32 else {}
        return bits | self.builds.options_by_role(table=table, head=head)

    def __reduce__(self) -> tuple[Callable[[object], object], tuple[object]]:
        return optimizer_config, (self.model_dump(),)


def _config_for(kind: type[Optimizer]) -> type[NativeConfig]:
    fields: dict[str, Any] = {}
    for name, option in all_options(kind.rule).items():
        if option.scope is None:
            default = kind._RECIPE_DEFAULTS.get(name, option.default)
            fields[name] = _field_type(option.hint), ... if default is REQUIRED else default
    config = create_model(
        f"{kind.__name__}Config", __base__=NativeConfig, __doc__=kind.__doc__, **fields
    )
    config.builds = kind
    return config


config_for = cast(Callable[[type], type[NativeConfig]], cache(_config_for))


def _field_type(hint: Any) -> Any:
    """An option's type as a recipe reads it, where a number may be text and a word has any case."""
    hint, marks = unwrapped(hint)
    bounds, parts = range_of(marks), get_args(hint)
    if hint in (float, int):
        lower = {"gt": 0} if bounds.positive else {"ge": bounds.least}
        limits: dict[str, Any] = {**lower, "lt": bounds.below}
        finite = {name: limit for name, limit in limits.items() if math.isfinite(limit)}
        return Annotated[Finite if hint is float else Integer, Field(**finite)]
    if get_origin(hint) is Literal:
        return Annotated[hint, Whole if isinstance(parts[0], int) else AnyCase]
    if get_origin(hint) is tuple:
        return tuple[*map(_field_type, parts)]  # type: ignore[misc]
    return reduce(operator.or_, map(_field_type, parts)) if is_union(hint) else hint


def optimizer_config(data: object) -> object:
    """Check `data` against the class that its `name` picks."""
    if not isinstance(data, dict | None):
        return data
    data = {"name": "adamw", **(data or {})}
    try:
        arguments = parse_arguments(data.pop("args", None))
    except ValueError as cause:
        raise ValueError(f"has args that cannot be read: it {cause}") from None
    if twice := data.keys() & arguments.keys():
        raise ValueError(f"has {min(twice)} both as a key and in args; keep one")
    known = look_up(str(data["name"]))
    kind = config_for(REGISTRY[known.target].kind) if known.is_native else ForeignConfig
    return kind.model_validate({**known.presets, **data, **arguments, "name": known.target})
