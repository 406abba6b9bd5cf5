"""The kernels that walk tensors: one measures gradients, and the other runs any pass.

`owners` gives each program its tensor, and `base` is the number of a launch's first program.
`geometry` has a row for each tensor: its first program, its number of programs, its height and its
width. `grads` and `fields` are tables of addresses; a tensor whose gradient's is 0 is left alone.
`results` has a row for each program: a sum, and a largest magnitude or a second sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.kernels.gpu.frames import Frame, Tiling, frames, locate
from stepwell.kernels.gpu.tiles import Source, Tile, constant
from stepwell.kernels.graph import Leaf
from stepwell.kernels.program import Elementwise, Evaluated, Extent, Program, Result
from stepwell.precision.fields import BLOCK, NARROW_WIDTHS, Field
from stepwell.precision.rounding import Dither, Noise, nearest

MEASURE_TILING = Tiling(8192, warps=8)
"""Measuring reads one tensor, so it needs larger tiles to keep as many bytes in flight."""

_MAGNITUDE = 2**63 - 1
_GRID = ["owners", "base", "geometry", "grads", "results"]


def tiling_for(program: Program, width: int) -> Tiling:
    """The tiles in which a pass walks a matrix of `width` columns."""
    by_row = program.blocked or program.shaped
    lanes = width if by_row and width in NARROW_WIDTHS else BLOCK
    # Low-bit kernels are bound by arithmetic. More elements a thread spread its fixed work thinner.
    return Tiling(2048, warps=4 if program.blocked else 8, lanes=lanes)


@cache
def measure_kernel(dtype: torch.dtype) -> Any:
    source = Source()
    locate(source, MEASURE_TILING)
    address = source.name("tl.load(grads + tensor)")
    source.line("peak = tl.zeros((), tl.int64)")  # a magnitude's bits, so that NaN wins
    around = _results(source, second="peak.to(tl.float64, bitcast=True)")
    with around, source.block(f"if {address} != 0"):
        for frame in frames(source, [address], MEASURE_TILING):
            grad = frame.load(address, Field(dtype)).to(torch.promote_types(dtype, torch.float32))
            bits = grad.magnitude_bits()
            peak = source.tile(f"tl.max({bits})", bits.dtype).view(grad.dtype).to(torch.float64)
            source.line(f"total += tl.sum({grad.to(torch.float64).square()})")
            source.line(f"peak = tl.maximum(peak, {peak.view(torch.int64)} & {_MAGNITUDE})")
    return source.compiled("measure", _GRID)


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
def _results(source: Source, second: str = "second") -> Iterator[None]:
    """Starts the sums `total` and `second`, and stores the program's two results at the end."""
    source.line("total = tl.zeros((), tl.float64)")
    source.line("second = tl.zeros((), tl.float64)")
    yield
    source.line("tl.store(results + 2 * number, total)")
    source.line(f"tl.store(results + 2 * number + 1, {second})")
