"""Cuts tensors into chunks and runs the kernels on them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.kernels.cpu.compile import measure_kernel, update_kernel
from stepwell.kernels.cpu.threads import Kernel, run_together
from stepwell.kernels.layout import in_memory_order, is_walkable, overlap, pieces
from stepwell.kernels.program import Columns, Measure, Program, Update

_CHUNK = 2**17
"""Elements in a piece of work. A norm is summed by chunk, so threads cannot change its order."""

_PER_THREAD = 2**15
"""The fewest elements that are worth waking a thread for."""

_STAGED = 2**20
"""The most elements that are copied at once from a tensor that a kernel cannot walk."""


class NumbaBackend:
    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure:
        return _Measure(grads)

    def prepare_update(self, program: Program, columns: Columns) -> Update:
        return _Update(program, columns)


class _Launch:
    """The walkable tensors at `indices` of some columns, cut into chunks.

    The first column's tensors, the gradients, may be elsewhere each time.
    """

    def __init__(self, columns: Columns, indices: Sequence[int]) -> None:
        self.indices = np.array(indices)
        sizes = np.array([columns[0][index].numel() for index in indices], np.int64)
        counts = np.maximum(1, -(-sizes // _CHUNK))  # an empty tensor has a chunk too
        self.firsts = np.cumsum(counts) - counts
        owner = np.repeat(np.arange(len(sizes)), counts)
        start = (np.arange(len(owner)) - self.firsts[owner]) * _CHUNK
        stop = np.minimum(start + _CHUNK, sizes[owner])
        self.chunks = np.stack([self.indices[owner], start, stop], axis=1)
        self.most_threads = max(1, int(sizes.sum()) // _PER_THREAD)
        self._addresses = np.array([list(map(Tensor.data_ptr, c)) for c in columns]).T.copy()

    def run(self, kernel: Kernel, grads: Sequence[Tensor], numbers: NDArray[np.floating]) -> None:
        self._addresses[:, 0] = list(map(Tensor.data_ptr, grads))
        tables = (table.ctypes.data for table in (self.chunks, self._addresses, numbers))
        job = np.array([0, len(self.chunks), *tables], np.int64)
        run_together(kernel, job.ctypes.data, min(self.most_threads, torch.get_num_threads()))


class _Measure:
    def __init__(self, grads: Sequence[Tensor]) -> None:
        self._scattered: list[int] = []
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index, grad in enumerate(grads):
            walkable = is_walkable([grad])
            (by_dtype.setdefault(grad.dtype, []) if walkable else self._scattered).append(index)
        self._launches = [
            (measure_kernel(dtype), _Launch([grads], indices))
            for dtype, indices in by_dtype.items()
        ]

    @np.errstate(over="ignore", invalid="ignore")  # infinity and NaN are results here
    def __call__(self, grads: Sequence[Tensor]) -> Tensor:
        results = np.empty((len(grads), 2))
        for kernel, launch in self._launches:
            by_chunk = np.empty((len(launch.chunks), 2))
            launch.run(kernel, grads, by_chunk)
            results[launch.indices, 0] = np.add.reduceat(by_chunk[:, 0], launch.firsts)
            results[launch.indices, 1] = np.maximum.reduceat(by_chunk[:, 1], launch.firsts)
        for index in self._scattered:
            copies = ([piece.contiguous()] for (piece,) in pieces([grads[index]], _STAGED))
            parts = np.concatenate([_Measure(copy)(copy).numpy() for copy in copies])
            results[index] = parts[:, 0].sum(), parts[:, 1].max()
        return torch.from_numpy(results)


class _Update:
    def __init__(self, program: Program, columns: Columns) -> None:
        self._program = program
        walkable = [is_walkable(row) for row in zip(*columns, strict=True)]
        direct = [index for index, yes in enumerate(walkable) if yes]
        self._scattered = [index for index, yes in enumerate(walkable) if not yes]
        self._launch = _Launch(columns, direct) if direct else None
        if self._launch is not None:
            if overlap([columns[1][index] for index in direct]):
                # Parameters that share memory are updated one after the other, as in torch.
                self._launch.most_threads = 1
            else:
                # Backwards, because the gradients that were measured last are still in the cache.
                self._launch.chunks = self._launch.chunks[::-1].copy()

    def __call__(self, columns: Columns, scalars: Tensor, skip: Tensor) -> None:
        if skip:
            return
        if self._launch is not None:
            kernel = update_kernel(self._program, scalars.shape[1])
            self._launch.run(kernel, columns[0], scalars.contiguous().numpy())
            torch.autograd.graph.increment_version(list(chain(*columns[1:])))
        for index in self._scattered:
            row = [column[index] for column in columns]
            for piece in pieces(in_memory_order(row, like=row[1]), _STAGED):
                copies = [[tensor.contiguous()] for tensor in piece]
                _Update(self._program, copies)(copies, scalars[index : index + 1], skip)
                for tensor, (copy,) in zip(piece[1:], copies[1:], strict=True):
                    tensor.copy_(copy)
