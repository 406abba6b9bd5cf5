"""The two kinds of kernel: one measures gradients, and the other runs any pass."""

import operator
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.kernels.cpu.compile import Tables, compile_kernel
from stepwell.kernels.cpu.lanes import Lanes
from stepwell.kernels.cpu.loops import I64, Accumulator, Chunk, Table, Window
from stepwell.kernels.cpu.threads import Kernel
from stepwell.kernels.program import Extent, Pass, Result
from stepwell.kernels.traced import BITS
from stepwell.precision.fields import BLOCK, Field
from stepwell.precision.rounding import Dither, Noise, nearest


@cache
def measure_kernel(dtype: torch.dtype) -> Kernel:
    """A chunk's results are its sum of squares and its largest magnitude."""

    def emit(chunk: Chunk, number: Any, tables: Tables) -> None:
        builder = chunk.builder
        (address,) = Table(builder, tables.addresses, torch.int64).read(chunk.tensor)
        squares, peak = (
            Accumulator(builder, torch.float64),
            Accumulator(builder, BITS[dtype.itemsize]),
        )

        def body(window: Window) -> None:
            grad = window.load(address, Field(dtype))
            peak.lanes = peak.lanes.maximum(grad.magnitude_bits())
            squares.lanes = squares.lanes.plus_square(grad)

        chunk.sweep(I64(0), body, streams=4)
        results = squares.lanes.reduce(operator.add), peak.lanes.amax().view(dtype)
        Table(builder, tables.results, torch.float64, 2).write(number, *results)

    return compile_kernel(emit)


@cache
def pass_kernel(job: Pass) -> Kernel:
    """A chunk's result is its total, or its column sums. Row sums and values go to the output."""
    return compile_kernel(
        lambda chunk, number, tables: _PassCode(job, chunk, number, tables).emit()
    )


class _PassCode:
    def __init__(self, job: Pass, chunk: Chunk, number: Any, tables: Tables) -> None:
        self._job, self._chunk, self._number, self._tables = job, chunk, number, tables
        self._dtype = job.program.weights.dtype
        self._table = table = partial(Table, chunk.builder)
        scalars = job.extents.count(Extent.PARAMETER)
        others = len(job.extents) - scalars + (job.result in (Result.MARGINS, Result.VALUES))
        self._fields = table(tables.addresses, torch.int64, len(job.program.fields)).read(
            chunk.tensor
        )
        self._scalars = table(tables.scalars, self._dtype, scalars).read_lanes(chunk.tensor)
        self._others = table(tables.others, torch.int64, others).read(chunk.tensor)
        noisy = job.program.noisy and job.result is Result.STORED
        self._keys = table(tables.keys, torch.int32).read_lanes(chunk.tensor) if noisy else []

    def emit(self) -> None:
        chunk, result = self._chunk, self._job.result
        if result is Result.MARGINS:
            chunk.each_row(self._margins)
        elif result is Result.TOTAL:
            total = Accumulator(chunk.builder, torch.float64)

            def add(window: Window) -> None:
                total.lanes += self._evaluate(window)[0].to(torch.float64)

            chunk.each_row(lambda row: chunk.sweep(row, add))
            results = self._table(self._tables.results, torch.float64)
            results.write(self._number, total.lanes.reduce(operator.add))
        else:
            # Two blocks share the waits for their maxima. A shaped rule's rows may be too short.
            program = self._job.program
            size = BLOCK * (2 if program.state_bits <= 8 and not program.rule.shaped else 1)
            chunk.each_row(lambda row: chunk.sweep(row, self._store, size=size))

    def _store(self, window: Window) -> None:
        targets = self._fields[1:] if self._job.result is Result.STORED else self._others[-1:]
        for address, lanes in zip(targets, self._evaluate(window), strict=True):
            window.store(address, lanes)

    def _margins(self, row: Any) -> None:
        along, column_sums = Accumulator(self._chunk.builder, self._dtype), self._tables.results

        def add(window: Window) -> None:
            (value,), down = self._evaluate(window), replace(window, row=self._number)
            along.lanes += value
            down.store(column_sums, down.load(column_sums, Field(self._dtype)) + value)

        self._chunk.sweep(row, add)
        self._table(self._others[-1], self._dtype).write(row, along.lanes.reduce(operator.add))

    def _evaluate(self, window: Window) -> list[Lanes]:
        """Whatever the function leaves unused, LLVM never loads."""
        fields = zip(self._fields, self._job.program.fields, strict=True)
        tensors = [window.load(address, field) for address, field in fields]
        scalars, addresses, inputs = iter(self._scalars), iter(self._others), []
        for extent in self._job.extents:
            if extent is Extent.PARAMETER:
                inputs.append(next(scalars))
            elif extent is Extent.ROW:
                inputs += self._table(next(addresses), self._dtype).read_lanes(window.row)
            else:
                place = replace(window, row=I64(0)) if extent is Extent.COLUMN else window
                inputs.append(place.load(next(addresses), Field(self._dtype)))
        noise: Noise = nearest
        if self._keys:
            noise = Dither(cast(Tensor, self._keys[0]), cast(Tensor, window.index))
        traced: Any = self._job  # it takes Lanes for tensors
        return list(traced(tensors, inputs, noise, window.padded))
