"""What stepwell raises and warns. Every message names the cause and the way out."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class StepwellError(Exception):
    """The base of every error that stepwell raises."""


class OptimizerError(StepwellError, ValueError, RuntimeError):
    """An option, parameter or state dict that an optimizer cannot take. Nothing was changed.

    torch's optimizers raise `ValueError` or `RuntimeError` here, so it is both.
    """


class RecipeError(StepwellError):
    """A recipe that cannot be read, or that does not fit the model."""


class CheckpointError(StepwellError):
    """A checkpoint that cannot be written, or that cannot be trusted or loaded."""


class TrainingError(StepwellError):
    """A run that cannot go on, or a training loop that would give a wrong update."""


class StepwellWarning(UserWarning):
    """The run goes on, but not quite as asked."""


def warn(message: str) -> None:
    """Issue a `StepwellWarning` from the line of the user's code that led to it."""
    frame: FrameType | None = sys._getframe()
    level = 1
    passed = "stepwell", "torch", "contextlib"
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in passed:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StepwellWarning, stacklevel=level)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or else all of them."""
    options = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), options, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {listing(options, most=16)}"


def listing(items: Iterable[str], most: int = 4) -> str:
    """The first few `items`, and how many more there are."""
    everything = list(items)
    shown = ", ".join(everything[:most])
    return shown if len(everything) <= most else f"{shown} and {len(everything) - most} more"
