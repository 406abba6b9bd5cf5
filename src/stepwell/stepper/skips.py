"""Stopping a run that only skips."""

from collections.abc import Callable, Mapping

from torch import Tensor

from stepwell.errors import TrainingError
from stepwell.kernels.decision import Slot
from stepwell.runtime.outcome import Outcome


class SkipsInARow:
    """An overflow at a loss scale that can still back off does not count towards `limit`."""

    def __init__(
        self,
        limit: int | None,
        backs_off_from: Callable[[float], bool],
        names: Callable[[], Mapping[Tensor, str]],
    ) -> None:
        self._limit, self._backs_off_from, self._names = limit, backs_off_from, names
        self.count = 0

    def note(self, step: int, outcome: Outcome) -> None:
        if not outcome.skipped or outcome.spike:
            self.count = 0
        elif not self._backs_off_from(outcome[Slot.LOSS_SCALE]):
            self.count += 1
            if self._limit is not None and self.count >= self._limit:
                raise TrainingError(
                    f"{self.count} steps in a row were skipped, up to step {step}, where "
                    f"{self._whose(outcome.culprit)} was not finite (loss {outcome[Slot.LOSS]:g}); "
                    "check the data, lower the rate, or raise skip.max_consecutive"
                )

    def _whose(self, culprit: Tensor | None) -> str:
        if culprit is None:
            return "a gradient"
        unnamed = f"a parameter of shape {list(culprit.shape)}"
        return f"the gradient of {self._names().get(culprit, unnamed)}"
