"""Cuts tensors into chunks and runs the kernels on them."""

from array import array
from collections.abc import Sequence
from ctypes import memmove

import numpy as np
import torch
from torch import Tensor

from stepwell.kernels.compiled import CompiledBackend, Shape
from stepwell.kernels.cpu.compile import Tables
from stepwell.kernels.cpu.kernels import measure_kernel, pass_kernel
from stepwell.kernels.cpu.threads import Kernel, run_together
from stepwell.kernels.decision import Limits, decide_on_host
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure

_CHUNK = 2**17
"""Elements in a piece of work. Sums are taken by chunk, so threads cannot change their order."""

_PER_THREAD = 2**15
"""The fewest elements that are worth waking a thread for."""


class CpuBackend(CompiledBackend):
    staged_elements = 2**20

    def decide(self, sizes: Tensor, limits: Limits) -> Tensor:
        return decide_on_host(sizes, limits)

    def _measure(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device
    ) -> Measure:
        return _Measure(_Chunks(shapes, whole_rows=False), measure_kernel(dtype))

    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        return _Launch(_Chunks(shapes, whole_rows=program.shaped), columns)


class _Chunks:
    """Tensors, seen as matrices and cut into chunks."""

    def __init__(self, shapes: Sequence[Shape], *, whole_rows: bool) -> None:
        height, width = np.array(shapes, np.int64).T
        down = np.maximum(1, _CHUNK // np.maximum(1, width))
        across = np.maximum(1, width) if whole_rows else np.full_like(width, _CHUNK)
        abreast = np.maximum(1, -(-width // across))  # an empty tensor has a chunk too
        counts = np.maximum(1, -(-height // down)) * abreast
        self.firsts = np.cumsum(counts) - counts
        of = np.repeat(np.arange(len(counts)), counts)
        band, part = np.divmod(np.arange(len(of)) - self.firsts[of], abreast[of])
        top, start = band * down[of], part * across[of]
        bottom = np.minimum(top + down[of], height[of])
        stop = np.minimum(start + across[of], width[of])
        forwards = np.stack([of, width[of], top, bottom, start, stop], axis=1)
        self._orders = array("q", forwards.tobytes()), array("q", forwards[::-1].tobytes())
        self._starts = [order.buffer_info()[0] for order in self._orders]
        self.count = len(of)
        self._threads = max(1, int((height * width).sum()) // _PER_THREAD)

    def run(self, kernel: Kernel, tables: Sequence[int], *, backwards: bool = False) -> None:
        """`tables` has the fields of `Tables`."""
        job = array("q", [0, self.count, self._starts[backwards], *tables])
        run_together(kernel, job.buffer_info()[0], self._threads)


class _Measure:
    def __init__(self, chunks: _Chunks, kernel: Kernel) -> None:
        self._chunks, self._kernel = chunks, kernel
        self._by_chunk = torch.empty(chunks.count, 2, dtype=torch.float64, device="cpu")
        self._results = self._by_chunk.data_ptr(), *[0] * (len(Tables._fields) - 2)

    def __call__(self, grads: Sequence[Tensor | None], addresses: Tensor) -> Tensor:
        chunks = self._chunks
        chunks.run(self._kernel, (addresses.data_ptr(), *self._results))
        if chunks.count == len(grads):
            return self._by_chunk
        rows, sizes = self._by_chunk.numpy(), np.empty((len(grads), 2))
        with np.errstate(all="ignore"):  # infinity and NaN are results here
            sizes[:, 0] = np.add.reduceat(rows[:, 0], chunks.firsts)
            sizes[:, 1] = np.maximum.reduceat(rows[:, 1], chunks.firsts)
        return torch.from_numpy(sizes)


class _Launch:
    def __init__(self, chunks: _Chunks, columns: Columns) -> None:
        self._chunks = chunks
        rows = zip(*columns[1:], strict=True)
        self._fields = array("q", [tensor.data_ptr() for row in rows for tensor in row])
        self._next_steps = array("f", [0]) * len(columns[1])
        self._own_tables = self._fields.buffer_info()[0], self._next_steps.buffer_info()[0]

    def __call__(self, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
        kind, weights, chunks = job.result, columns[1], self._chunks
        if kind is Result.STORED:
            self._run(job, arguments, arguments.broadcasts, backwards=True)
            return []
        dtype = torch.float64 if kind.is_summed else job.program.weights.dtype
        shapes = kind.shapes(weights[0].shape)
        outputs = [weights[0].new_empty((len(weights), *shape), dtype=dtype) for shape in shapes]
        others = [*arguments.broadcasts, *([] if kind.is_summed else outputs[:1])]
        if kind is Result.VALUES:
            self._run(job, arguments, others, backwards=True)
            return outputs
        sums = outputs[-1].numpy()
        by_chunk = np.zeros((chunks.count, *sums.shape[1:]), sums.dtype)
        self._run(job, arguments, others, results=by_chunk.ctypes.data, backwards=kind.stores)
        by_chunk = by_chunk[::-1] if kind.stores else by_chunk
        with np.errstate(all="ignore"):
            if kind.is_summed:
                np.add.reduceat(by_chunk, chunks.firsts, out=sums)
            else:  # the tensors have one shape, and reduceat is slow down columns
                by_chunk.reshape(len(sums), -1, sums.shape[1]).sum(axis=1, out=sums)
        return outputs

    def _run(
        self,
        job: Pass,
        arguments: Arguments,
        others: Sequence[Tensor],
        *,
        results: int = 0,
        backwards: bool = False,
    ) -> None:
        """`others` have a first dimension with an entry for each parameter.

        A pass runs `backwards` to begin with the gradients that are still in the cache.
        """
        # The addresses of the inputs come first in `places`, and then a row for each tensor.
        places = array("q", map(Tensor.data_ptr, arguments.inputs))
        if others:
            spans = [(each.data_ptr(), each.nbytes // len(each)) for each in others]
            rows = range(len(self._next_steps))
            places.extend([start + row * size for row in rows for start, size in spans])
        numbers, inputs = array("d", arguments.numbers), places.buffer_info()[0]
        addresses, sizes, first, decision, steps, keys = arguments[:6]
        tables = (
            *(addresses.data_ptr() + 8 * first, results, *self._own_tables),
            *(inputs, inputs + 8 * len(arguments.inputs), sizes.data_ptr() + 16 * first),
            *(decision.data_ptr(), steps.data_ptr(), keys.data_ptr(), numbers.buffer_info()[0]),
        )
        self._chunks.run(pass_kernel(job), tables, backwards=backwards)
        if arguments.advance:
            memmove(steps.data_ptr(), self._own_tables[1], 4 * len(self._next_steps))
