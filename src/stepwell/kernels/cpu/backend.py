"""Cuts tensors into chunks and runs the kernels on them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.kernels.cpu.compile import Tables
from stepwell.kernels.cpu.kernels import measure_kernel, pass_kernel
from stepwell.kernels.cpu.threads import Kernel, run_together
from stepwell.kernels.layout import in_memory_order, is_walkable, overlap, pieces
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.storage.fields import BLOCK, as_matrix

_CHUNK = 2**17
"""Elements in a piece of work. Sums are taken by chunk, so threads cannot change their order."""

_PER_THREAD = 2**15
"""The fewest elements that are worth waking a thread for."""

_STAGED = 2**20
"""The most elements that are copied at once from a tensor that a kernel cannot walk."""


class NumbaBackend:
    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure:
        return _Measure(grads)

    def prepare(self, program: Program, columns: Columns) -> Launch:
        return _Launch(program, columns)


class _Work:
    """Walkable tensors, seen as matrices of `shapes` and cut into chunks.

    `shapes` is keyed by their indices in `columns`. Those of the first column, the gradients, may
    be elsewhere each time.
    """

    def __init__(
        self, columns: Columns, shapes: dict[int, tuple[int, int]], whole_rows: bool = False
    ) -> None:
        self.indices = np.array(list(shapes))
        height, width = np.array(list(shapes.values()), np.int64).T
        down = np.maximum(1, _CHUNK // np.maximum(1, width))
        across = np.maximum(1, width) if whole_rows else np.full_like(width, _CHUNK)
        abreast = np.maximum(1, -(-width // across))  # an empty tensor has a chunk too
        counts = np.maximum(1, -(-height // down)) * abreast
        self.firsts = np.cumsum(counts) - counts
        of = np.repeat(np.arange(len(counts)), counts)
        band, part = np.divmod(np.arange(len(of)) - self.firsts[of], abreast[of])
        top, start = band * down[of], part * across[of]
        bottom, stop = (
            np.minimum(top + down[of], height[of]),
            np.minimum(start + across[of], width[of]),
        )
        self.chunks = np.stack([self.indices[of], width[of], top, bottom, start, stop], axis=1)
        self.most_threads = max(1, int((height * width).sum()) // _PER_THREAD)
        self._addresses = np.array([list(map(Tensor.data_ptr, c)) for c in columns]).T.copy()

    def run(
        self, kernel: Kernel, grads: Sequence[Tensor], chunks: NDArray[np.int64], **tables: int
    ) -> None:
        self._addresses[:, 0] = list(map(Tensor.data_ptr, grads))
        addresses = Tables(self._addresses.ctypes.data, **tables)
        job = np.array([0, len(chunks), chunks.ctypes.data, *addresses], np.int64)
        run_together(kernel, job.ctypes.data, self.most_threads)


class _Measure:
    def __init__(self, grads: Sequence[Tensor]) -> None:
        self._scattered: list[int] = []
        shapes: dict[torch.dtype, dict[int, tuple[int, int]]] = {}
        for index, grad in enumerate(grads):
            if is_walkable([grad]):
                shapes.setdefault(grad.dtype, {})[index] = 1, grad.numel()
            else:
                self._scattered.append(index)
        self._work = [(measure_kernel(dtype), _Work([grads], shapes[dtype])) for dtype in shapes]

    @np.errstate(over="ignore", invalid="ignore")  # infinity and NaN are results here
    def __call__(self, grads: Sequence[Tensor]) -> Tensor:
        results = np.empty((len(grads), 2))
        for kernel, work in self._work:
            by_chunk = np.empty((len(work.chunks), 2))
            work.run(kernel, grads, work.chunks, results=by_chunk.ctypes.data)
            results[work.indices, 0] = np.add.reduceat(by_chunk[:, 0], work.firsts)
            results[work.indices, 1] = np.maximum.reduceat(by_chunk[:, 1], work.firsts)
        for index in self._scattered:
            copies = ([piece.contiguous()] for (piece,) in pieces([grads[index]], _STAGED))
            parts = np.concatenate([_Measure(copy)(copy).numpy() for copy in copies])
            results[index] = parts[:, 0].sum(), parts[:, 1].max()
        return torch.from_numpy(results)


class _Launch:
    def __init__(self, program: Program, columns: Columns) -> None:
        self._scattered: list[int] = []
        shapes = {}
        for index, row in enumerate(zip(*columns, strict=True)):
            if all(map(Tensor.is_contiguous, row)) or (not program.ordered and is_walkable(row)):
                height, width = as_matrix(row[1].shape)
                by_row = program.rule.shaped or (program.state_bits <= 8 and width % BLOCK)
                shapes[index] = (height, width) if by_row else (1, height * width)
            else:
                self._scattered.append(index)
        self._work = work = _Work(columns, shapes, program.rule.shaped) if shapes else None
        if work is not None:
            # Stores go backwards, because the gradients that were read last are still in the cache.
            self._store_order = work.chunks[::-1].copy()
            if overlap([columns[1][index] for index in shapes]):
                # Parameters that share memory are updated one after the other, as in torch.
                self._store_order, work.most_threads = work.chunks, 1

    def __call__(self, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
        if job.result is Result.STORED and arguments.skip:
            return []
        outputs = _outputs(job, columns[1])
        if self._work is not None:
            self._run(self._work, job, columns, arguments, outputs)
        for index in self._scattered:
            row = [column[index] for column in columns]
            for output, part in zip(
                outputs, _through_copies(job, row, arguments.of(index)), strict=True
            ):
                output[index] = part[0]
        return outputs

    def _run(
        self, work: _Work, job: Pass, columns: Columns, arguments: Arguments, outputs: list[Tensor]
    ) -> None:
        kind, chunks = job.result, work.chunks
        tables = {"scalars": arguments.scalars.data_ptr()}
        if arguments.keys is not None:
            tables["keys"] = arguments.keys.data_ptr()
        if others := [*arguments.spreads, *(outputs[:1] if kind is not Result.TOTAL else [])]:
            starts, steps = np.array([(t.data_ptr(), t.nbytes // len(t)) for t in others]).T
            addresses = starts + steps * np.arange(len(columns[0]))[:, None]
            tables["others"] = addresses.ctypes.data
        if kind is Result.STORED:
            work.run(pass_kernel(job), columns[0], self._store_order, **tables)
            torch.autograd.graph.increment_version(list(chain(*columns[1:])))
        elif kind is Result.VALUES:
            work.run(pass_kernel(job), columns[0], chunks, **tables)
        else:
            sums = outputs[-1].numpy()
            by_chunk = np.zeros((len(chunks), *sums.shape[1:]), sums.dtype)
            work.run(pass_kernel(job), columns[0], chunks, results=by_chunk.ctypes.data, **tables)
            with np.errstate(over="ignore", invalid="ignore"):
                sums[work.indices] = np.add.reduceat(by_chunk, work.firsts)


def _outputs(job: Pass, weights: Sequence[Tensor]) -> list[Tensor]:
    dtype = torch.float64 if job.result is Result.TOTAL else job.program.weights.dtype
    shapes = job.result.shapes(weights[0].shape)
    return [weights[0].new_empty((len(weights), *shape), dtype=dtype) for shape in shapes]


def _through_copies(job: Pass, row: Sequence[Tensor], arguments: Arguments) -> Sequence[Tensor]:
    """Run on contiguous copies of one parameter's tensors: in pieces, unless order matters."""
    parts = [row] if job.program.ordered else pieces(in_memory_order(row, like=row[1]), _STAGED)
    results = []
    for part in parts:
        copies = [[tensor.contiguous()] for tensor in part]
        results.append(_Launch(job.program, copies)(job, copies, arguments))
        if job.result is Result.STORED:
            for tensor, (copy,) in zip(part[1:], copies[1:], strict=True):
                tensor.copy_(copy)
    return [sum(rest, first) for first, *rest in zip(*results, strict=True)]
