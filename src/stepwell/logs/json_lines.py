"""`metrics.jsonl`: a line for each step, and none twice however often the run is resumed."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stepwell import migrations
from stepwell.errors import StepwellError
from stepwell.logs.paths import OptionalPath, local_path, writing
from stepwell.logs.protocol import LogEvent, Logger, Row

NAME = "metrics.jsonl"


class JSONLinesLogger(Logger):
    """Writes a JSON object for each step. NaN and infinity become null.

    Saves, resumes and roll-backs go to a second file, such as `metrics.events.jsonl`, so that a
    run has the same rows whether or not it was killed. Rows that a resume or a roll-back leaves
    behind move to a third, such as `metrics.abandoned.jsonl`.

    Args:
        path: By default, `metrics.jsonl` in the run's folder.
    """

    _path: Path

    def __init__(self, path: OptionalPath = None) -> None:
        self._given = path

    def start(self, root: str, step: int) -> None:
        self._path = path = local_path(self._given, root, NAME)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            last = step or -1  # a new run keeps nothing
            _cut(path, last, is_ours=events_beside(path).exists(), keeps=True)
            _cut(events_beside(path), last, is_ours=True)

    def write(self, step: int, row: Row) -> None:
        _append(self._path, {"step": step, **row})

    def mark(self, event: LogEvent) -> None:
        _append(events_beside(self._path), asdict(event))

    def flush(self) -> None:
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        """No file stays open."""


def events_beside(path: Path) -> Path:
    return path.with_suffix(".events.jsonl")


def parsed(text: str, path: object) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and its object. A live run may be writing the last line."""
    *lines, last = text.split("\n")
    for number, line in enumerate([*lines, last], 1):
        if (row := _row(line)) is not None:
            yield number, row
        elif line.strip() and number <= len(lines):
            raise StepwellError(
                f"{path}, line {number}: this is no step's metrics; each line must be a JSON "
                'object with a "step"'
            )


def _row(line: str | bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return {**row, "step": int(row["step"])}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _cut(path: Path, step: int, *, is_ours: bool, keeps: bool = False) -> None:
    """Drop the lines after `step`. `is_ours` says whether an events file vouches for the log."""
    with path.open("a+b") as file:
        file.seek(0)
        end = 0
        for number, line in enumerate(file, 1):
            # A kill tears the last line, and a power cut leaves zeros after the last flush.
            if b"\0" in line or (not line.endswith(b"\n") and (is_ours or end)):
                break
            if (row := _row(line)) is None or not (is_ours or migrations.is_log_row(row)):
                raise StepwellError(
                    f"{path}, line {number}: stepwell did not write this; move the file away, or "
                    "choose another path"
                )
            if row["step"] > step:
                break
            end += len(line)
        file.seek(end)
        if keeps and (rest := [line for line in file if line.endswith(b"\n") and _row(line)]):
            with path.with_suffix(".abandoned.jsonl").open("ab") as abandoned:
                abandoned.writelines(rest)
                abandoned.flush()
                os.fsync(abandoned.fileno())
        file.truncate(end)


def _append(path: Path, row: Mapping[str, Any]) -> None:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")
