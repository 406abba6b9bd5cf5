"""From the gradients' sizes to a decision: the factor that clips them, and whether to skip."""

import math
from array import array
from ctypes import c_double
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Slot(IntEnum):
    """A decision is a vector of floats on the device, with these in it."""

    NORM = 0
    PEAK = 1
    SKIP = 2
    FACTOR = 3
    """What to multiply the gradients by, to unscale them and clip them."""
    CULPRIT = 4
    """The row of a gradient that is not finite, if there is one."""
    LOSS = 5
    LOSS_SCALE = 6


class Limits(NamedTuple):
    """What a decision takes besides the gradients. The tensors hold one number each."""

    max_norm: float = math.inf
    loss_scale: Tensor | None = None
    spike_limit: Tensor | None = None
    """A gradient norm from this up skips the step."""
    loss: Tensor | None = None
    """Only carried along, so that one copy brings the whole report to the host."""

    def numbers(self) -> list[Tensor | float]:
        """The fields in order, with a neutral number for each None."""
        max_norm, scale, limit, loss = self
        return [
            max_norm,
            1.0 if scale is None else scale,
            math.inf if limit is None else limit,
            math.nan if loss is None else loss,
        ]


def decided(squares: Any, peak: Any, culprit: Any, limits: list[Any], one: Any) -> list[Any]:
    """Each `Slot`, from tensors or from a backend's stand-ins for them."""
    max_norm, scale, spike_limit, loss = limits
    norm = squares.sqrt() / scale
    clip = (max_norm / (norm + _CLIP_EPS)).clamp(max=1).where(max_norm < math.inf, one)
    skip = (one * 0).where(norm < spike_limit, one)
    return [norm, peak / scale, skip, clip / scale, culprit, loss, scale]


def decide_on_device(table: Tensor, limits: Limits) -> Tensor:
    """In plain torch, with no wait for the device."""
    squares, peaks = table.unbind(1)
    numbers = [
        each.to(table).reshape(()) if isinstance(each, Tensor) else table.new_full((), each)
        for each in limits.numbers()
    ]
    culprit = squares.argmax().to(table)  # NaN ranks highest
    return torch.stack(decided(squares.sum(), peaks.amax(), culprit, numbers, table.new_ones(())))


def decide_on_host(table: Tensor, limits: Limits) -> Tensor:
    """The same for a table on the CPU, where one torch operation costs more than all of this."""
    max_norm, scale, spike_limit, loss = map(float, limits.numbers())
    cells = (c_double * table.numel()).from_address(table.data_ptr())[:]
    squares, peaks, culprit = cells[::2], cells[1::2], 0
    try:
        total, peak = math.fsum(squares), max(peaks)
    except OverflowError:  # from fp64 gradients above 1e154
        total, peak = math.inf, max(peaks)
    if not math.isfinite(total):
        culprit, peak = int(table[:, 0].argmax()), float(table[:, 1].amax())  # NaN ranks highest
    scale = scale or math.nan  # a GradScaler's can underflow
    norm = math.sqrt(total) / scale
    clip = min(max_norm / (norm + _CLIP_EPS), 1.0) if max_norm < math.inf else 1.0
    numbers = norm, peak / scale, not norm < spike_limit, clip / scale, culprit, loss, scale
    return torch.frombuffer(array("d", numbers), dtype=torch.float64)
