"""Passing what a run logs to its history and to its loggers, without making training wait."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from operator import methodcaller
from typing import NamedTuple, SupportsFloat

from stepwell.errors import CheckpointError, warn
from stepwell.logs.history import History, as_numbers
from stepwell.logs.protocol import LogEvent, Logger, Row
from stepwell.runtime.result import StepResult
from stepwell.threads import is_done, start

Metrics = Mapping[str, SupportsFloat | None]
_MAX_LAG = 8
_PATIENCE = 3


class _Entry(NamedTuple):
    step: int
    metrics: Row | StepResult
    in_history: bool


class Journal:
    """Reports queue up until their figures have left the device. All of a step's make one row.

    Args:
        claim: Makes this process the folder's writer. No logger is started before that, so a run
            that is refused leaves the other run's log alone.
        is_ending: Whether the run has been told to end. A logger that then fails or hangs is left
            behind, so that the run can still save.
    """

    def __init__(
        self,
        history: History,
        loggers: Iterable[Logger],
        root: str,
        claim: Callable[[], object],
        is_ending: Callable[[], bool],
        *,
        rank: int,
    ) -> None:
        given = list(loggers) if isinstance(loggers, Iterable) else None
        if given is None or not all(isinstance(each, Logger) for each in given):
            raise CheckpointError(
                f"loggers={loggers!r}; give a list, such as [stepwell.JSONLinesLogger()]"
            )
        self.history, self._loggers = history, [] if rank else given
        self._root, self._claim, self._is_ending = root, claim, is_ending
        self.score: str | None = None
        self.scores: dict[int, float | None] = {}
        """By step, the logged values of the metric `score`, until they are taken."""
        self._entries: deque[_Entry] = deque()
        self._events: deque[LogEvent] = deque()
        self._row: dict[str, float | str | None] = {}
        self._step = 0
        """That of `_row`, or else the last that the loggers have."""
        self._is_started = False

    def add(self, step: int, metrics: Metrics | StepResult, *, in_history: bool) -> None:
        logged = metrics if isinstance(metrics, StepResult) else _as_row(metrics)
        self._entries.append(_Entry(int(step), logged, in_history))
        self.read(wait=False)

    def mark(self, event: LogEvent) -> None:
        """Any thread may call this. The loggers get it with the next row."""
        if self._loggers:
            self._events.append(event)

    def read(self, *, wait: bool) -> None:
        entries = self._entries
        while entries and (wait or len(entries) > _MAX_LAG or _is_ready(entries[0].metrics)):
            step, metrics, in_history = entries.popleft()
            row = metrics.to_dict() if isinstance(metrics, StepResult) else metrics
            numbers = as_numbers(row) if in_history or self.score in row else {}  # type: ignore[arg-type]
            if in_history:
                self.history.add(step, numbers)
            if self.score in numbers:
                self.scores[step] = numbers[self.score]
            if self._loggers and row:
                self._begin_row(step)
                self._row.update(row)
                self._row.update(_details(metrics) if isinstance(metrics, StepResult) else {})

    def flush(self) -> None:
        """Before a save, so that no checkpoint is ahead of the log."""
        self.read(wait=True)
        if self._loggers:
            self._begin_row(None)
            self._tell(lambda logger: logger.flush())

    def go_on_from(self, step: int) -> None:
        """After a resume or a roll-back. What was logged after `step` no longer counts."""
        self._is_started, self._step = False, step

    def close(self) -> None:
        with ExitStack() as closing:
            for each in self._loggers:
                closing.callback(self._tell, lambda logger: logger.close(), only=each)
            closing.callback(lambda: self.go_on_from(self._step))
            self.settle()

    def settle(self) -> None:
        """Hand over all that is waiting. A run that has logged nothing starts no logger."""
        self.read(wait=True)
        if self._is_started:
            self._begin_row(None)

    def _begin_row(self, step: int | None) -> None:
        if not self._is_started:
            self._claim()
            self._tell(lambda logger: logger.start(self._root, self._step))
            self._is_started = True
        if step != self._step and self._row:
            row, self._row = self._row, {}
            row.pop("step", None)
            self._tell(lambda logger: logger.write(self._step, row))
        while self._events:
            self._tell(methodcaller("mark", self._events.popleft()))
        self._step = self._step if step is None else step

    def _tell(self, call: Callable[[Logger], object], only: Logger | None = None) -> None:
        for logger in [each for each in self._loggers if only in (None, each)]:
            try:
                if not self._is_ending():
                    call(logger)
                elif is_done(job := start(partial(call, logger), daemon=True), _PATIENCE):
                    job.result()
                else:
                    raise TimeoutError(f"it did not answer in {_PATIENCE} seconds")
            except Exception as error:
                if not self._is_ending():
                    raise
                self._loggers = [each for each in self._loggers if each is not logger]
                warn(f"after SIGTERM, {type(logger).__name__} failed with {error!r}")


def _is_ready(metrics: Row | StepResult) -> bool:
    return not isinstance(metrics, StepResult) or metrics.ready


def _as_row(metrics: Metrics) -> Row:
    """Integers and booleans stay what they are, and so do NaN and infinity."""
    as_numbers(metrics)  # refuses what is no number
    return {
        str(key): value if isinstance(value, int | None) else float(value)
        for key, value in metrics.items()
    }


def _details(report: StepResult) -> Row:
    """Each parameter's norms, which are logged for the steps that are monitored or skipped."""
    if not report.monitored and report.culprit is None:
        return {}
    return {**({"culprit": report.culprit} if report.skipped else {}), **norms_in(report)}


def norms_in(report: StepResult) -> dict[str, float]:
    return {
        f"{kind}/{name}": norm
        for name, stats in report.parameters.items()
        for kind, norm in asdict(stats).items()
        if norm is not None
    }
