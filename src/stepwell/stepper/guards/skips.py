"""The steps that were skipped for bad gradients, and stopping a run that only skips."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from stepwell.errors import TrainingError
from stepwell.stepper.report import StepReport

REMEMBERED = 64


class Skips:
    """An overflow at a loss scale that can still back off is no trouble, and is left out."""

    def __init__(self, limit: int | None, backs_off_from: Callable[[float], bool]) -> None:
        self._limit, self._backs_off_from = limit, backs_off_from
        self._in_a_row = 0
        self.recent: deque[tuple[int, str | None]] = deque(maxlen=REMEMBERED)
        """Each step, and its culprit."""

    def note(self, report: StepReport) -> None:
        if not report.skipped:
            self._in_a_row = 0
        elif report.spike or not self._backs_off_from(report.loss_scale):
            self.recent.append((report.step, culprit := report.culprit))
            self._in_a_row = 0 if report.spike else self._in_a_row + 1
            if self._limit is not None and self._in_a_row >= self._limit:
                whose = "a gradient" if culprit is None else f"the gradient of {culprit}"
                raise TrainingError(
                    f"{self._in_a_row} steps in a row were skipped, up to step {report.step}, "
                    f"where {whose} was not finite (loss {report.loss:g}); check the data, lower "
                    "the rate, or raise skip.max_consecutive"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_in_a_row": self._in_a_row, "recent_skips": list(map(list, self.recent))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_a_row = state["skipped_in_a_row"]
        self.recent = deque(map(tuple, state.get("recent_skips", ())), maxlen=REMEMBERED)
