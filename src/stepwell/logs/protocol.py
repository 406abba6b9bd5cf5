"""What `Checkpoints` asks of a logger."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

Row = Mapping[str, float | str | None]
"""One step's metrics. The norms of a parameter have keys such as `grad_norm/lm_head.weight`."""


@dataclass(frozen=True)
class LogEvent:
    """Something that happened to a run between two steps."""

    kind: Literal["save", "resume", "roll_back"]
    step: int
    """The step that was saved, or that the run went on from."""
    detail: str = ""


@runtime_checkable
class Logger(Protocol):
    """Takes a run's metrics. Give loggers to `Checkpoints`, which calls them on rank 0 only."""

    def start(self, root: str, step: int) -> None:
        """The run in the folder or URL `root` goes on from `step`; forget any later rows.

        This comes before the first row, and again after each resume or roll-back.
        """

    def write(self, step: int, row: Row) -> None:
        """Take one step's metrics."""

    def mark(self, event: LogEvent) -> None:
        """Take a save, a resume or a roll-back."""

    def flush(self) -> None:
        """A save follows, so make the rows so far outlast a kill."""

    def close(self) -> None:
        """The run has stopped. `start` may follow."""
