"""Turning the code for one chunk into a kernel, with Numba.

A kernel is a C function of one address, that of a job: a cursor, the number of chunks, and the
addresses of the table of chunks and of the `Tables`, all as integers. Every thread is given the
same job, and takes the next chunk from its cursor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from stepwell.kernels.cpu.lanes import call
from stepwell.kernels.cpu.loops import I32, I64, Chunk, Table
from stepwell.kernels.cpu.threads import Kernel

_FLUSH_TO_ZERO = 1 << 15

_compiled: list[object] = []  # a function pointer does not keep its code alive


class Tables(NamedTuple):
    addresses: Any
    """A row for each tensor: the data pointers of its fields."""
    results: Any = 0
    """A row for each chunk."""
    scalars: Any = 0
    """A row for each tensor."""
    keys: Any = 0
    """An int32 for each tensor."""
    others: Any = 0
    """A row for each tensor: the data pointers of its spread inputs, and then of any output."""


def compile_kernel(emit_chunk: Callable[[Chunk, Any, Tables], None]) -> Kernel:
    """`emit_chunk` is given a chunk, its number and the tables."""

    def emit_loop(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        job = Table(builder, arguments[0], torch.int64, 3 + len(Tables._fields))
        _, count, chunks, *tables = job.read(I64(0))
        claim, work, done = (builder.append_basic_block() for _ in range(3))
        restore = _flush_denormals(context, builder)
        builder.branch(claim)
        builder.position_at_end(claim)
        number = builder.atomic_rmw("add", job.cells(I64(0))[0], I64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", number, count), work, done)
        builder.position_at_end(work)
        chunk = Chunk(builder, *Table(builder, chunks, torch.int64, 6).read(number))
        emit_chunk(chunk, number, Tables(*tables))
        builder.branch(claim)
        builder.position_at_end(done)
        restore()

    @intrinsic
    def loop(typing: Any, job: Any) -> Any:
        return numba.void(job), emit_loop

    def kernel(job: int) -> None:
        loop(job)  # type: ignore[call-arg]

    # Nothing is cached on disk: compiling is quick, and needs no folder to be writable.
    compiled = numba.cfunc(numba.void(numba.int64))(kernel)
    _compiled.append(compiled)
    return cast(Kernel, compiled.ctypes)


def _flush_denormals(context: Any, builder: Any) -> Callable[[], None]:
    """Until the code that the result emits, this thread stores a denormal result as zero.

    A moment without gradients would otherwise decay into denormals and stay there, and many x86
    processors take a hundred times as long over those.
    """
    if not context.codegen().magic_tuple()[0].startswith("x86"):
        return lambda: None
    earlier, flushing = (cgutils.alloca_once(builder, I32) for _ in range(2))

    def control(action: str, word: Any) -> None:
        address = builder.bitcast(word, ir.IntType(8).as_pointer())
        call(builder, f"llvm.x86.sse.{action}mxcsr", ir.VoidType(), address)

    control("st", earlier)
    builder.store(builder.or_(builder.load(earlier), I32(_FLUSH_TO_ZERO)), flushing)
    control("ld", flushing)
    return lambda: control("ld", earlier)
