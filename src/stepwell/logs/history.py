"""`trainer_state.json`: a run's progress and log, as transformers reads them."""

import json
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from stepwell.checkpoint.format import limits
from stepwell.checkpoint.retention import Best, Metrics
from stepwell.checkpoint.stores.manifest import DamagedError, load_json
from stepwell.checkpoint.stores.paths import Location
from stepwell.errors import CheckpointError
from stepwell.stepper.stepper import Stepper

NAME = "trainer_state.json"
_ROWS = 256


class History:
    """The log is encoded as it grows, so a save's pause does not grow with it."""

    def __init__(self, best: Best | None) -> None:
        self._best = best
        self.log: list[dict[str, Any]] = []
        self._encoded: tuple[bytes, ...] = ()
        """The log's first rows, in blocks of `_ROWS`. The last row can still change."""
        self._best_so_far: dict[int, Metrics] = {}

    def add(self, step: int, metrics: Metrics) -> None:
        if self.log and self.log[-1].get("step") == step:
            self.log[-1] = {**self.log[-1], **metrics, "step": step}
        elif metrics:
            self.log.append({**metrics, "step": step})
            self._encode_full_blocks()

    def blocks(self, step: int, metrics: Metrics, stepper: Stepper | None) -> list[bytes]:
        """The file. The best checkpoint is named from the run's folder, so that can be moved."""
        self.add(step, metrics)
        state: dict[str, Any] = {"global_step": step}
        if stepper is not None:
            state |= {"epoch": stepper.epoch or 0, "num_input_tokens_seen": stepper.tokens_seen}
            state["max_steps"] = stepper.recipe.schedule.total_steps or 0
        candidates = {**self._best_so_far, step: metrics}
        if self._best is not None and (ranked := self._best.among(candidates)):
            self._best_so_far = {ranked[0]: candidates[ranked[0]]}
            state["best_metric"] = candidates[ranked[0]][self._best.metric]
            state["best_global_step"] = ranked[0]
            state["best_model_checkpoint"] = f"checkpoint-{ranked[0]}"
        opening = json.dumps(state, indent=1).removesuffix("\n}") + ',\n "log_history": ['
        rest = _rows(self.log[len(self._encoded) * _ROWS :]).removesuffix(b",")
        return [opening.encode(), *self._encoded, rest + b"\n ]\n}\n"]

    def restore(self, state: Mapping[str, Any], *, same_run: bool) -> None:
        self._encoded, self._best_so_far = (), {}
        self.log = [row for row in state.get("log_history") or () if isinstance(row, dict)]
        self._encode_full_blocks()
        if same_run and self._best is not None and (step := state.get("best_global_step")):
            self._best_so_far = {step: {self._best.metric: state.get("best_metric")}}

    def _encode_full_blocks(self) -> None:
        if starts := range(len(self._encoded) * _ROWS, len(self.log) - _ROWS, _ROWS):
            self._encoded += tuple(_rows(self.log[start : start + _ROWS]) for start in starts)


def _rows(rows: list[dict[str, Any]]) -> bytes:
    return "".join(f"\n  {json.dumps(row)}," for row in rows).encode()


def read_json(path: Location) -> dict[str, Any]:
    """Empty if there is no such file."""
    limit = limits.STATE_BYTES if path.name == NAME else limits.INDEX_BYTES
    data = load_json(path, limit) if path.is_file() else {}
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
