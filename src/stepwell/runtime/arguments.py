"""An optimizer's arguments, as the fields of its rule give them."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stepwell.errors import OptimizerError, suggestion
from stepwell.rule import Rule, Scope
from stepwell.runtime.groups import Group
from stepwell.runtime.options import REQUIRED, Extras, all_options, options_of

_Parameter = inspect.Parameter


def check_rule(kind: object) -> None:
    if not (
        isinstance(kind, type) and issubclass(kind, Rule) and "__dataclass_fields__" in vars(kind)
    ):
        raise OptimizerError(
            f"{kind!r} is no rule; subclass stepwell.Rule, under @dataclass(frozen=True)"
        )
    if kind.__setattr__ is object.__setattr__ or "__slots__" in vars(kind):
        raise OptimizerError(f"declare {kind.__name__} with @dataclass(frozen=True), without slots")
    names = options_of(kind).keys()
    if missing := {"lr", "weight_decay"} - names:
        raise OptimizerError(f"{kind.__name__} lacks the option {min(missing)}; add a float field")
    if taken := names & {*options_of(Extras), "params", "name", "topology"}:
        raise OptimizerError(f"every optimizer has {min(taken)} already; rename the rule's option")


def is_elementwise(kind: type[Rule]) -> bool:
    """Whether the rule gives the same updates on parameters that were flattened together."""
    methods = (kind.apply, Rule.apply), (kind.sums, Rule.sums), (kind.for_shape, Rule.for_shape)
    return kind.elementwise or all(own is base for own, base in methods)


@cache
def signature_of(kind: type[Rule]) -> inspect.Signature:
    """That of `__init__`: the rule's own options first, and then the extras."""
    parameters = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    for name, option in all_options(kind).items():
        if option.scope is not Scope.GROUP:
            how = _Parameter.KEYWORD_ONLY if option.keyword_only else parameters[0].kind
            default = _Parameter.empty if option.default is REQUIRED else option.default
            parameters.append(_Parameter(name, how, default=default, annotation=option.hint))
    topology = _Parameter("topology", _Parameter.KEYWORD_ONLY, default=None)
    return inspect.Signature([*parameters, topology, _Parameter("extras", _Parameter.VAR_KEYWORD)])


def arguments_in(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A written constructor's arguments by name, from its `locals()`."""
    return {k: v for k, v in scope.items() if k not in ("self", "shared")} | dict(scope["shared"])


def defaults_from(
    name: str, kind: type[Rule], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Group:
    """The value of every option, from the arguments of the constructor of the class `name`."""
    signature = signature_of(kind)
    for key in options.keys() - (known := list(signature.parameters)[2:-1]):
        raise TypeError(f"{name} has no argument {key!r}; {suggestion(key, known)}")
    try:
        given = signature.bind(None, None, *arguments, **options).arguments
    except TypeError as cause:
        raise TypeError(f"{name}: {cause}") from None
    return {key: given.get(key, option.default) for key, option in all_options(kind).items()}
