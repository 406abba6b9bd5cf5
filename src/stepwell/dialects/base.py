"""The `Dialect` class, its registry, and what the dialects share."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from inspect import isclass
from pathlib import Path
from string import digits
from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from stepwell.errors import RecipeError, warn
from stepwell.recipe.arguments import parse_arguments
from stepwell.recipe.fields import UnknownKeyError

Data = dict[str, Any]

Arguments = Annotated[Data, BeforeValidator(parse_arguments)]

NATIVE = "stepwell"

_NO_DIGITS = str.maketrans("", "", digits)


@dataclass
class Context:
    """What `Dialect.translate` is given besides its own keys, and where it leaves its notes."""

    total_steps: int | None = None
    """The run's length, if the caller of `load_recipe` gave one. It replaces the config's."""
    root: Mapping[str, Any] = field(default_factory=dict)
    """The whole config."""
    parent: Mapping[str, Any] = field(default_factory=dict)
    """The section that holds the block which is being read."""
    folder: Path | None = None
    """The folder of the config's file, if it came from one."""
    host: Data | None = None
    """The trainer's config, if the block is a DeepSpeed config."""
    overrides: Data = field(default_factory=dict)
    """The overrides that are in a recipe's own keys. They are applied after the translation."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user, which become `Recipe.notes`. A dialect appends to them."""
    assumed: list[str] = field(default_factory=list)
    """The settings that the source leaves to the framework's defaults."""
    unmet: list[str] = field(default_factory=list)
    has_deepspeed: bool = False

    def cannot_honour(self, note: str) -> None:
        """Note a setting that would change the run. The recipe can then be shown, but not run."""
        self.notes.append(note)
        self.unmet.append(note)

    def length(self, *stated: int | None) -> int | None:
        """The run's length: the caller's `total_steps`, or else the first positive `stated` value.

        Frameworks write -1, 0 or null for a length that is not known yet, and that gives None.
        """
        return self.total_steps or next((steps for steps in stated if steps and steps > 0), None)

    def deprecated(self, old: str, new: str) -> None:
        """Warn that the config uses the key `old`, whose value replaces that of `new`."""
        self.notes.append(f"{old} is deprecated, and beats {new}; rename it")
        warn(self.notes[-1])


class Keys(BaseModel):
    """Some of a foreign config's keys, with the framework's defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    closed: ClassVar[bool] = False
    """Whether these are all the keys that the block may have. If not, the rest are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _spelt_right(cls, data: Any) -> Any:
        """A null stands for the default, as does a heading with nothing under it."""
        if not isinstance(data, dict | None):
            return data
        known = list(cls.model_fields)
        for key in sorted((data or {}).keys() - known):
            if cls.closed:
                raise UnknownKeyError(key, known)
            if meant := misspelling(key, known):
                raise UnknownKeyError(key, [meant])
        given = {key: value for key, value in (data or {}).items() if value is not None}
        return {key: v.strip() if isinstance(v, str) else v for key, v in given.items()}

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        """Every key that is read, such as "optimizer.lr"."""
        for name, info in cls.model_fields.items():
            kinds = get_args(info.annotation) or [info.annotation]
            kinds = [] if get_origin(info.annotation) is tuple else kinds
            if inner := [each for each in kinds if isclass(each) and issubclass(each, Keys)]:
                yield from (f"{name}.{key}" for key in inner[0].dotted_keys())
            else:
                yield name

    def unused(self, context: Context, keys: Iterable[str], reason: str) -> None:
        """For each of `keys` that is not at its default, note "<key> has no effect <reason>"."""
        values, fields = dict(self), type(self).model_fields
        for key in keys:
            if values[key] != fields[key].get_default(call_default_factory=True):
                context.notes.append(f"{key} has no effect {reason}")


class Dialect(Keys):
    """The base class for reading a framework's config.

    A subclass declares the framework's keys as pydantic fields, with the framework's defaults. It
    sets `dialect` and `marks`, and implements `translate`. Defining the class registers it.
    """

    dialect: ClassVar[str]
    """The name that `load_recipe` takes as `dialect=`, in lower case with hyphens."""
    marks: ClassVar[Collection[str]] = ()
    """Keys that only this framework has, by which it is detected. "a.b" is `b` in section `a`."""
    hints: ClassVar[Collection[str]] = ()
    """Keys that a few related frameworks have too. They count only if no mark is found."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "dialect" not in vars(cls):
            return
        name, path = cls.dialect, (cls.__module__, cls.__qualname__)
        if name != dialect_name(name):
            raise RecipeError(f"name the dialect {dialect_name(name)!r}, not {name!r}")
        taken = DIALECTS.get(name, cls)  # a class may be defined again, as in a notebook
        if name == NATIVE or (taken.__module__, taken.__qualname__) != path:
            raise RecipeError(f"there is a dialect called {name!r} already; choose another name")
        DIALECTS[name] = cls

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        """The keys of `block` that prove it to be this framework's."""
        return present(cls.marks, block)

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        """Whether `block` could be in this dialect. By default it must have one of `marks`."""
        return bool(cls.evidence(block))

    @classmethod
    def prepared(cls, block: Data) -> Data:
        """The part of `block` that holds this class's keys. Override it if they are nested."""
        return block

    @abstractmethod
    def translate(self, context: Context) -> Data:
        """The settings as a native recipe's sections, such as `{"optimizer": {"lr": 1e-4}}`."""


DIALECTS: dict[str, type[Dialect]] = {}


def dialect_name(given: str) -> str:
    return given.strip().lower().replace("_", "-")


def present(keys: Iterable[str], block: Mapping[str, Any]) -> list[str]:
    """Those of the dotted `keys` that `block` has."""

    def has(node: object, key: str) -> bool:
        first, dot, rest = key.partition(".")
        return isinstance(node, dict) and first in node and (not dot or has(node[first], rest))

    return sorted(key for key in keys if has(block, key))


def misspelling(key: str, known: Collection[str]) -> str | None:
    """The known key that `key` is a typo for, if any. `adam_beta3` is none for `adam_beta2`."""
    word = key.lower().replace("-", "_")
    if word in known:
        return word
    known = [other for other in known if abs(len(other) - len(word)) <= 2]
    known = [other for other in known if len(set(other) ^ set(word)) <= 4]  # spares the slow match
    near = get_close_matches(word, known, cutoff=0.86)
    near += [other for other in known if sorted(other) == sorted(word)]
    for other in near:
        numbered = word != word.translate(_NO_DIGITS) == other.translate(_NO_DIGITS)
        if not numbered:
            return other
    return None


def needed(total: int | None, purpose: str, key: str) -> int:
    if total is None:
        raise RecipeError(
            f"{purpose} needs the run's step count; set {key}, or give total_steps= (--steps)"
        )
    return total


def of_run(ratio: float, total: int | None, name: str, key: str) -> float:
    """`ratio` of the run's length, which is needed only if the ratio is not 0."""
    return ratio and ratio * needed(total, f"{name}={ratio}", key)


def schedule(name: str, total: int | None, warmup: int, **more: Any) -> Data:
    """A native `schedule` section. Default values are left out, so that they follow overrides."""
    if more.get("decay_start") == warmup and name != "wsd":
        del more["decay_start"]
    left = None if total is None else total - more.get("decay_start", warmup)
    if more.get("decay_steps") == left and name not in ("wsd", "inverse_sqrt"):
        more.pop("decay_steps", None)
    if total is not None and warmup > total:
        more["allow_long_warmup"] = True
    settings = {"name": name, "total_steps": total, "warmup_steps": warmup, **more}
    return {key: value for key, value in settings.items() if value is not None}
