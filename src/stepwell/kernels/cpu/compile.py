"""The two kernels, measure and update, compiled with Numba.

A kernel is a C function of one address, that of a job: five integers, namely a cursor, the number
of chunks, and the addresses of three tables. `chunks` has a row (tensor, start, stop) for each
piece of work, `addresses` a row of data pointers for each tensor, and `numbers` holds the scalars
or the results. Every thread is given the same job, and takes the next chunk from its cursor.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from stepwell.kernels.cpu.lanes import ELEMENTS, Lanes
from stepwell.kernels.cpu.loops import WIDTH, Accumulator, Window, sweep
from stepwell.kernels.cpu.threads import Kernel
from stepwell.kernels.program import Program

_I64 = ir.IntType(64)
_compiled: list[object] = []  # a function pointer does not keep its code alive


@dataclass(frozen=True)
class _Table:
    builder: Any
    address: Any
    dtype: torch.dtype
    columns: int

    def cells(self, row: Any) -> list[Any]:
        builder = self.builder
        base = builder.inttoptr(self.address, ELEMENTS[self.dtype].as_pointer())
        first = builder.gep(base, [builder.mul(row, _I64(self.columns))])
        return [builder.gep(first, [_I64(column)]) for column in range(self.columns)]

    def read(self, row: Any) -> list[Any]:
        return [self.builder.load(cell) for cell in self.cells(row)]


@cache
def measure_kernel(dtype: torch.dtype) -> Kernel:
    """Writes each chunk's sum of squares and largest magnitude to its row of `numbers`."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]

    def emit(builder: Any, chunk: Any, chunks: Any, addresses: Any, numbers: Any) -> None:
        tensor, start, stop = _Table(builder, chunks, torch.int64, 3).read(chunk)
        (address,) = _Table(builder, addresses, torch.int64, 1).read(tensor)
        squares = Accumulator(builder, torch.float64)
        peak = Accumulator(builder, bits)

        def body(window: Window) -> None:
            grad = window.load(address, dtype)
            size = grad.view(bits) & torch.iinfo(bits).max  # as integers, NaN ranks highest
            peak.lanes = peak.lanes.maximum(size)
            squares.lanes = squares.lanes.plus_square(grad)

        sweep(builder, start, stop, body, streams=4)
        results = squares.lanes.reduce(operator.add), peak.lanes.reduce(Lanes.maximum).view(dtype)
        cells = _Table(builder, numbers, torch.float64, 2).cells(chunk)
        for result, cell in zip(results, cells, strict=True):
            builder.store(builder.extract_element(result.to(torch.float64).value, _I64(0)), cell)

    return _compile(emit)


@cache
def update_kernel(program: Program, scalar_count: int) -> Kernel:
    """Runs `program` on each chunk, with its tensor's row of `numbers` as the scalars."""
    dtypes = [program.grad_dtype, program.weight_dtype, *program.state.values()]
    wide = program.weights.dtype

    def emit(builder: Any, chunk: Any, chunks: Any, addresses: Any, numbers: Any) -> None:
        tensor, start, stop = _Table(builder, chunks, torch.int64, 3).read(chunk)
        pointers = _Table(builder, addresses, torch.int64, len(dtypes)).read(tensor)
        scalars = [
            Lanes.splat(builder, number, wide, WIDTH)
            for number in _Table(builder, numbers, wide, scalar_count).read(tensor)
        ]

        def body(window: Window) -> None:
            row = [window.load(*column) for column in zip(pointers, dtypes, strict=True)]
            results = program(cast(list[Tensor], row), cast(list[Tensor], scalars))
            for pointer, result in zip(pointers[1:], cast(list[Lanes], results), strict=True):
                window.store(pointer, result)

        sweep(builder, start, stop, body)

    return _compile(emit)


def _compile(emit_chunk: Callable[..., None]) -> Kernel:
    def emit_loop(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        job = _Table(builder, arguments[0], torch.int64, 5)
        _, count, *tables = job.read(_I64(0))
        claim, work, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(claim)
        builder.position_at_end(claim)
        chunk = builder.atomic_rmw("add", job.cells(_I64(0))[0], _I64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", chunk, count), work, done)
        builder.position_at_end(work)
        emit_chunk(builder, chunk, *tables)
        builder.branch(claim)
        builder.position_at_end(done)

    @intrinsic
    def loop(typing: Any, job: Any) -> Any:
        return numba.void(job), emit_loop

    def kernel(job: int) -> None:
        loop(job)  # type: ignore[call-arg]

    # Nothing is cached on disk: compiling is quick, and needs no folder to be writable.
    compiled = numba.cfunc(numba.void(numba.int64))(kernel)
    _compiled.append(compiled)
    return cast(Kernel, compiled.ctypes)
