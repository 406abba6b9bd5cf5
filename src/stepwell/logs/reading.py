"""Reading back what a run has logged: stepwell's own files, or transformers' Trainer's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

from stepwell.errors import CheckpointError
from stepwell.logs import json_lines
from stepwell.logs.history import ROLL_BACKS
from stepwell.logs.protocol import LogEvent
from stepwell.text import read_text

_NUMBERS = "loss", "eval_loss", "lr", "grad_norm"
_KINDS = get_args(get_type_hints(LogEvent)["kind"])


@dataclass(frozen=True)
class RunLog:
    rows: list[dict[str, Any]]
    """One for each step that has metrics, in order. The Trainer's `learning_rate` is `lr` here."""
    events: list[LogEvent]
    """Without a `JSONLinesLogger`, these are the roll-backs and the checkpoints that are kept."""


def from_lines(path: Path, saves: Iterable[LogEvent]) -> RunLog:
    """A `JSONLinesLogger`'s file, and the events beside it."""
    return _log(_by_step(_lines(path)), [*_events(json_lines.events_beside(path)), *saves])


def from_history(log: object, path: object, saves: Iterable[LogEvent]) -> RunLog:
    """The "log_history" of the `trainer_state.json` at `path`."""
    rows = _by_step(
        (f"{path}, row {number}", row)
        for number, row in enumerate(log if isinstance(log, list) else (), 1)
        if isinstance(row, dict) and isinstance(row.get("step"), int)
    )
    roll_backs = [LogEvent("roll_back", row["step"]) for row in rows if ROLL_BACKS in row]
    return _log(rows, [*roll_backs, *saves])


def _log(rows: list[dict[str, Any]], events: Iterable[LogEvent]) -> RunLog:
    return RunLog(rows, sorted(dict.fromkeys(events), key=lambda event: event.step))


def _lines(path: Path) -> Iterable[tuple[str, dict[str, Any]]]:
    numbered = json_lines.parsed(read_text(path, CheckpointError), path)
    return ((f"{path}, line {number}", row) for number, row in numbered)


def _events(path: Path) -> list[LogEvent]:
    rows = [row for _, row in _lines(path)] if path.is_file() else []
    known = (row for row in rows if row.get("kind") in _KINDS)
    return [LogEvent(row["kind"], row["step"], str(row.get("detail", ""))) for row in known]


def _by_step(rows: Iterable[tuple[str, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Each of `rows` comes with its place, for a message. A later one adds to an earlier one."""
    merged: dict[int, dict[str, Any]] = {}
    for place, row in rows:
        own = {"lr" if key == "learning_rate" else key: value for key, value in row.items()}
        for key, value in own.items():
            if (key in _NUMBERS or key.startswith("grad_norm/")) and value is not None:
                try:
                    own[key] = float(value)
                except (TypeError, ValueError, OverflowError):
                    raise CheckpointError(
                        f"{place}: this is no step's metrics, as {key} is {value!r:.40}; give a "
                        "number"
                    ) from None
        merged.setdefault(row["step"], {}).update(own)
    return [merged[step] for step in sorted(merged)]
