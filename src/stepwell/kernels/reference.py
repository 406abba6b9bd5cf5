"""The backend in plain torch. It runs on any device and never waits for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.kernels.layout import in_memory_order, pieces
from stepwell.kernels.program import Extent, Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure, widest_float
from stepwell.precision.fields import BLOCK, as_matrix, from_blocks, to_blocks
from stepwell.precision.rounding import Dither, Noise, nearest

_SUM_WIDTH = 4096


class ReferenceBackend:
    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure:
        return lambda grads: torch.stack([_measure(grad) for grad in grads])

    def prepare(self, program: Program, columns: Columns) -> Launch:
        return _launch


def _launch(job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
    rows = enumerate(zip(*columns, strict=True))
    results = [_run(job, tensors, arguments.of(index)) for index, tensors in rows]
    return [torch.stack(result) for result in zip(*results, strict=True)]


@dataclass(frozen=True)
class _Tile:
    """Views of a parameter's tensors, and the part of it, as a matrix, that they cover."""

    views: Sequence[Tensor]
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def of(self, matrix: Tensor) -> Tensor:
        """Its part of a matrix that has size 1 in any dimension along which it is the same."""
        matrix = matrix[self.rows] if len(matrix) > 1 else matrix
        return matrix[:, self.columns] if matrix.shape[1] > 1 else matrix


def _run(job: Pass, tensors: Sequence[Tensor], arguments: Arguments) -> Sequence[Tensor]:
    weight, (_, width) = tensors[1], as_matrix(tensors[1].shape)
    wide = widest_float(weight.device)
    dtype = wide if job.result is Result.TOTAL else job.program.weights.dtype
    outputs = [weight.new_zeros(shape, dtype=dtype) for shape in job.result.shapes(weight.shape)]
    for tile in _tiles(job.program, tensors):
        results = _evaluate(job, tile, arguments, width)
        if job.result is Result.STORED:
            for old, blocks in zip(tile.views[1:], results, strict=True):
                new = from_blocks(blocks, old.numel() // tile.shape[0]).reshape(old.shape)
                old.copy_(old.where(arguments.skip, new))  # a 0/1 factor would let NaN through
            continue
        values = from_blocks(results[0], tile.shape[1])
        if job.result is Result.TOTAL:
            outputs[0] += _sum(values.to(wide).flatten())
        elif job.result is Result.MARGINS:
            outputs[0][tile.rows] += values.sum(dim=1)
            outputs[1][tile.columns] += values.sum(dim=0)
        else:
            outputs[0][tile.rows, tile.columns] = values
    return outputs


def _evaluate(job: Pass, tile: _Tile, arguments: Arguments, width: int) -> Sequence[Tensor]:
    blocks = [
        to_blocks(view.reshape(tile.shape[0], -1).contiguous(), field.per)
        for view, field in zip(tile.views, job.program.fields, strict=True)
    ]
    scalars = iter(arguments.scalars[0])
    parts = (tile.of(spread[0]) for spread in arguments.spreads)
    spreads = (to_blocks(part) if part.shape[1] > 1 else part[..., None] for part in parts)
    inputs = [next(scalars if extent is Extent.PARAMETER else spreads) for extent in job.extents]

    device, spare = blocks[0].device, -tile.shape[1] % BLOCK
    column = torch.arange(tile.columns.start, tile.columns.stop + spare, device=device)
    column = column.view(-1, BLOCK)
    noise: Noise = nearest
    if arguments.keys is not None:
        row = torch.arange(tile.rows.start, tile.rows.stop, device=device).view(-1, 1, 1)
        noise = Dither(arguments.keys[0], (row * width + column).to(torch.int32))

    def padded(value: Tensor) -> Tensor:
        return value.where(column < tile.columns.stop, 0) if spare else value

    return job(blocks, inputs, noise, padded)


def _tiles(program: Program, tensors: Sequence[Tensor]) -> Iterator[_Tile]:
    weight, limit = tensors[1], _piece_size(tensors[1])
    if not weight.numel():
        return
    if not program.ordered:
        for piece in pieces(in_memory_order(tensors, like=weight), limit):
            yield _Tile(piece, slice(0, 1), slice(0, piece[0].numel()))
        return
    height, width = as_matrix(weight.shape)
    matrices = [torch.atleast_2d(tensor) for tensor in tensors]
    across = limit if weight.dim() <= 2 else width  # only a matrix's rows can be cut by a view
    for top in range(0, height, down := max(1, limit // width)):
        for left in range(0, width, across):
            rows, right = slice(top, min(top + down, height)), min(left + across, width)
            views = [
                matrix[rows, left // field.per : -(-right // field.per)]
                if across < width
                else matrix[rows]
                for matrix, field in zip(matrices, program.fields, strict=True)
            ]
            yield _Tile(views, rows, slice(left, right))


def _piece_size(tensor: Tensor) -> int:
    """Small enough for a CPU's cache; large enough to hide an accelerator's launches."""
    return 2**18 if tensor.is_cpu else 2**23


def _measure(grad: Tensor) -> Tensor:
    dtype = widest_float(grad.device)
    squares = peak = grad.new_zeros((), dtype=dtype)
    if grad.numel():
        for (piece,) in pieces(in_memory_order([grad], like=grad), _piece_size(grad)):
            magnitudes = piece.abs().to(dtype).flatten()
            peak = peak.maximum(magnitudes.amax())
            squares = squares + _sum(magnitudes.square_())
    return torch.stack([squares, peak])


def _sum(values: Tensor) -> Tensor:
    """torch splits one long sum between its threads, but gives each short row to one of them."""
    whole = len(values) - len(values) % _SUM_WIDTH
    return values[:whole].view(-1, _SUM_WIDTH).sum(dim=1).sum() + values[whole:].sum()
