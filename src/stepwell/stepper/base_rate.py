"""A recipe's base rate at each update, with the state that a plateau schedule needs."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe


class BaseRate:
    """Builds the recipe's curve once, since a step asks for its rate in a hot loop."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        schedule, peak = recipe.schedule, recipe.optimizer.lr
        self._curve, self._plateau = schedule.rates(peak), schedule.plateau()
        self._factor, self._floor = schedule.factor, schedule.floor(peak)

    def at(self, k: int) -> float:
        rate = self._curve(k)
        if self._plateau is None or not self._plateau.reductions:
            return rate
        return max(rate * self._factor**self._plateau.reductions, min(rate, self._floor))

    def observe(self, metric: SupportsFloat) -> None:
        if self._plateau is None:
            raise TrainingError("only a plateau schedule observes a metric; set schedule.name")
        self._plateau.observe(float(metric))

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._plateau is None else self._plateau.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if self._plateau is not None:
            self._plateau.load_state_dict(state)

    def __getstate__(self) -> tuple[Recipe, dict[str, Any] | None]:
        return self._recipe, self.state_dict()  # a curve is a closure, which does not pickle

    def __setstate__(self, state: tuple[Recipe, dict[str, Any] | None]) -> None:
        BaseRate.__init__(self, state[0])
        self.load_state_dict(state[1])
