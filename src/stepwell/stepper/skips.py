"""Counting skipped steps, and stopping a run that only skips."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stepwell.errors import TrainingError
from stepwell.runtime.backlog import Backlog
from stepwell.runtime.gradients import Outcome
from stepwell.stepper.report import StepReport


class Skips:
    def __init__(
        self,
        limit: int | None,
        backs_off_from: Callable[[float], bool],
        names: Callable[[], Mapping[Tensor, str]],
    ) -> None:
        """An overflow at a loss scale that can still back off does not count towards `limit`."""
        self._limit, self._backs_off_from, self._names = limit, backs_off_from, names
        self._backlog: Backlog[StepReport] = Backlog()
        self._total = self._in_a_row = 0

    @property
    def total(self) -> int:
        """Waits for the device."""
        self._count(wait=True)
        return self._total

    def add(self, outcome: Outcome, report: StepReport) -> None:
        self._backlog.add(outcome, report)
        self._count(wait=False)

    def state_dict(self) -> dict[str, int]:
        return {"skipped_steps": self.total, "skipped_in_a_row": self._in_a_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._total, self._in_a_row = state["skipped_steps"], state["skipped_in_a_row"]
        self._backlog = Backlog()

    def _count(self, *, wait: bool) -> None:
        for outcome, report in self._backlog.take(wait=wait):
            self._total += outcome.skipped
            if outcome.spike or not outcome.skipped:
                self._in_a_row = 0
            elif not self._backs_off_from(report.loss_scale):
                self._in_a_row += 1
                if self._limit is not None and self._in_a_row >= self._limit:
                    raise TrainingError(
                        f"{self._in_a_row} steps in a row were skipped, up to step {report.step}, "
                        f"where {self._whose(outcome.culprit)} was not finite (loss "
                        f"{report.loss:g}); check the data, lower the rate, or raise "
                        "skip.max_consecutive"
                    )

    def _whose(self, culprit: Tensor | None) -> str:
        if culprit is None:
            return "a gradient"
        unnamed = f"a parameter of shape {list(culprit.shape)}"
        return f"the gradient of {self._names().get(culprit, unnamed)}"
