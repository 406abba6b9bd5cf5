"""`trainer_state.json`: a run's progress and log, as transformers reads them."""

import json
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from stepwell.checkpoint.format import limits
from stepwell.checkpoint.format.manifest import DamagedError, load_json
from stepwell.checkpoint.retention import Best, Metrics
from stepwell.checkpoint.stores.paths import Location
from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper

NAME = "trainer_state.json"


class History:
    def __init__(self, best: Best | None) -> None:
        self._best = best
        self.log: list[dict[str, Any]] = []
        self._best_so_far: dict[int, Metrics] = {}

    def add(self, step: int, metrics: Metrics) -> None:
        if self.log and self.log[-1].get("step") == step:
            self.log[-1] = {**self.log[-1], **metrics, "step": step}
        elif metrics:
            self.log.append({**metrics, "step": step})

    def to_bytes(self, step: int, metrics: Metrics, stepper: Stepper | None) -> bytes:
        """The best checkpoint is named from the run's folder, so that this can be moved."""
        self.add(step, metrics)
        state: dict[str, Any] = {"global_step": step, "log_history": self.log}
        if stepper is not None:
            state |= {"epoch": stepper.epoch or 0, "num_input_tokens_seen": stepper.tokens_seen}
            state["max_steps"] = stepper.recipe.schedule.total_steps or 0
        candidates = {**self._best_so_far, step: metrics}
        if self._best is not None and (ranked := self._best.among(candidates)):
            self._best_so_far = {ranked[0]: candidates[ranked[0]]}
            state["best_metric"] = candidates[ranked[0]][self._best.metric]
            state["best_global_step"] = ranked[0]
            state["best_model_checkpoint"] = f"checkpoint-{ranked[0]}"
        return (json.dumps(state, indent=1) + "\n").encode()

    def restore(self, state: Mapping[str, Any], *, same_run: bool) -> None:
        self.log, self._best_so_far = list(state.get("log_history") or ()), {}
        if same_run and self._best is not None and (step := state.get("best_global_step")):
            self._best_so_far = {step: {self._best.metric: state.get("best_metric")}}


def read_json(path: Location) -> dict[str, Any]:
    """Empty if there is no such file."""
    limit = limits.STATE_BYTES if path.name == NAME else limits.INDEX_BYTES
    data = load_json(path, limit) if path.exists() else {}
    if not isinstance(data, dict):
        raise DamagedError(f"{path} holds no JSON object")
    return data


def as_numbers(metrics: Mapping[str, SupportsFloat | None]) -> Metrics:
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(value, SupportsFloat | None):
            raise CheckpointError(f"the metric {name!r} is {value!r}; give a number")
        numbers[str(name)] = None if value is None or not math.isfinite(value) else float(value)
    return numbers
