"""The small kernels: each tensor's totals, the step's decision, and each tensor's coefficients."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from stepwell.kernels.decision import Slot, decided
from stepwell.kernels.gpu.tiles import Source, Tile, constant
from stepwell.kernels.graph import Leaf
from stepwell.kernels.program import Pass
from stepwell.precision.rounding import step_keys

ROWS = 128
"""The tensors for which one program works out the coefficients."""

_SUM_ROWS = """\
sums = tl.zeros((1024,), tl.float64)
second_sums = tl.zeros((1024,), tl.float64)
peaks = tl.zeros((1024,), tl.int64)
culprits = tl.full((1024,), 2147483647, tl.int32)
while start < stop:
    rows = start + tl.arange(0, 1024)
    squares = tl.load(sizes + 2 * rows, mask=rows < stop, other=0.0)
    seconds = tl.load(sizes + 2 * rows + 1, mask=rows < stop, other=0.0)
    sums += squares
    second_sums += seconds
    peaks = tl.maximum(peaks, seconds.to(tl.int64, bitcast=True) & 9223372036854775807)
    culprits = tl.where(squares < float("inf"), culprits, tl.minimum(culprits, rows.to(tl.int32)))
    start += 1024
total = tl.sum(sums)
peak = tl.max(peaks).to(tl.float64, bitcast=True)"""
"""Reduces rows `start` to `stop` of `sizes`, in a fixed order. As bits, NaN ranks highest."""


@cache
def totals_kernel(*, two_sums: bool = False) -> Any:
    """A program for each tensor adds up what the programs of its tiles have left in `sizes`.

    The second column is a largest magnitude, or with `two_sums` a sum like the first.
    """
    source = Source()
    source.line("tensor = tl.program_id(0).to(tl.int64)")
    source.line("start = tl.load(geometry + 4 * tensor)")
    source.line("stop = start + tl.load(geometry + 4 * tensor + 1)")
    source.line(_SUM_ROWS)
    source.line("tl.store(totals + 2 * tensor, total)")
    source.line(
        f"tl.store(totals + 2 * tensor + 1, {'tl.sum(second_sums)' if two_sums else 'peak'})"
    )
    return source.compiled("totals", ["geometry", "sizes", "totals"])


@cache
def decision_kernel(are_tensors: Sequence[bool]) -> Any:
    """Its last arguments are the fields of `Limits`, each a tensor or a float as said here."""
    source = Source()
    source.line("start = stop * 0")
    source.line(_SUM_ROWS)
    names = [f"limit{index}" for index in range(len(are_tensors))]
    limits = [
        _number(source, f"tl.load({name}).to(tl.float64)" if is_tensor else name)
        for name, is_tensor in zip(names, are_tensors, strict=True)
    ]
    culprit = source.name("tl.min(culprits)")
    found = "total", "peak", f"tl.where({culprit} < stop, {culprit}, 0).to(tl.float64)"
    squares, peak, row = (_number(source, each) for each in found)
    numbers = decided(squares, peak, row, limits, constant(source, 1, torch.float64))
    for slot, number in zip(Slot, numbers, strict=True):
        source.line(f"tl.store(decision + tl.full((1, 1), {slot.value}, tl.int32), {number})")
    floats = [name for name, is_tensor in zip(names, are_tensors, strict=True) if not is_tensor]
    return source.compiled("decision", ["sizes", "stop", "decision", *names], floats)


@cache
def coefficients_kernel(job: Pass) -> Any:
    """For each tensor: its row of `coefficients`, its noise's key, and its gradient's address.

    The address in `targets` is 0 if the pass is to leave the tensor alone. The last arguments are
    the pass's inputs and its numbers.
    """
    source = Source()
    source.line(f"rows = tl.program_id(0) * {ROWS} + tl.arange(0, {ROWS})[:, None]")
    source.line("live = rows < count")

    def loaded(pointers: str, dtype: torch.dtype) -> Tile:
        return source.tile(f"tl.load({pointers}, mask=live, other=0)", dtype)

    count = loaded("steps + rows", torch.float32)
    step = count.to(torch.float64) + 1

    def leaf(kind: Leaf, key: Any) -> Tile:
        match kind:
            case Leaf.CONSTANT:
                return constant(source, key, torch.float64)
            case Leaf.NUMBER:
                return _number(source, f"number{key}")
            case Leaf.INPUT:
                dtype, per_parameter = job.inputs[key]
                return loaded(f"input{key} + rows * {int(per_parameter)}", dtype).to(torch.float64)
            case Leaf.FACTOR:
                return _number(source, f"tl.load(decision + {Slot.FACTOR.value})")
            case Leaf.PEAK:
                return loaded("sizes + 2 * (first + rows) + 1", torch.float64)
        return step

    values = job.coefficients.evaluate(leaf)
    for column, value in enumerate(values):
        narrow = value.to(job.program.weights.dtype)
        source.line(
            f"tl.store(coefficients + {len(values)} * rows + {column}, {narrow}, mask=live)"
        )
    if job.noisy:
        keys: list[Any] = [loaded(f"keys + 2 * rows + {column}", torch.int32) for column in (0, 1)]
        keys.append(step.to(torch.int32))
        key = step_keys(*keys)
        source.line(f"tl.store(noise_keys + rows, {key}, mask=live)")
    target = loaded("addresses + first + rows", torch.int64)
    if job.result.stores:
        finite = loaded("sizes + 2 * (first + rows)", torch.float64) < math.inf
        made = _number(source, f"tl.load(decision + {Slot.SKIP.value})") == 0
        target = target.where(finite & made, 0)
        counted = f"live & ({target} != 0) & (tl.full((1, 1), advance, tl.int32) != 0)"
        source.line(f"tl.store(steps + rows, {count + 1}, mask={counted})")
    source.line(f"tl.store(targets + rows, {target}, mask=live)")

    given = ["addresses", "sizes", "first", "decision", "steps", "keys", "count", "advance"]
    inputs = [f"input{index}" for index in range(len(job.inputs))]
    numbers = [f"number{index}" for index in range(job.numbers)]
    parameters = ["targets", "coefficients", "noise_keys", *given, *inputs, *numbers]
    return source.compiled("coefficients", parameters, numbers)


def _number(source: Source, scalar: str) -> Tile:
    return source.tile(f"tl.full((1, 1), {scalar}, tl.float64)", torch.float64)
