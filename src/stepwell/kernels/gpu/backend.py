"""Builds the tables and launches the kernels, on the current stream. It never waits for them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from stepwell.errors import OptimizerError
from stepwell.kernels.compiled import CompiledBackend, Shape
from stepwell.kernels.decision import Limits, Slot
from stepwell.kernels.gpu.frames import Tiling
from stepwell.kernels.gpu.kernels import MEASURE_TILING, measure_kernel, pass_kernel, tiling_for
from stepwell.kernels.gpu.statistics import (
    ROWS,
    coefficients_kernel,
    decision_kernel,
    totals_kernel,
)
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.kernels.uploads import uploaded
from stepwell.precision.fields import BLOCK

_MOST_BLOCKS = 2**31 - 2**13


def runs_on_the_host() -> bool:
    """Whether TRITON_INTERPRET is set, under which kernels run on CPU tensors, slowly."""
    return bool(triton.knobs.runtime.interpret)


class TritonBackend(CompiledBackend):
    staged_elements = 2**25

    def decide(self, sizes: Tensor, limits: Limits) -> Tensor:
        numbers = [n.to(sizes.device) if isinstance(n, Tensor) else n for n in limits.numbers()]
        kernel = decision_kernel(tuple(isinstance(number, Tensor) for number in numbers))
        decision = sizes.new_empty(len(Slot))
        with _on(sizes.device):
            launch(kernel, 1, 4, sizes, len(sizes), decision, *numbers)
        return decision

    def _measure(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device
    ) -> Measure:
        grid = _Grid(shapes, [MEASURE_TILING] * len(shapes), device)

        def measure(grads: Sequence[Tensor | None], addresses: Tensor) -> Tensor:
            with _on(device):
                grid.run(lambda _: measure_kernel(dtype), addresses, grid.partial_sums())
                return grid.totals()

        return measure

    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        return _Launch(program, columns, shapes)


def compiler_options(warps: int, warp_size: int = 32) -> dict[str, Any]:
    """For a program of `warps` times 32 threads, where AMD's wavefronts may have 64.

    Tiles fuse multiply-adds themselves, so every branch and version of Triton rounds alike.
    """
    return {"num_warps": warps * 32 // warp_size, "enable_fp_fusion": False}


def launch(kernel: Any, programs: int, warps: int, table: Tensor, *arguments: object) -> None:
    kernel[(programs,)](table, *arguments, **compiler_options(warps, _warp_size(table.device)))


@cache
def _warp_size(device: torch.device) -> int:
    return 32 if device.type == "cpu" else int(torch.cuda.get_device_properties(device).warp_size)


class _Grid:
    """A program for each tile of each tensor. Tensors of one tiling share a launch."""

    def __init__(
        self, shapes: Sequence[Shape], tilings: Sequence[Tiling], device: torch.device
    ) -> None:
        height, width = np.array(shapes, np.int64).T
        if (blocks := height * -(-width // BLOCK)).max() > _MOST_BLOCKS:
            raise OptimizerError(
                f"a tensor has more than {_MOST_BLOCKS:,} rows or blocks of {BLOCK}, which is more "
                "than a kernel walks; split it"
            )
        sizes = np.array([tiling.blocks for tiling in tilings])
        counts = np.maximum(1, -(-blocks // sizes))  # an empty tensor has a program too
        kinds = sorted(set(tilings))
        kind_of = np.array(list(map(kinds.index, tilings)))
        order, firsts = kind_of.argsort(kind="stable"), np.empty_like(counts)
        firsts[order] = counts[order].cumsum() - counts[order]
        self._launches = [
            (tiling, int(firsts[kind_of == kind].min()), int(counts[kind_of == kind].sum()))
            for kind, tiling in enumerate(kinds)
        ]
        self._geometry = uploaded(np.stack([firsts, counts, height, width], 1), device)
        self._owners = uploaded(np.repeat(order.astype(np.int32), counts[order]), device)
        self._partial_sums: Tensor | None = None

    def run(self, kernel_for: Any, *arguments: Tensor) -> None:
        for tiling, base, programs in self._launches:
            tables = self._owners, base, self._geometry
            launch(kernel_for(tiling), programs, tiling.warps, *tables, *arguments)

    def partial_sums(self) -> Tensor:
        """The `results` of a kernel that sums."""
        if self._partial_sums is None:
            size = len(self._owners), 2
            self._partial_sums = self._owners.new_empty(size, dtype=torch.float64)
        return self._partial_sums

    def totals(self, *, two_sums: bool = False) -> Tensor:
        """Each tensor's two results, from `partial_sums`."""
        parts = self.partial_sums()
        totals = parts.new_empty((len(self._geometry), 2))
        launch(totals_kernel(two_sums=two_sums), len(totals), 4, self._geometry, parts, totals)
        return totals


class _Launch:
    """A pass is a small launch for the coefficients, and then one that walks the tensors."""

    def __init__(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> None:
        self._device, self._count = columns[1][0].device, len(shapes)
        self._grid = _Grid(
            shapes, [tiling_for(program, width) for _, width in shapes], self._device
        )
        rows = [[tensor.data_ptr() for tensor in row] for row in zip(*columns[1:], strict=True)]
        self._fields = uploaded(np.array(rows, np.int64), self._device)
        self._targets = self._fields.new_empty(self._count)
        self._noise_keys = self._fields.new_empty(self._count, dtype=torch.int32)
        self._coefficients: dict[Pass, Tensor] = {}

    def __call__(self, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
        dtype = job.program.weights.dtype
        if job not in self._coefficients:
            size = self._count, max(1, len(job.coefficients.outputs))
            self._coefficients[job] = self._fields.new_empty(size, dtype=dtype)
        tables = self._coefficients[job], self._noise_keys
        elements, results = job.elements, self._targets
        if job.result.is_summed:
            results = self._grid.partial_sums()
        elif job.result is not Result.STORED:
            (shape,) = Result.VALUES.shapes(columns[1][0].shape)
            elements = elements._replace(result=Result.VALUES)
            results = self._fields.new_empty((self._count, *shape), dtype=dtype)
        with _on(self._device):
            launch(
                coefficients_kernel(job),
                -(-self._count // ROWS),
                ROWS // 32,
                self._targets,
                *(*tables, *arguments[:6], self._count, int(arguments.advance)),
                *(*arguments.inputs, *arguments.numbers),
            )
            self._grid.run(
                lambda tiling: pass_kernel(elements, tiling),
                *(self._targets, results, self._fields, *tables, *arguments.broadcasts),
            )
            if job.result is Result.TOTAL:
                return [self._grid.totals()[:, 0]]
            if job.result is Result.MONITORED:
                return [self._grid.totals(two_sums=True)]
        if job.result is Result.MARGINS:
            return [results.sum(dim=2), results.sum(dim=1)]
        return [results] if job.result is Result.VALUES else []


def _on(device: torch.device) -> AbstractContextManager[object]:
    if device.type == "cpu":
        return np.errstate(all="ignore")  # the interpreter computes on masked lanes too
    return torch.cuda.device(device.index)
