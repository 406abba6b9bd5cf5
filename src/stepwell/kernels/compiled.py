"""What the compiled backends share: tensors that a kernel cannot walk go through copies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.kernels.layout import in_memory_order, is_walkable, overlap, pieces
from stepwell.kernels.program import Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.kernels.uploads import addresses_of
from stepwell.precision.fields import BLOCK, as_matrix

Shape = tuple[int, int]


class CompiledBackend(ABC):
    staged_elements: int
    """The most that are copied at once, unless their order matters."""

    @abstractmethod
    def _measure(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device
    ) -> Measure:
        """For gradients that each fill one stretch of memory."""

    @abstractmethod
    def _launch(self, program: Program, columns: Columns, shapes: Sequence[Shape]) -> Launch:
        """For tensors that a kernel can walk as matrices of `shapes`."""

    def prepare_measure(self, grads: Sequence[Tensor], dtype: torch.dtype) -> Measure:
        if all(is_walkable([grad]) for grad in grads):
            return self._measure([(1, grad.numel()) for grad in grads], dtype, grads[0].device)
        return self._measure_copies

    def prepare(self, program: Program, columns: Columns) -> Launch:
        # Parameters that share memory are updated one after the other, as in torch.
        if overlap(columns[1]) or not all(map(program.can_walk, zip(*columns, strict=True))):
            return self._launch_copies
        shapes = [_walked_shape(program, weight.shape) for weight in columns[1]]
        launch = self._launch(program, columns, shapes)
        return partial(_zero_where_missing, launch) if program.shaped else launch

    def _measure_copies(self, grads: Sequence[Tensor | None], addresses: Tensor) -> Tensor:
        sizes = addresses.new_zeros((len(grads), 2), dtype=torch.float64)
        for row, grad in zip(sizes, grads, strict=True):
            for (piece,) in [] if grad is None else pieces([grad], self.staged_elements):
                copy = [piece.contiguous()]
                (part,) = self.prepare_measure(copy, piece.dtype)(
                    copy, addresses_of(copy, piece.device)
                )
                row.copy_(torch.stack([row[0] + part[0], row[1].maximum(part[1])]))
        return sizes

    def _launch_copies(self, job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
        outputs = job.zeros(len(columns[1]), columns[1][0])
        for index, row in enumerate(zip(*columns, strict=True)):
            if row[0] is None:
                continue
            device, limit = row[1].device, self.staged_elements
            for part in (
                [row] if job.program.ordered else pieces(in_memory_order(row, row[1]), limit)
            ):
                copies = [[tensor.to(device).contiguous()] for tensor in part]
                own = arguments.of(index, addresses_of(copies[0], device))
                results = self.prepare(job.program, copies)(job, copies, own)
                for output, (result,) in zip(outputs, results, strict=True):
                    output[index] += result
                if job.result.stores:
                    for tensor, (copy,) in zip(part[1:], copies[1:], strict=True):
                        tensor.copy_(copy)
        if arguments.advance:
            arguments.steps.add_(arguments.moving())
        return outputs


def _walked_shape(program: Program, shape: torch.Size) -> Shape:
    """Rows are kept apart only where they matter, since one long row is walked fastest."""
    height, width = as_matrix(shape)
    by_row = program.shaped or (program.blocked and width % BLOCK)
    return (height, width) if by_row else (1, height * width)


def _zero_where_missing(
    launch: Launch, job: Pass, columns: Columns, arguments: Arguments
) -> Sequence[Tensor]:
    """A kernel writes no values or row sums for a parameter that has no gradient."""
    outputs = launch(job, columns, arguments)
    if job.result in (Result.MARGINS, Result.VALUES):
        for index in [index for index, grad in enumerate(columns[0]) if grad is None]:
            for output in outputs:
                output[index].zero_()
    return outputs
