"""Reading back what a run has logged: stepwell's own files, or transformers' Trainer's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

from stepwell.checkpoint.discovery import listed, steadily
from stepwell.checkpoint.native import NativeReader, is_native
from stepwell.checkpoint.roll_back import COUNT
from stepwell.checkpoint.stores.base import COMMITTED
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.snapshot import unchanged
from stepwell.checkpoint.stores.urls import Address, StorageOptions, locate
from stepwell.errors import CheckpointError
from stepwell.logs import history, json_lines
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


def read_log(path: Address, *, storage_options: StorageOptions | None = None) -> RunLog:
    """What a run has logged so far.

    Args:
        path: A run's folder or URL, one checkpoint, a JSON Lines log, or a `trainer_state.json`.
            In a folder, `metrics.jsonl` comes first, and then the newest `trainer_state.json`.
        storage_options: obstore's options for a URL.
    """
    if not (location := locate(path, storage_options)).exists():
        raise CheckpointError(f"{location} does not exist; name a run's folder, or its log")
    log = steadily(lambda: _read(location))
    if not log.rows:
        raise CheckpointError(
            f"{location} has no logged steps yet; call checkpoints.log(step, report) in the loop, "
            "or set the Trainer's logging_steps"
        )
    return log


def _read(path: Location) -> RunLog:
    checkpoints = [] if path.is_file() else listed(path)
    steps = (COMMITTED.fullmatch(each.name) for each in checkpoints)
    saves = [LogEvent("save", int(match[1])) for match in steps if match]
    lines = path if path.is_file() else path / json_lines.NAME
    if isinstance(lines, Path) and lines.suffix != ".json" and lines.is_file():
        rows, events = _by_step(_lines(lines)), _events(json_lines.events_beside(lines))
    else:
        rows = max(map(_history, [path, *checkpoints[-1:]]), key=len)
        events = [LogEvent("roll_back", row["step"]) for row in rows if COUNT in row]
    return RunLog(rows, sorted(dict.fromkeys([*events, *saves]), key=lambda event: event.step))


def _lines(path: Path) -> Iterable[tuple[str, dict[str, Any]]]:
    numbered = json_lines.parsed(read_text(path, CheckpointError), path)
    return ((f"{path}, line {number}", row) for number, row in numbered)


def _events(path: Path) -> list[LogEvent]:
    rows = [row for _, row in _lines(path)] if path.is_file() else []
    known = (row for row in rows if row.get("kind") in _KINDS)
    return [LogEvent(row["kind"], row["step"], str(row.get("detail", ""))) for row in known]


def _history(path: Location) -> list[dict[str, Any]]:
    if path.is_file():
        log = history.read_json(path).get("log_history") if path.suffix == ".json" else None
    else:
        with unchanged(path):
            folder = NativeReader.at(path).folder if is_native(path) else path
            log = history.read_json(path := folder / history.NAME).get("log_history")
    rows = enumerate(log if isinstance(log, list) else (), 1)
    return _by_step(
        (f"{path}, row {number}", row)
        for number, row in rows
        if isinstance(row, dict) and isinstance(row.get("step"), int)
    )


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
