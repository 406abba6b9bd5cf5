"""`trainer_state.json`: a run's progress and log, as transformers reads them."""

import json
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from stepwell.errors import CheckpointError, warn

NAME = "trainer_state.json"
ARGUMENTS = "training_args.json"
"""Beside it, in a Trainer's checkpoint."""
ROLL_BACKS = "roll_backs"
"""The key for how many there have been. So the count is saved, and resumed."""
Numbers = dict[str, float | None]
_ROWS = 256
_AROUND = 1024
"""More than the rest of the file takes."""


class History:
    """The log is encoded as it grows, so a save's pause does not grow with it."""

    def __init__(self) -> None:
        self.log: list[dict[str, Any]] = []
        self._encoded: tuple[bytes, ...] = ()
        """The log's first rows, in blocks of `_ROWS`. The last row can still change."""

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        if self.log and self.log[-1].get("step") == step:
            self.log[-1] = {**self.log[-1], **metrics, "step": step}
        elif metrics:
            self.log.append({**metrics, "step": step})
            self._encode_full_blocks()

    def numbers_at(self, step: int) -> Numbers:
        """What was logged for `step`, if that is the latest."""
        row = self.log[-1] if self.log and self.log[-1].get("step") == step else {}
        return as_numbers({k: v for k, v in row.items() if k != "step" and type(v) in (int, float)})

    def rows(self, limit: int) -> list[bytes]:
        """In blocks, without as many of the oldest as it takes for a file of `limit` bytes."""
        rows = [*self._encoded, _rows(self.log[len(self._encoded) * _ROWS :]).removesuffix(b",")]
        excess, first = _AROUND + sum(map(len, rows)) - limit, 0
        while excess > 0 and first < len(rows):
            excess, first = excess - len(rows[first]), first + 1
        if first:
            warn(
                f"{NAME} would pass its limit of {limit:,} bytes, and leaves out the oldest rows; "
                "log with in_history=False, and to a JSONLinesLogger"
            )
        return rows[first:]

    def restore(self, rows: object) -> None:
        self.log = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
        self._encoded = ()
        self._encode_full_blocks()

    def _encode_full_blocks(self) -> None:
        if starts := range(len(self._encoded) * _ROWS, len(self.log) - _ROWS, _ROWS):
            self._encoded += tuple(_rows(self.log[start : start + _ROWS]) for start in starts)


def file_of(progress: Mapping[str, Any], rows: list[bytes]) -> list[bytes]:
    opening = json.dumps(progress, indent=1).removesuffix("\n}") + ',\n "log_history": ['
    return [opening.encode(), *rows, b"\n ]\n}\n"]


def _rows(rows: list[dict[str, Any]]) -> bytes:
    return "".join(f"\n  {json.dumps(row)}," for row in rows).encode()


def as_numbers(metrics: Mapping[str, SupportsFloat | None]) -> Numbers:
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(value, SupportsFloat | None):
            raise CheckpointError(f"the metric {name!r} is {value!r}; give a number")
        numbers[str(name)] = None if value is None or not math.isfinite(value) else float(value)
    return numbers
