"""The kernels: one measures gradients, one runs any pass, and one sums up for each tensor.

`owners` gives each program its tensor. `geometry` has a row for each tensor: its first program, its
number of programs, its height and its width. `grads` and `addresses` are tables of data pointers.
`results` has a row for each program: a sum, and a largest magnitude.
"""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepwell.kernels.gpu.frames import Frame, frames, locate
from stepwell.kernels.gpu.tiles import Source, Tile
from stepwell.kernels.program import Extent, Pass, Result
from stepwell.precision.fields import Field
from stepwell.precision.rounding import Dither, Noise, nearest

WARPS = 8
PASS_BLOCKS = 64
"""The blocks in a program's tile. At 8 elements a thread, an update needs at most 80 registers."""
MEASURE_BLOCKS = 256
"""Measuring reads one tensor, so it needs larger tiles to keep as many bytes in flight."""

_MAGNITUDE = 2**63 - 1
_serial_numbers = count()

_TOTALS = """\
    tensor = tl.program_id(0).to(tl.int64)
    start = tl.load(geometry + 4 * tensor)
    stop = start + tl.load(geometry + 4 * tensor + 1)
    sums = tl.zeros((2048,), tl.float64)
    peaks = tl.zeros((2048,), tl.int64)
    while start < stop:
        rows = start + tl.arange(0, 2048)
        sums += tl.load(results + 2 * rows, mask=rows < stop, other=0.0)
        sizes = tl.load(results + 2 * rows + 1, mask=rows < stop, other=0.0)
        peaks = tl.maximum(peaks, sizes.to(tl.int64, bitcast=True))
        start += 2048
    tl.store(totals + 2 * tensor, tl.sum(sums))
    tl.store(totals + 2 * tensor + 1, tl.max(peaks).to(tl.float64, bitcast=True))
"""


@cache
def measure_kernel(dtype: torch.dtype) -> Any:
    source = Source()
    locate(source, MEASURE_BLOCKS)
    address = source.name("tl.load(grads + tensor)")
    with _results(source):
        for frame in frames(source, [address], MEASURE_BLOCKS):
            grad = frame.load(address, Field(dtype)).to(torch.promote_types(dtype, torch.float32))
            bits = grad.magnitude_bits()
            peak = source.tile(f"tl.max({bits})", bits.dtype).view(grad.dtype).to(torch.float64)
            source.line(f"total += tl.sum({grad.to(torch.float64).square()})")
            source.line(f"peak = tl.maximum(peak, {peak.view(torch.int64)} & {_MAGNITUDE})")
    return _compiled("measure", ["owners", "geometry", "grads", "results"], source.lines)


@cache
def pass_kernel(job: Pass) -> Any:
    """Its last arguments are the spread inputs. `results` takes the values, if those are wanted."""
    source, program = Source(), job.program
    locate(source, PASS_BLOCKS)
    fixed = len(program.fields) - 1
    addresses = [
        source.name("tl.load(grads + tensor)"),
        *(source.name(f"tl.load(addresses + {fixed} * tensor + {i})") for i in range(fixed)),
    ]
    spreads = [extent for extent in job.extents if extent is not Extent.PARAMETER]
    names = [f"spread{index}" for index in range(len(spreads))]
    sizes = {Extent.ROW: "height", Extent.COLUMN: "width", Extent.ELEMENT: "height * width"}
    others = [
        source.name(f"({name} + tensor * {sizes[extent]}).to(tl.int64)")
        for name, extent in zip(names, spreads, strict=True)
    ]
    if job.result is Result.VALUES:
        others.append(source.name("(results + tensor * height * width).to(tl.int64)"))
    around = {Result.STORED: source.block("if tl.load(skip) == 0"), Result.TOTAL: _results(source)}
    with around.get(job.result, nullcontext()):
        for frame in frames(source, addresses + others, PASS_BLOCKS):
            values = _evaluate(job, source, frame, addresses, others)
            if job.result is Result.STORED:
                # Several threads may read one scale, and one of them overwrites it.
                source.line("tl.debug_barrier()")
                for place in zip(addresses[1:], program.fields[1:], values, strict=True):
                    frame.store(*place)
            elif job.result is Result.VALUES:
                frame.store(others[-1], Field(program.weights.dtype), values[0])
            else:
                source.line(f"total += tl.sum({values[0].to(torch.float64)})")
    tables = ["owners", "geometry", "grads", "results", "addresses", "scalars", "keys", "skip"]
    return _compiled(job.function.__name__.lstrip("_"), tables + names, source.lines)


@cache
def totals_kernel() -> Any:
    """A program for each tensor reduces its rows of `results`, always in the same order."""
    return _compiled("totals", ["geometry", "results", "totals"], _TOTALS.splitlines())


def _evaluate(
    job: Pass, source: Source, frame: Frame, addresses: list[str], others: list[str]
) -> list[Tile]:
    """Whatever the function leaves unused, the compiler never loads."""
    dtype, columns = job.program.weights.dtype, job.extents.count(Extent.PARAMETER)
    tensors = [frame.load(*place) for place in zip(addresses, job.program.fields, strict=True)]
    column, spread, inputs = count(), iter(others), []
    for extent in job.extents:
        if extent is Extent.PARAMETER:
            number = f"tl.load(scalars + {columns} * tensor + {next(column)})"
            inputs.append(source.tile(number, dtype))
        elif extent is Extent.ROW:
            inputs.append(frame.load_by_row(next(spread), dtype))
        elif extent is Extent.COLUMN:
            inputs.append(frame.load_by_column(next(spread), dtype))
        else:
            inputs.append(frame.load(next(spread), Field(dtype)))
    noise: Noise = nearest
    if job.program.noisy and job.result is Result.STORED:
        key = source.tile("tl.load(keys + tensor)", torch.int32)
        noise = Dither(cast(Tensor, key), cast(Tensor, frame.index))
    traced: Any = job  # it takes tiles for tensors
    return list(traced(tensors, inputs, noise, frame.padded))


@contextmanager
def _results(source: Source) -> Iterator[None]:
    """Stores `total` and `peak` at the end. The latter is a magnitude's bits, so NaN wins."""
    source.line("total = tl.zeros((), tl.float64)")
    source.line("peak = tl.zeros((), tl.int64)")
    yield
    source.line("tl.store(results + 2 * number, total)")
    source.line("tl.store(results + 2 * number + 1, peak.to(tl.float64, bitcast=True))")


def _compiled(name: str, parameters: list[str], body: list[str]) -> Any:
    """Triton reads a function's text, so it is registered as that of a file."""
    lines = [f"def stepwell_{name}({', '.join(parameters)}):", *body]
    text, path = "\n".join(lines) + "\n", f"<stepwell kernel {next(_serial_numbers)}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(text, path, "exec"), scope)
    # Otherwise a table at another alignment would compile the kernel again.
    return triton.jit(scope[f"stepwell_{name}"], do_not_specialize=parameters)
