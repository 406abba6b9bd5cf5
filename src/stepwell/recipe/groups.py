"""The `groups` section."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Fraction, Number, Section, UnknownKeyError
from stepwell.recipe.optimizers import ForeignConfig, OptimizerConfig

_PATTERN_SECONDS = 2


def _compiles(pattern: str) -> str:
    try:
        with time_limit(pattern):
            matches(pattern, "")
    except (re.error, OverflowError, RecursionError) as cause:
        raise ValueError(f"is no regular expression: {cause}") from None
    return pattern


class GroupConfig(Section):
    """The parameters whose names match, and the optimizer options that differ for them."""

    model_config = ConfigDict(extra="allow")

    match: Annotated[
        tuple[Annotated[str, AfterValidator(_compiles)], ...],
        BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
        Field(min_length=1),
    ]
    kind: Annotated[Literal["linear", "embedding", "head", "matrix", "vector"] | None, AnyCase] = (
        None
    )
    """Only the parameters of this kind, among those that match."""
    optional: bool = False
    """Whether a pattern may select nothing."""
    lr_scale: Number = 1.0
    layer_decay: Annotated[Fraction, Field(gt=0)] = 1.0
    """A further factor on the rate for each layer below the top."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def typed_for(self, optimizer: OptimizerConfig, index: int) -> "GroupConfig":
        """With its options checked and converted as the optimizer's own are."""
        if "lr" in self.options:
            raise ValueError(
                f"sets lr in entry {index}; give lr_scale, a factor on the schedule's rate"
            )
        shared = {"name", "backend", "gradient_release", "capturable"}
        known = [*GroupConfig.model_fields, *optimizer.options()]
        if isinstance(optimizer, ForeignConfig):  # whose class checks the names
            shared, known = {"name", "master_bits"}, list(self.options)
        if shared := shared & self.options.keys():
            raise ValueError(f"sets {min(shared)} in entry {index}; it belongs under optimizer")
        if unknown := [key for key in self.options if key not in known]:
            raise UnknownKeyError(f"{index}.{unknown[0]}", known)
        try:
            typed = optimizer.changed(**self.options).model_dump()
        except ValidationError as errors:
            raise GroupError(index, errors) from None
        return self.model_copy(update={key: typed[key] for key in self.options})


class GroupError(ValueError):
    """Errors in a group's optimizer options."""

    def __init__(self, index: int, errors: ValidationError) -> None:
        self.index, self.errors = index, errors


def matches(pattern: str, name: str) -> bool:
    """A shell pattern, or after "re:" a regular expression, for the whole name."""
    if pattern.startswith("re:"):
        return re.fullmatch(pattern[3:], name) is not None
    return fnmatchcase(name, pattern)


@contextmanager
def time_limit(pattern: str) -> Iterator[None]:
    """A regular expression can backtrack for years. Only a signal stops it, in the main thread."""

    def stop(*_: object) -> None:
        raise RecipeError(
            f"the pattern {pattern[:80]!r} takes over {_PATTERN_SECONDS} s to match; simplify it, "
            "and put no repeat inside another"
        )

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, stop)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
