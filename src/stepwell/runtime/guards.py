"""What keeps a run from bad steps: the limit for spikes, and the count of skips that stops it."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import TrainingError, warn
from stepwell.kernels.decision import Slot
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.options import Extras, GuardOptions
from stepwell.runtime.result import HostCopy, Squares, StepResult

REMEMBERED = 64
"""How many skipped steps are kept, each with its culprit."""

_MAX_LAG = 8
_FEWEST_NORMS = 8
_LEAST_SPREAD = 0.1  # a very steady history must not make every wobble a spike


class Guards:
    """Counts each step once its result has reached the host. On the CPU that is at once.

    An overflow at a loss scale that can still back off is counted as skipped, and is no trouble.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.steps: int = state.get("steps", 0)
        self._skipped: int = state.get("skipped_steps", 0)
        self._in_a_row: int = state.get("skipped_in_a_row", 0)
        self._recent: deque[Any] = deque(state.get("recent_skips", ()), maxlen=REMEMBERED)
        norms = state.get("log_norms")
        self._log_norms = None if norms is None else torch.as_tensor(norms, dtype=torch.float32)
        self.has_seen_non_finite = False
        self._unread: deque[tuple[StepResult, GuardOptions, Controls]] = deque()
        self._baseline: tuple[Squares, float] | None = None
        self._replays: tuple[Tensor, GuardOptions] | None = None
        """A CUDA graph's steps, its skips, and the latest run of those, counted on the device."""

    @property
    def skipped_steps(self) -> int:
        self._read_all()
        return self._skipped

    @property
    def recent_skips(self) -> dict[int, str | None]:
        self._read_all()
        return dict(self._recent)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, from which the constructor goes on."""
        self._read_all()
        norms = None if self._log_norms is None else self._log_norms.tolist()
        return {
            "steps": self.steps,
            "skipped_steps": self._skipped,
            "skipped_in_a_row": self._in_a_row,
            "recent_skips": list(map(list, self._recent)),
            "log_norms": norms and [norm for norm in norms if math.isfinite(norm)],
        }

    def spike_limit(self, options: GuardOptions, device: torch.device) -> Tensor:
        """The gradient norm from which the next step is a spike."""
        history, window = self._log_norms, options.spike_window
        if history is None or len(history) != window or history.device != device:
            empty = torch.full((window,), math.nan, dtype=torch.float32, device=device)
            known = [] if history is None else [history.to(device)]
            history = self._log_norms = torch.cat([empty, *known])[-window:]
        mean = history.nanmean()
        spread = (history - mean).square().nanmean().sqrt().clamp(min=_LEAST_SPREAD)
        enough = history.isfinite().sum() >= min(_FEWEST_NORMS, window)
        return (mean + (options.spike_sigmas or 0) * spread).exp().where(enough, math.inf)

    def note_norm(self, decision: Tensor) -> None:
        """Spikes enter the history too, so a norm that stays high is accepted after a few steps."""
        history = self._log_norms
        assert history is not None
        latest = decision[Slot.NORM].log().to(history).reshape(1)
        history.copy_(torch.cat([history[1:], latest]).where(latest.isfinite(), history))

    def add(
        self, decision: Tensor, squares: Squares | None, options: GuardOptions, controls: Controls
    ) -> StepResult:
        """Take a step that has just been queued on the device."""
        self.steps += 1
        result = StepResult(self.steps, decision, HostCopy(decision), squares, self._baseline)
        self._unread.append((result, options, controls))
        return result

    def add_replay(
        self, captured: StepResult, options: GuardOptions, controls: Controls
    ) -> StepResult:
        """Take a step that a CUDA graph has just replayed."""
        squares = captured._squares
        squares = squares and replace(squares, table=squares.table.snapshot())
        return self.add(captured.decision, squares, options, controls)

    def prepare_for_replays(self, options: GuardOptions, device: torch.device) -> None:
        """A tensor that is made during a capture would be made afresh by each replay."""
        if self._replays is None:
            self._replays = torch.zeros(3, dtype=torch.int64, device=device), options

    def count_replays(self, decision: Tensor, controls: Controls) -> None:
        """For a graph that replays with no word to the optimizer. The host reads the counts."""
        assert self._replays is not None
        steps, skips, in_a_row = self._replays[0].unbind()
        is_finite = decision[Slot.NORM].isfinite()
        steps.add_(1)
        skips.add_(decision[Slot.SKIP] != 0)
        in_a_row.add_(decision[Slot.LOSS_SCALE] <= controls.min_loss_scale).mul_(~is_finite)

    def check(self, most_unread: int = _MAX_LAG) -> None:
        """Count the results that have arrived, and raise if too many in a row were skipped."""
        unread = self._unread
        while unread and (len(unread) > most_unread or unread[0][0].ready):
            result, options, controls = unread.popleft()
            if not result.skipped:
                self._in_a_row = 0
                if result._squares is not None:
                    self._baseline = result._squares, result.loss_scale
                continue
            self._skipped += 1
            self.has_seen_non_finite |= not result.spike
            if result.spike:
                self._in_a_row = 0
                self._recent.append((result.step, result.culprit))
            elif not result.loss_scale > controls.min_loss_scale:
                self._in_a_row += 1
                self._recent.append((result.step, culprit := result.culprit))
                whose = "a gradient" if culprit is None else f"the gradient of {culprit}"
                self._stop_if_stuck(options, result.step, whose)
                if not controls.driven:
                    is_partial = isinstance(options, Extras) and options.gradient_release
                    what = "a parameter's update" if is_partial else "a step"
                    warn(f"skipped {what}: {whose} is not finite")

    def _read_all(self) -> None:
        self.check(most_unread=0)
        if self._replays is not None:
            counts, options = self._replays
            steps, skips, in_a_row = counts.tolist()
            counts.zero_()
            self.steps, self._skipped = self.steps + steps, self._skipped + skips
            self._in_a_row = in_a_row + self._in_a_row * (skips == steps)
            if in_a_row:
                self._stop_if_stuck(options, self.steps, "a gradient")

    def _stop_if_stuck(self, options: GuardOptions, step: int, whose: str) -> None:
        if options.max_skips is not None and self._in_a_row >= options.max_skips:
            raise TrainingError(
                f"{self._in_a_row} steps in a row were skipped, up to step {step}, where {whose} "
                "was not finite; check the data, lower the rate, or raise max_skips (in a recipe, "
                "skip.max_consecutive)"
            )
