"""The kernels that walk tensors: one measures gradients, and the other runs any pass.

`owners` gives each program its tensor, and `base` is the number of a launch's first program.
`geometry` has a row for each tensor: its first program, its number of programs, its height and its
width. `grads` and `fields` are tables of addresses; a tensor whose gradient's is 0 is left alone.
`results` has a row for each program: a sum, and a largest magnitude or a second sum.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, reduce
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.kernels.gpu.frames import Frame, Tiling, as_pointer, frames, locate
from stepwell.kernels.gpu.tiles import Source, Tile, constant
from stepwell.kernels.graph import Leaf
from stepwell.kernels.program import Elementwise, Evaluated, Extent, Program, Result
from stepwell.precision.fields import BLOCK, NARROW_WIDTHS, Field
from stepwell.precision.rounding import Dither, Noise, nearest

MEASURE_TILING = Tiling(8192, warps=4)
"""Measuring reads one tensor, so it needs larger tiles to keep as many bytes in flight."""

_PARTS = 8
"""So many squares are added in fp32, and those sums in double."""
_SQUARED_IN_FP32 = 2.0**-32, 2.0**60
"""If a tile's largest magnitude is in this range, no sum overflows and no square that counts is
flushed to zero."""
_GRID = ["owners", "base", "geometry", "grads", "results"]


def tiling_for(program: Program, width: int) -> Tiling:
    """The tiles in which a pass walks a matrix of `width` columns."""
    by_row = program.blocked or program.shaped
    lanes = width if by_row and width in NARROW_WIDTHS else BLOCK
    # Low-bit kernels are bound by arithmetic. More elements a thread spread its fixed work thinner.
    return Tiling(2048, warps=4 if program.blocked else 8, lanes=lanes)


@cache
def measure_kernel(dtype: torch.dtype) -> Any:
    """Most cards are slow in double, so it is kept for tiles whose squares fp32 cannot hold."""
    source, size = Source(), MEASURE_TILING.elements
    locate(source, MEASURE_TILING)
    address = source.name("tl.load(grads + tensor)")
    source.line(f"count = tl.minimum(width - first * {BLOCK}, {size}).to(tl.int32)")

    def measure(wide: torch.dtype, *, masked: bool) -> None:
        pointer, parts = as_pointer(address, dtype), []
        pointer = source.name(pointer if masked else f"tl.multiple_of({pointer}, 16)")
        for offset in range(0, size, size // _PARTS):
            places = source.name(f"{offset} + tl.arange(0, {size // _PARTS})[None, :]")
            mask = f", {places} < count, 0" if masked else ""
            part = source.tile(f"tl.load({pointer} + first * {BLOCK} + {places}{mask})", dtype)
            parts.append(part.to(wide))
        bits = reduce(Tile.maximum, map(Tile.magnitude_bits, parts))  # as bits, NaN wins
        peak = source.tile(f"tl.max({bits})", bits.dtype).view(wide)
        source.line(f"total = tl.sum({_squares(parts, short=dtype.itemsize == 2)})")
        source.line(f"second = {peak.to(torch.float64)}")

    with _results(source), source.block(f"if {address} != 0"):
        with source.block(f"if ({address} & 15 == 0) & (count == {size})"):
            measure(torch.promote_types(dtype, torch.float32), masked=False)
        with source.block("else"):
            measure(torch.promote_types(dtype, torch.float32), masked=True)
        if dtype != torch.float64:
            least, most = _SQUARED_IN_FP32
            with source.block(f"if ((second > 0) & (second < {least})) | (second > {most})"):
                measure(torch.float64, masked=True)
    return source.compiled("measure", _GRID)


def _squares(parts: Sequence[Tile], *, short: bool) -> Tile:
    """The elementwise sum of squares, in double. `short` values have exact squares in fp32.

    Sums in fp32 carry their rounding errors along (Dekker's product and Knuth's sum). Otherwise
    the clip factor would depend on a gradient's alignment, and on how it is divided among ranks.
    """
    if parts[0].dtype == torch.float64:
        return reduce(operator.add, map(Tile.square, parts))
    squares, errors = [part.square().unfused() for part in parts], []
    for part, square in () if short else zip(parts, squares, strict=True):
        high = (part.view(torch.int32) & -(2**12)).view(torch.float32)
        low = part - high
        errors.append(high * high - square + (high + high) * low + low * low)
    total = squares[0]
    for square in squares[1:]:
        before, total = total, total + square
        added = total - before
        errors.append((before - (total - added)) + (square - added))
    return total.to(torch.float64) + reduce(operator.add, errors).to(torch.float64)


@cache
def pass_kernel(job: Elementwise, tiling: Tiling) -> Any:
    """Its last arguments are the broadcast inputs. `results` takes the values, if it gives any."""
    source, program = Source(lean=job.program.blocked), job.program
    locate(source, tiling)
    fixed = len(program.fields) - 1
    addresses = [
        source.name("tl.load(grads + tensor)"),
        *(source.name(f"tl.load(fields + {fixed} * tensor + {i})") for i in range(fixed)),
    ]
    names = [f"broadcast{index}" for index in range(len(job.extents))]
    sizes = {Extent.ROW: "height", Extent.COLUMN: "width", Extent.ELEMENT: "height * width"}
    others = [
        source.name(f"({name} + tensor * {sizes[extent]}).to(tl.int64)")
        for name, extent in zip(names, job.extents, strict=True)
    ]
    if job.result is Result.VALUES:
        others.append(source.name("(results + tensor * height * width).to(tl.int64)"))
    around = _results(source) if job.result.is_summed else nullcontext()
    with around, source.block(f"if {addresses[0]} != 0"):
        for frame in frames(source, addresses + others, tiling):
            fields, terms = _evaluate(job, source, frame, addresses, others)
            if fields and program.blocked:  # several threads read one scale, and one overwrites it
                source.line("tl.debug_barrier()")
            for index, value in fields.items():
                frame.store(addresses[index], program.fields[index], value)
            if job.result is Result.VALUES:
                frame.store(others[-1], Field(program.weights.dtype), terms[0])
            elif job.result is Result.TOTAL:
                source.line(f"total += tl.sum({terms[0].to(torch.float64)})")
            elif job.result is Result.MONITORED:
                for name, term in zip(("total", "second"), terms, strict=True):
                    source.line(f"{name} += tl.sum({term}).to(tl.float64)")
    parameters = [*_GRID, "fields", "coefficients", "noise_keys", *names]
    return source.compiled(job.result.name.lower(), parameters)


def _evaluate(
    job: Elementwise, source: Source, frame: Frame, addresses: list[str], others: list[str]
) -> Evaluated:
    """Whatever the function leaves unused, the compiler never loads."""
    dtype = job.program.weights.dtype
    columns = sum(node.operation is Leaf.COEFFICIENT for node in job.graph.nodes)
    tensors = [frame.load(*place) for place in zip(addresses, job.program.fields, strict=True)]

    def leaf(kind: Leaf, key: Any) -> Tile:
        if kind is Leaf.CONSTANT:
            return constant(source, key, dtype)
        if kind is Leaf.COEFFICIENT:
            return source.tile(f"tl.load(coefficients + {columns} * tensor + {key})", dtype)
        if (extent := job.extents[key]) is Extent.ELEMENT:
            return frame.load(others[key], Field(dtype))
        load = frame.load_by_row if extent is Extent.ROW else frame.load_by_column
        return load(others[key], dtype)

    noise: Noise = nearest
    if job.program.noisy and job.result.stores:
        key = source.tile("tl.load(noise_keys + tensor)", torch.int32)
        noise = Dither(cast(Tensor, key), cast(Tensor, frame.index))
    return job.evaluate(tensors, leaf, noise, frame.padded)


@contextmanager
def _results(source: Source) -> Iterator[None]:
    """Starts the sums `total` and `second`, and stores the program's two results at the end."""
    source.line("total = tl.zeros((), tl.float64)")
    source.line("second = tl.zeros((), tl.float64)")
    yield
    source.line("tl.store(results + 2 * number, total)")
    source.line("tl.store(results + 2 * number + 1, second)")
