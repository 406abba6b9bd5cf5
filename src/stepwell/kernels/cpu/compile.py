"""Turning the code for one chunk into a kernel.

A kernel is a C function of one address, that of a job: a cursor, the number of chunks, and the
addresses of the table of chunks and of the `Tables`, all as integers. Every thread is given the
same job, and takes the next chunk from its cursor.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from stepwell.jit.llvm import loaded
from stepwell.kernels.cpu.loops import Chunk, Table
from stepwell.kernels.cpu.stages import I64, Builder
from stepwell.kernels.cpu.threads import Kernel


class Tables(NamedTuple):
    grads: Any
    """Each tensor's gradient's address, which is 0 if it has none."""
    results: Any
    """A row for each chunk."""
    fields: Any
    """A row for each tensor: the addresses of its weight and its state."""
    next_steps: Any
    """Written for each tensor: its count of updates after this pass."""
    inputs: Any
    """The address of each of `Arguments.inputs`."""
    others: Any
    """A row for each tensor: the addresses of its broadcast inputs, and then of any output."""
    sizes: Any
    """This one and the rest are the addresses of those of `Arguments`."""
    decision: Any
    steps: Any
    keys: Any
    numbers: Any


def compile_kernel(work: object, emit_chunk: Callable[[Chunk, Any, Tables], None]) -> Kernel:
    """`emit_chunk` is given a chunk, its number and the tables, unless `work` is in the cache."""
    address = loaded(work, lambda: _module(emit_chunk))("kernel")
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(address)


def _module(emit_chunk: Callable[[Chunk, Any, Tables], None]) -> str:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "kernel")
    builder = Builder(function.append_basic_block())
    job = Table(builder, function.args[0], torch.int64, 3 + len(Tables._fields))
    _, count, chunks, *tables = job.read(I64(0))
    claim, work, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(claim)
    builder.position_at_end(claim)
    number = builder.atomic_rmw("add", job.cells(I64(0))[0], I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", number, count), work, done)
    builder.position_at_end(work)
    chunk = Chunk(builder, *Table(builder, chunks, torch.int64, 6).read(number))
    emit_chunk(chunk, number, Tables(*tables))
    builder.branch(claim)
    builder.position_at_end(done)
    builder.ret_void()
    return str(module)
