"""Gradients that backward frees, and the engines and recipes that rule that out."""

from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe

CANNOT_ACCUMULATE = (
    "gradient_release updates during each backward, so it cannot accumulate; use one micro-batch "
    "a step, or turn gradient_release off"
)


def check_release(engine: Engine, recipe: Recipe) -> None:
    """When backward makes the update, nothing may need all the gradients first."""
    if engine.name != "local":
        raise TrainingError(
            f"gradient_release would update before {engine.name} has averaged the ranks' "
            "gradients; turn it off"
        )
    if problem := recipe.why_no_release():
        raise TrainingError(problem)
