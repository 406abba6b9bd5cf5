"""Builds the tables and launches the kernels, on the current stream. It never waits for them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from stepwell.kernels.compiled import CompiledBackend, Shape
from stepwell.kernels.gpu.kernels import (
    MEASURE_BLOCKS,
    PASS_BLOCKS,
    WARPS,
    measure_kernel,
    pass_kernel,
    totals_kernel,
)
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.precision.fields import BLOCK


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET is set, under which kernels run on CPU tensors, slowly."""
    return bool(triton.knobs.runtime.interpret)


class TritonBackend(CompiledBackend):
    staged_elements = 2**25

    def _measure(self, grads: Sequence[Tensor]) -> Measure:
        return partial(
            _measure, _Grid([grads], [(1, grad.numel()) for grad in grads], MEASURE_BLOCKS)
        )

    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        return partial(_launch, _Grid(columns, shapes, PASS_BLOCKS))


class _Grid:
    """A program for each tile of each tensor. The gradients may be elsewhere each time."""

    def __init__(self, columns: Columns, shapes: Sequence[Shape], tile: int) -> None:
        self._device = columns[0][0].device
        height, width = np.array(shapes, np.int64).T
        blocks = height * -(-width // BLOCK)
        counts = np.maximum(1, -(-blocks // tile))  # an empty tensor has a program too
        self._geometry = self._uploaded(
            np.stack([counts.cumsum() - counts, counts, height, width], 1)
        )
        self._owners = self._uploaded(np.repeat(np.arange(len(counts), dtype=np.int32), counts))
        self.addresses = self._uploaded(
            [[t.data_ptr() for t in row[1:]] for row in zip(*columns, strict=True)]
        )
        self._grad_addresses: list[int] = []

    def run(self, kernel: Any, grads: Sequence[Tensor], *arguments: Tensor) -> None:
        if (addresses := list(map(Tensor.data_ptr, grads))) != self._grad_addresses:
            self._grad_addresses, self._grads = addresses, self._uploaded(addresses)
        with self._on_device():
            tables = self._owners, self._geometry, self._grads
            kernel[(len(self._owners),)](*tables, *arguments, num_warps=WARPS)

    def totals(self, kernel: Any, grads: Sequence[Tensor], *arguments: Tensor) -> Tensor:
        """Run a kernel that has results, and give a row of them for each tensor."""
        results, totals = (
            torch.empty(len(rows), 2, dtype=torch.float64, device=self._device)
            for rows in (self._owners, grads)
        )
        self.run(kernel, grads, results, *arguments)
        with self._on_device():
            totals_kernel()[(len(grads),)](self._geometry, results, totals, num_warps=WARPS)
        return totals

    def _uploaded(self, values: ArrayLike) -> Tensor:
        """From pinned memory the copy is queued, and torch keeps that memory until it is done."""
        table = torch.from_numpy(np.array(values))
        if self._device.type == "cpu":
            return table
        return table.pin_memory().to(self._device, non_blocking=True)

    def _on_device(self) -> AbstractContextManager[object]:
        if self._device.type == "cpu":
            return np.errstate(all="ignore")  # the interpreter computes on masked lanes too
        return torch.cuda.device(self._device)


def _measure(grid: _Grid, grads: Sequence[Tensor]) -> Tensor:
    return grid.totals(measure_kernel(grads[0].dtype), grads)


def _launch(grid: _Grid, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
    grads, weights, *_ = columns
    unused = grid.addresses
    keys = unused if arguments.keys is None else arguments.keys
    tables = grid.addresses, arguments.scalars, keys, arguments.skip, *arguments.spreads
    if job.result is Result.STORED:
        grid.run(pass_kernel(job), grads, unused, *tables)
        return []
    if job.result is Result.TOTAL:
        return [grid.totals(pass_kernel(job), grads, *tables)[:, 0]]
    (shape,) = Result.VALUES.shapes(weights[0].shape)
    values = weights[0].new_empty((len(weights), *shape), dtype=job.program.weights.dtype)
    grid.run(pass_kernel(replace(job, result=Result.VALUES)), grads, values, *tables)
    return [values] if job.result is Result.VALUES else [values.sum(dim=2), values.sum(dim=1)]
