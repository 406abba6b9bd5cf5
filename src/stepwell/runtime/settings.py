"""A group's options, checked when they change rather than at every step."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import compress, islice
from operator import is_not, itemgetter
from typing import Any

from torch import Tensor

from stepwell.compat.devices import table_device
from stepwell.errors import OptimizerError, listing
from stepwell.rule import Rule
from stepwell.runtime.groups import Group
from stepwell.runtime.options import WHOLE_OPTIMIZER, Extras, Option, all_options, options_of

_LIVE = ("lr", "weight_decay")
"""Under `capturable`, a tensor for one of these is read by the kernels, and never by the host."""


class Settings:
    """The rule and the extras that a group's options give."""

    __slots__ = (
        "_given",
        "_mutable",
        "_values",
        "all_but_floats",
        "all_but_rate",
        "extras",
        "rule",
    )

    rule: Rule
    extras: Extras
    all_but_floats: object
    """Stays the same object for as long as nothing but the values of float options changes."""
    all_but_rate: object
    """Stays the same object for as long as nothing but the learning rate changes."""
    _given: tuple[Any, ...]
    _values: dict[str, Any]
    _mutable: list[int]

    @classmethod
    def of(cls, kind: type[Rule], group: Group, earlier: "Settings | None" = None) -> "Settings":
        """`earlier` itself, if the options are as they were. A missing one raises `KeyError`."""
        options, fetch, count = _schema(kind)
        given = fetch(group)
        if earlier is None:
            suspects: Sequence[int] = range(len(options))
        else:
            edited = compress(range(len(given)), map(is_not, given, earlier._given))
            if not (suspects := [*edited, *earlier._mutable]):
                return earlier
            is_rate = len(suspects) == 1 and options[suspects[0]].name == "lr"
            if is_rate and not earlier._mutable and (settings := earlier._at_rate(group["lr"])):
                settings._given = given
                return settings
            if group["capturable"] != earlier.extras.capturable:
                suspects = range(len(options))

        before = {} if earlier is None else earlier._values
        changes = {}
        for index in suspects:
            name, value = options[index].name, _checked(options[index], given[index], group)
            if name not in before or not _same(value, before[name]):
                changes[name] = value
        if earlier is not None and not changes:
            settings = earlier
        else:
            settings = cls._changed(kind, count, earlier, changes)
        settings._given = given
        settings._mutable = sorted({index for index in suspects if _is_mutable(given[index])})
        return settings

    def _at_rate(self, lr: object) -> "Settings | None":
        """A short way for what a scheduler does at every step: one positive rate for another."""
        old = self.rule.lr
        if not (type(lr) is type(old) is float and 0 < lr < math.inf and old > 0):
            return None
        if lr == old:
            return self
        new = Settings()
        new.rule = rule = object.__new__(type(self.rule))
        vars(rule).update(islice(self._values.items(), len(options_of(type(rule)))), lr=lr)
        rule.__post_init__()
        new.extras, new.all_but_floats, new.all_but_rate = (
            self.extras,
            self.all_but_floats,
            self.all_but_rate,
        )
        new._values, new._mutable = {**self._values, "lr": lr}, self._mutable
        return new

    @classmethod
    def _changed(
        cls, kind: type[Rule], count: int, earlier: "Settings | None", changes: dict[str, Any]
    ) -> "Settings":
        self = cls()
        self._values = values = changes if earlier is None else earlier._values | changes
        items = list(values.items())
        self.rule = kind(**dict(items[:count]))
        same_extras = changes.keys().isdisjoint(options_of(Extras))
        self.extras = earlier.extras if earlier and same_extras else Extras(**dict(items[count:]))
        self.all_but_floats = self.all_but_rate = object()
        if earlier and all(_only_floats(earlier._values[n], new) for n, new in changes.items()):
            self.all_but_floats = earlier.all_but_floats
            if list(changes) == ["lr"]:
                self.all_but_rate = earlier.all_but_rate
        return self


def check_together(groups: Sequence[Settings]) -> None:
    """Raise unless the groups agree on whatever belongs to the whole optimizer."""
    for name in WHOLE_OPTIMIZER:
        if len(values := {vars(each.extras)[name] for each in groups}) > 1:
            raise OptimizerError(
                f"{name} holds for all groups at once, but they have "
                f"{listing(sorted(map(str, values)))}; give every group the same value"
            )
    for each in groups:
        if each.extras.gradient_release and each.extras.max_grad_norm:
            raise OptimizerError(
                "gradient_release frees each gradient before the global norm is known, so it "
                "cannot clip by norm; clip by value, use adaptive_clip or StableAdamW, or turn "
                "gradient_release off"
            )
        if each.extras.gradient_release and each.extras.shard_state:
            raise OptimizerError(
                "gradient_release updates before DDP has averaged the gradients that shard_state "
                "divides; turn one of the two off"
            )
        if each.extras.gradient_release and each.extras.spike_sigmas:
            raise OptimizerError(
                "gradient_release updates before the global norm is known, so it cannot skip "
                "spikes; use adaptive_clip or StableAdamW, or turn gradient_release off"
            )
        if each.extras.gradient_release and type(each.rule).sums is not Rule.sums:
            raise OptimizerError(
                f"{type(each.rule).__name__} needs a sum over all gradients before its first "
                "update, and gradient_release frees them one by one; turn gradient_release off"
            )


@cache
def _schema(kind: type[Rule]) -> tuple[list[Option], "itemgetter[Any]", int]:
    options = all_options(kind)
    return list(options.values()), itemgetter(*options), len(options_of(kind))


def _checked(option: Option, value: object, group: Group) -> Any:
    is_live = option.name in _LIVE and group["capturable"]
    if is_live and isinstance(value, Tensor) and value.device == table_device(value.device):
        if value.numel() != 1 or not value.is_floating_point() or value.element_size() < 4:
            raise OptimizerError(
                f"{option.name} is a {value.dtype} tensor of shape {list(value.shape)}; give one "
                "float32 or float64 number"
            )
        return value
    return option.checked(value)


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return first == second


def _is_mutable(value: object) -> bool:
    """Whether it can change while it stays the same object, as a list or a tensor can."""
    if type(value) is tuple:
        return any(map(_is_mutable, value))
    return not isinstance(value, float | int | str | None)


def _only_floats(old: object, new: object) -> bool:
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return all(a is b or _only_floats(a, b) for a, b in zip(old, new, strict=True))
    return isinstance(old, float | Tensor) and isinstance(new, float | Tensor)
