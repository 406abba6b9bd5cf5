"""The two kinds of kernel: one measures gradients, and the other runs any pass."""

import math
import operator
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.kernels.cpu.compile import Tables, compile_kernel
from stepwell.kernels.cpu.lanes import Lanes
from stepwell.kernels.cpu.loops import Accumulator, Chunk, Table, Window
from stepwell.kernels.cpu.stages import I64
from stepwell.kernels.cpu.threads import Kernel
from stepwell.kernels.decision import Slot
from stepwell.kernels.graph import Leaf
from stepwell.kernels.program import Evaluated, Extent, Pass, Result
from stepwell.kernels.traced import BITS
from stepwell.precision.fields import BLOCK, Field
from stepwell.precision.rounding import Dither, Noise, key_from, nearest, step_keys


@cache
def measure_kernel(dtype: torch.dtype) -> Kernel:
    """A chunk's results are its sum of squares and its largest magnitude.

    Sums in fp32 would be a little faster, but their rounding depends on where a shard begins, and
    would reach the clip's factor. A sharded run would then lose the bits of an unsharded one.
    """

    def emit(chunk: Chunk, number: Any, tables: Tables) -> None:
        builder = chunk.builder
        (address,) = Table(builder, tables.grads, torch.int64).read(chunk.tensor)
        peak = Accumulator(builder, BITS[dtype.itemsize])
        sums = [Accumulator(builder, torch.float64, BLOCK // 2) for _ in range(2)]

        def body(window: Window) -> None:
            window.prefetch(address, Field(dtype))
            grad = window.load(address, Field(dtype))
            peak.merge(Lanes.maximum, grad.magnitude_bits())
            for total, half in zip(sums, _halves(grad), strict=True):
                total.merge(Lanes.plus_square, half)

        with builder.if_then(builder.icmp_signed("!=", address, I64(0))):
            chunk.sweep(I64(0), body)
        results = (
            (sums[0].lanes + sums[1].lanes).reduce(operator.add),
            peak.lanes.amax().view(dtype),
        )
        Table(builder, tables.results, torch.float64, 2).write(number, *results)

    return compile_kernel(("measure", dtype), emit)


def _halves(grad: Lanes) -> tuple[Lanes, Lanes]:
    """The lanes in two lots. Those of bf16 become fp32 with no shuffle, if every other is taken."""
    if grad.dtype != torch.bfloat16:
        return grad.halves()
    pairs = grad.view(torch.int32)
    return (pairs << 16).view(torch.float32), (pairs & -(2**16)).view(torch.float32)


@cache
def pass_kernel(job: Pass) -> Kernel:
    """A chunk's result is its totals, or its column sums. Row sums and values go to the output."""
    return compile_kernel(job, lambda *place: _PassCode(job, *place).emit())


class _PassCode:
    """Each chunk works out its tensor's coefficients for itself, which takes some 50 ns."""

    def __init__(self, job: Pass, chunk: Chunk, number: Any, tables: Tables) -> None:
        self._job, self._chunk, self._number, self._tables = job, chunk, number, tables
        self._dtype, tensor = job.program.weights.dtype, chunk.tensor
        self._table = table = partial(Table, chunk.builder)
        others = len(job.elements.extents) + (job.result in (Result.MARGINS, Result.VALUES))
        self._others = table(tables.others, torch.int64, others).read(tensor)
        self._fields = [
            *table(tables.grads, torch.int64).read(tensor),
            *table(tables.fields, torch.int64, len(job.program.fields) - 1).read(tensor),
        ]
        self._squares, self._peak = table(tables.sizes, torch.float64, 2).read_lanes(tensor)
        self._decision = table(tables.decision, torch.float64, len(Slot)).read_lanes(I64(0))
        (self._count,) = table(tables.steps, torch.float32).read_lanes(tensor)
        self._step = self._count.to(torch.float64) + 1
        coefficients = job.coefficients.evaluate(self._coefficient_leaf)
        self._coefficients = [each.to(self._dtype).repeated(BLOCK) for each in coefficients]
        self._key = None
        if job.noisy:
            key, start = table(tables.keys, torch.int32, 2).read_lanes(tensor)
            numbers: list[Any] = [key, start, self._step.to(torch.int32)]
            self._key = step_keys(*numbers)

    def emit(self) -> None:
        builder = self._chunk.builder
        runs = Lanes.splat(builder, self._fields[0], torch.int64, 1) > 0
        if self._job.result.stores:
            runs = runs & (self._squares < math.inf) & (self._decision[Slot.SKIP] == 0)
            counts = self._table(self._tables.next_steps, torch.float32)
            counts.write(self._chunk.tensor, (self._count + 1).where(runs, self._count))
        with builder.if_then(runs.first):
            self._loops()

    def _coefficient_leaf(self, kind: Leaf, key: Any) -> Lanes:
        match kind:
            case Leaf.CONSTANT:
                return Lanes.of(self._chunk.builder, key, torch.float64, 1)
            case Leaf.NUMBER:
                return self._table(self._tables.numbers, torch.float64).read_lanes(I64(key))[0]
            case Leaf.INPUT:
                (address,) = self._table(self._tables.inputs, torch.int64).read(I64(key))
                dtype, per_parameter = self._job.inputs[key]
                row = self._chunk.tensor if per_parameter else I64(0)
                return self._table(address, dtype).read_lanes(row)[0].to(torch.float64)
        step, factor = self._step, self._decision[Slot.FACTOR]
        return {Leaf.STEP: step, Leaf.FACTOR: factor, Leaf.PEAK: self._peak}[kind]

    def _loops(self) -> None:
        chunk, result = self._chunk, self._job.result
        if result is Result.MARGINS:
            chunk.each_row(self._margins)
        elif result is Result.TOTAL:
            total = Accumulator(chunk.builder, torch.float64)

            def add(window: Window) -> None:
                total.merge(operator.add, self._evaluate(window).values[0].to(torch.float64))

            chunk.each_row(lambda row: chunk.sweep(row, add))
            results = self._table(self._tables.results, torch.float64)
            results.write(self._number, total.lanes.reduce(operator.add))
        elif result is Result.VALUES:

            def write(window: Window) -> None:
                window.store(self._others[-1], self._evaluate(window).values[0])

            chunk.each_row(lambda row: chunk.sweep(row, write))
        else:
            self._update()

    def _update(self) -> None:
        """A lane adds up 4,096 terms at most, so the arithmetic's own dtype does for the sums."""
        chunk, program = self._chunk, self._job.program
        count = 2 * (self._job.result is Result.MONITORED)
        sums = [Accumulator(chunk.builder, self._dtype) for _ in range(count)]

        def store(window: Window) -> None:
            fields, terms = self._evaluate(window)
            for index in (0, *fields):
                window.prefetch(self._fields[index], program.fields[index])
            for index, lanes in fields.items():
                window.store(self._fields[index], lanes)
            for total, lanes in zip(sums, terms, strict=True):
                total.merge(operator.add, lanes)

        chunk.builder.ends_at_quotients = program.weight_dtype == torch.bfloat16  # to be split
        chunk.each_row(lambda row: chunk.sweep(row, store))
        if sums:
            totals = (each.lanes.to(torch.float64).reduce(operator.add) for each in sums)
            self._table(self._tables.results, torch.float64, count).write(self._number, *totals)

    def _margins(self, row: Any) -> None:
        along, column_sums = Accumulator(self._chunk.builder, self._dtype), self._tables.results

        def add(window: Window) -> None:
            value, down = self._evaluate(window).values[0], replace(window, row=self._number)
            along.merge(operator.add, value)
            down.store(column_sums, down.load(column_sums, Field(self._dtype)) + value)

        self._chunk.sweep(row, add)
        self._table(self._others[-1], self._dtype).write(row, along.lanes.reduce(operator.add))

    def _evaluate(self, window: Window) -> Evaluated:
        """Whatever the function leaves unused, LLVM never loads."""
        fields = zip(self._fields, self._job.program.fields, strict=True)
        tensors = [window.load(address, field) for address, field in fields]

        def leaf(kind: Leaf, key: Any) -> Lanes:
            if kind is Leaf.CONSTANT:
                return Lanes.of(window.builder, key, self._dtype, BLOCK)
            if kind is Leaf.COEFFICIENT:
                return cast(Lanes, self._coefficients[key])
            address, extent = self._others[key], self._job.elements.extents[key]
            if extent is Extent.ROW:
                return self._table(address, self._dtype).read_lanes(window.row, BLOCK)[0]
            place = replace(window, row=I64(0)) if extent is Extent.COLUMN else window
            return place.load(address, Field(self._dtype))

        noise: Noise = nearest
        if self._key is not None:
            key = key_from(cast(Tensor, window.start), self._key)
            noise = Dither(key, cast(Tensor, window.index))
        return self._job.elements.evaluate(tensors, leaf, noise, window.padded)
