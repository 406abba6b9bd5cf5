"""The recent history of the gradient norm, and the limit above which a norm is a spike."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_FEWEST = 8
_LEAST_SPREAD = 0.1  # a very steady history must not make every wobble a spike


class SpikeGuard:
    """Works on the logarithm of the norm, in place on the device.

    Spikes enter the history too, so a norm that stays high is accepted after a few steps.
    """

    def __init__(self, sigmas: float, window: int, device: torch.device) -> None:
        self._sigmas = sigmas
        self._history = torch.full((window,), math.nan, dtype=torch.float32, device=device)

    @property
    def limit(self) -> Tensor:
        mean = self._history.nanmean()
        spread = (self._history - mean).square().nanmean().sqrt().clamp(min=_LEAST_SPREAD)
        enough = self._history.isfinite().sum() >= min(_FEWEST, len(self._history))
        return (mean + self._sigmas * spread).exp().where(enough, math.inf)

    def update(self, norm: Tensor) -> None:
        """A norm that is zero or not finite is left out."""
        latest = norm.log().to(self._history).reshape(1)
        shifted = torch.cat([self._history[1:], latest])
        self._history.copy_(shifted.where(latest.isfinite(), self._history))

    def state_dict(self) -> dict[str, Any]:
        return {"log_norms": self._history.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The window may have another length now."""
        empty = torch.full_like(self._history, math.nan)
        self._history.copy_(torch.cat([empty, state["log_norms"].to(empty)])[-len(empty) :])
