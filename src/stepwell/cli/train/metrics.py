"""`metrics.jsonl`: a line for each step, and none twice however often the run is resumed."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

from stepwell import StepwellError

Log = Callable[[Mapping[str, Any], bool], None]


class MetricsLog:
    def __init__(self, path: Path, step: int) -> None:
        """Open the log of a run that goes on from `step`, dropping the lines after that."""
        self._path = path
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                end = 0
                for number, line in enumerate(file, 1):
                    if not line.endswith(b"\n") or self._step_of(line, number) > step:
                        break
                    end += len(line)
                file.truncate(end)

    def write(self, row: Mapping[str, Any]) -> None:
        with self._errors(), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(as_json(row)) + "\n")

    def flush(self) -> None:
        """Call before a save, so that no checkpoint is ahead of the log."""
        with self._errors(), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _step_of(self, line: bytes, number: int) -> float:
        if b"\0" in line:  # a block that a power cut left unwritten, which is after the last flush
            return math.inf
        try:
            step, _ = itemgetter("step", "tokens_per_second")(json.loads(line))
            return int(step)
        except (ValueError, KeyError, TypeError):
            raise StepwellError(
                f"{self._path}, line {number}: stepwell did not write this; move the file away, "
                "or choose another --out"
            ) from None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise StepwellError(
                f"cannot write {self._path}: {cause.strerror}. Earlier checkpoints are whole; "
                "make room or choose another --out, and run again"
            ) from cause


@contextmanager
def logging_to(folder: Path, step: int, *, tensorboard: bool) -> Iterator[Log]:
    """Gives a function to call with each step's row, and whether a save follows."""
    log = MetricsLog(folder / "metrics.jsonl", step)
    with ExitStack() as stack:
        board = None
        if tensorboard:
            from torch.utils.tensorboard.writer import SummaryWriter

            board = stack.enter_context(
                SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
            )

        def write(row: Mapping[str, Any], saving: bool) -> None:
            log.write(row)
            for key, value in row.items():
                if board is not None and value is not None and key != "step":
                    board.add_scalar(key, value, row["step"])
            if saving:
                log.flush()
            if saving and board is not None:
                board.flush()

        yield write


def as_json(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
