"""Cuts tensors into chunks and runs the kernels on them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.kernels.compiled import CompiledBackend, Shape
from stepwell.kernels.cpu.compile import Tables
from stepwell.kernels.cpu.kernels import measure_kernel, pass_kernel
from stepwell.kernels.cpu.threads import Kernel, run_together
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure

_CHUNK = 2**17
"""Elements in a piece of work. Sums are taken by chunk, so threads cannot change their order."""

_PER_THREAD = 2**15
"""The fewest elements that are worth waking a thread for."""


class NumbaBackend(CompiledBackend):
    staged_elements = 2**20

    def _measure(self, grads: Sequence[Tensor]) -> Measure:
        work = _Work([grads], [(1, grad.numel()) for grad in grads], whole_rows=False)
        return partial(_measure, work, measure_kernel(grads[0].dtype))

    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        return partial(_launch, _Work(columns, shapes, whole_rows=program.rule.shaped))


class _Work:
    """Tensors, seen as matrices and cut into chunks. The gradients may be elsewhere each time."""

    def __init__(self, columns: Columns, shapes: Sequence[Shape], *, whole_rows: bool) -> None:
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
        self.chunks = np.stack([of, width[of], top, bottom, start, stop], axis=1)
        self.backwards = self.chunks[::-1].copy()
        self._threads = max(1, int((height * width).sum()) // _PER_THREAD)
        self._addresses = np.array([list(map(Tensor.data_ptr, c)) for c in columns]).T.copy()

    def run(
        self, kernel: Kernel, grads: Sequence[Tensor], chunks: NDArray[np.int64], **tables: int
    ) -> None:
        self._addresses[:, 0] = list(map(Tensor.data_ptr, grads))
        addresses = Tables(self._addresses.ctypes.data, **tables)
        job = np.array([0, len(chunks), chunks.ctypes.data, *addresses], np.int64)
        run_together(kernel, job.ctypes.data, self._threads)


def _measure(work: _Work, kernel: Kernel, grads: Sequence[Tensor]) -> Tensor:
    by_chunk, results = np.empty((len(work.chunks), 2)), np.empty((len(grads), 2))
    work.run(kernel, grads, work.chunks, results=by_chunk.ctypes.data)
    with np.errstate(all="ignore"):  # infinity and NaN are results here
        results[:, 0] = np.add.reduceat(by_chunk[:, 0], work.firsts)
        results[:, 1] = np.maximum.reduceat(by_chunk[:, 1], work.firsts)
    return torch.from_numpy(results)


def _launch(work: _Work, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
    kind, (grads, weights, *_) = job.result, columns
    if kind is Result.STORED and arguments.skip:
        return []
    dtype = torch.float64 if kind is Result.TOTAL else job.program.weights.dtype
    shapes = kind.shapes(weights[0].shape)
    outputs = [weights[0].new_empty((len(weights), *shape), dtype=dtype) for shape in shapes]
    tables = {"scalars": arguments.scalars.data_ptr()}
    if arguments.keys is not None:
        tables["keys"] = arguments.keys.data_ptr()
    if others := [*arguments.spreads, *(outputs[:1] if kind is not Result.TOTAL else [])]:
        starts, steps = np.array([(t.data_ptr(), t.nbytes // len(t)) for t in others]).T
        addresses = starts + steps * np.arange(len(weights))[:, None]
        tables["others"] = addresses.ctypes.data
    if kind in (Result.STORED, Result.VALUES):
        # Backwards, because the gradients that were read last are still in the cache.
        work.run(pass_kernel(job), grads, work.backwards, **tables)
    else:
        sums = outputs[-1].numpy()
        by_chunk = np.zeros((len(work.chunks), *sums.shape[1:]), sums.dtype)
        work.run(pass_kernel(job), grads, work.chunks, results=by_chunk.ctypes.data, **tables)
        with np.errstate(all="ignore"):
            if kind is Result.TOTAL:
                np.add.reduceat(by_chunk, work.firsts, out=sums)
            else:  # the tensors have one shape, and reduceat is slow down columns
                by_chunk.reshape(len(sums), -1, sums.shape[1]).sum(axis=1, out=sums)
    return outputs
