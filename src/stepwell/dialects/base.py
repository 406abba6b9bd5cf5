"""What the dialects share."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from string import digits
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from stepwell.errors import RecipeError, warn
from stepwell.recipe.arguments import parse_arguments
from stepwell.recipe.fields import UnknownKeyError

Data = dict[str, Any]

Arguments = Annotated[Data, BeforeValidator(parse_arguments)]

_NO_DIGITS = str.maketrans("", "", digits)


@dataclass
class Context:
    """What a translation needs beyond the dialect's own keys, and what it has to tell the user."""

    total_steps: int | None = None
    """The caller's, which beats the source's."""
    root: Mapping[str, Any] = field(default_factory=dict)
    """The whole config."""
    parent: Mapping[str, Any] = field(default_factory=dict)
    """The section around the block."""
    folder: Path | None = None
    host: Data | None = None
    """The trainer's config, for one of DeepSpeed's."""
    overrides: Data = field(default_factory=dict)
    """Those in native keys. They are applied after the translation."""
    notes: list[str] = field(default_factory=list)

    def length(self, *stated: int | None) -> int | None:
        """The run's length. Frameworks write -1, 0 or null for one that is not known yet."""
        return self.total_steps or next((steps for steps in stated if steps and steps > 0), None)

    def deprecated(self, old: str, new: str) -> None:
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

    def unused(self, context: Context, keys: Iterable[str], reason: str) -> None:
        """Note each of `keys` that is not at its default."""
        values, fields = dict(self), type(self).model_fields
        for key in keys:
            if values[key] != fields[key].get_default(call_default_factory=True):
                context.notes.append(f"{key} has no effect {reason}")


class Dialect(Keys):
    dialect: ClassVar[str]

    @classmethod
    @abstractmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        """Whether `block` is in this dialect, given that it is in none that is tried earlier."""

    @classmethod
    def prepared(cls, block: Data) -> Data:
        """The part of `block` that holds this class's keys."""
        return block

    @abstractmethod
    def translate(self, context: Context) -> Data: ...


def misspelling(key: str, known: Collection[str]) -> str | None:
    """The known key that `key` is a slip for. `adam_beta3` is no slip for `adam_beta2`."""
    word = key.lower().replace("-", "_")
    if word in known:
        return word
    near = get_close_matches(word, known, cutoff=0.86)
    near += [other for other in known if sorted(other) == sorted(word)]
    for other in near:
        numbered = word != word.translate(_NO_DIGITS) == other.translate(_NO_DIGITS)
        if abs(len(other) - len(word)) <= 2 and not numbered:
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
    """A native `schedule` section. What is as by default is left out, so it follows overrides."""
    if more.get("decay_start") == warmup and name != "wsd":
        del more["decay_start"]
    left = None if total is None else total - more.get("decay_start", warmup)
    if more.get("decay_steps") == left and name not in ("wsd", "inverse_sqrt"):
        more.pop("decay_steps", None)
    if total is not None and warmup > total:
        more["allow_long_warmup"] = True
    settings = {"name": name, "total_steps": total, "warmup_steps": warmup, **more}
    return {key: value for key, value in settings.items() if value is not None}
