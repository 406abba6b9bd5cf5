"""What the compiled backends share: tensors that a kernel cannot walk go through copies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.kernels.layout import in_memory_order, is_walkable, overlap, pieces
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.precision.fields import BLOCK, as_matrix

Shape = tuple[int, int]


class CompiledBackend(ABC):
    staged_elements: int
    """The most that are copied at once, unless their order matters."""

    @abstractmethod
    def _measure(self, grads: Sequence[Tensor]) -> Measure:
        """For walkable tensors of one dtype."""

    @abstractmethod
    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        """For tensors that a kernel can walk as matrices of `shapes`."""

    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure:
        if all(grad.dtype == grads[0].dtype and is_walkable([grad]) for grad in grads):
            return self._measure(grads)
        return lambda grads: torch.stack([self._measure_copies(grad) for grad in grads])

    def prepare(self, program: Program, columns: Columns) -> Launch:
        # Parameters that share memory are updated one after the other, as in torch.
        if overlap(columns[1]) or not all(map(program.can_walk, zip(*columns, strict=True))):
            return self._launch_copies
        shapes = [_walked_shape(program, weight.shape) for weight in columns[1]]
        return partial(_marking_writes, self._launch(program, columns, shapes))

    def _measure_copies(self, grad: Tensor) -> Tensor:
        copies = ([piece.contiguous()] for (piece,) in pieces([grad], self.staged_elements))
        parts = torch.cat([self._measure(copy)(copy) for copy in copies])
        return torch.stack([parts[:, 0].sum(), parts[:, 1].amax()])

    def _launch_copies(self, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
        rows = enumerate(zip(*columns, strict=True))
        results = [self._run_copies(job, row, arguments.of(index)) for index, row in rows]
        return [torch.cat(result) for result in zip(*results, strict=True)]

    def _run_copies(self, job: Pass, row: Sequence[Tensor], arguments: Arguments) -> list[Tensor]:
        parts = (
            pieces(in_memory_order(row, like=row[1]), self.staged_elements)
            if not job.program.ordered
            else [row]
        )
        results = []
        for part in parts:
            copies = [[tensor.contiguous()] for tensor in part]
            results.append(self.prepare(job.program, copies)(job, copies, arguments))
            if job.result is Result.STORED:
                for tensor, (copy,) in zip(part[1:], copies[1:], strict=True):
                    tensor.copy_(copy)
        return [sum(rest, first) for first, *rest in zip(*results, strict=True)]


def _walked_shape(program: Program, shape: torch.Size) -> Shape:
    """Rows are kept apart only where they matter, since one long row is walked fastest."""
    height, width = as_matrix(shape)
    by_row = program.rule.shaped or (program.state_bits <= 8 and width % BLOCK)
    return (height, width) if by_row else (1, height * width)


def _marking_writes(
    launch: Launch, job: Pass, columns: Columns, arguments: Arguments
) -> Sequence[Tensor]:
    """Autograd cannot see a write through a raw pointer. No graph holds the state."""
    results = launch(job, columns, arguments)
    if job.result is Result.STORED:
        torch.autograd.graph.increment_version(columns[1])
    return results
