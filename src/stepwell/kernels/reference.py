"""The backend in plain torch. It runs on any device, and waits only for one without float64."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.compat.devices import widened, widest_float
from stepwell.kernels.decision import Limits, Slot, decide_on_device, decide_on_host
from stepwell.kernels.graph import Graph, Leaf
from stepwell.kernels.layout import in_memory_order, pieces
from stepwell.kernels.program import Evaluated, Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Columns, Launch, Measure
from stepwell.precision.fields import BLOCK, as_matrix, from_blocks, to_blocks
from stepwell.precision.rounding import Dither, Noise, nearest, step_keys

_SUM_WIDTH = 4096


class ReferenceBackend:
    def prepare_measure(self, grads: Sequence[Tensor], dtype: torch.dtype) -> Measure:
        return _measure

    def decide(self, sizes: Tensor, limits: Limits) -> Tensor:
        return (decide_on_host if sizes.is_cpu else decide_on_device)(sizes, limits)

    def prepare(self, program: Program, columns: Columns) -> Launch:
        return _launch


def coefficients(graph: Graph, arguments: Arguments, dtype: torch.dtype) -> Tensor:
    """A row for each parameter, and a column for each of the graph's outputs."""
    step = widened(arguments.steps) + 1

    def leaf(kind: Leaf, key: Any) -> Tensor:
        match kind:
            case Leaf.CONSTANT | Leaf.NUMBER:
                return step.new_full((), key if kind is Leaf.CONSTANT else arguments.numbers[key])
            case Leaf.INPUT:
                return arguments.inputs[int(key)].to(step)
            case Leaf.FACTOR:
                return arguments.decision[Slot.FACTOR]
            case Leaf.PEAK:
                return arguments.sizes[arguments.rows, 1]
        return step

    columns = [column.expand_as(step) for column in graph.evaluate(leaf)]
    table = torch.stack(columns, dim=1) if columns else step.new_empty(len(step), 0)
    return table.to(arguments.steps.device, dtype)


@dataclass(frozen=True)
class _Inputs:
    """What a pass gets for one parameter."""

    coefficients: Tensor
    broadcasts: Sequence[Tensor]
    key: Tensor | None
    moving: Tensor


def _launch(job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
    table = coefficients(job.coefficients, arguments, job.program.weights.dtype)
    seeds, starts = arguments.keys.unbind(1)
    keys = step_keys(seeds, starts, arguments.steps.int() + 1) if job.noisy else None
    moving, outputs = arguments.moving(), job.zeros(len(table), columns[1][0])
    for index, tensors in enumerate(zip(*columns, strict=True)):
        if tensors[0] is not None:
            key = None if keys is None else keys[index]
            broadcasts = [each[index] for each in arguments.broadcasts]
            inputs = _Inputs(table[index], broadcasts, key, moving[index])
            _run(job, tensors, inputs, [output[index] for output in outputs])
    if arguments.advance:
        arguments.steps.add_(moving)
    return outputs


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


def _run(job: Pass, tensors: Sequence[Tensor], inputs: _Inputs, outputs: list[Tensor]) -> None:
    device, (_, width) = tensors[1].device, as_matrix(tensors[1].shape)
    for tile in _tiles(job.program, tensors):
        views = [view.to(device) for view in tile.views]  # the state may be on the host
        fields, terms = _evaluate(job, tile, views, inputs, width)
        for index, blocks in fields.items():
            old = views[index]
            new = from_blocks(blocks, old.numel() // tile.shape[0]).reshape(old.shape)
            tile.views[index].copy_(new.where(inputs.moving, old))  # 0 * NaN would be NaN
        if job.result is Result.MONITORED:
            sums = torch.stack([_sum(each.to(outputs[0]).flatten()) for each in terms])
            outputs[0] += sums.where(inputs.moving, 0)
        if job.result.stores:
            continue
        values = from_blocks(terms[0], tile.shape[1])
        if job.result is Result.TOTAL:
            outputs[0] += _sum(values.to(outputs[0]).flatten())
        elif job.result is Result.MARGINS:
            outputs[0][tile.rows] += values.sum(dim=1)
            outputs[1][tile.columns] += values.sum(dim=0)
        else:
            outputs[0][tile.rows, tile.columns] = values


def _evaluate(
    job: Pass, tile: _Tile, views: Sequence[Tensor], inputs: _Inputs, width: int
) -> Evaluated:
    blocks = [
        to_blocks(view.reshape(tile.shape[0], -1).contiguous(), field.per)
        for view, field in zip(views, job.program.fields, strict=True)
    ]
    device, spare = blocks[0].device, -tile.shape[1] % BLOCK
    column = torch.arange(tile.columns.start, tile.columns.stop + spare, device=device)
    column = column.view(-1, BLOCK)
    noise: Noise = nearest
    if inputs.key is not None:
        row = torch.arange(tile.rows.start, tile.rows.stop, device=device).view(-1, 1, 1)
        noise = Dither(inputs.key, (row * width + column).to(torch.int32))

    def leaf(kind: Leaf, key: Any) -> Tensor:
        if kind is Leaf.BROADCAST:
            part = tile.of(inputs.broadcasts[key])
            return to_blocks(part) if part.shape[1] > 1 else part[..., None]
        table = inputs.coefficients
        return table.new_full((), key) if kind is Leaf.CONSTANT else table[key]

    def padded(value: Tensor) -> Tensor:
        return value.where(column < tile.columns.stop, 0) if spare else value

    return job.elements.evaluate(blocks, leaf, noise, padded)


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


def _measure(grads: Sequence[Tensor | None], addresses: Tensor) -> Tensor:
    sizes = addresses.new_zeros((len(grads), 2), dtype=torch.float64)
    parts = [
        (row, _measure_piece(piece))
        for row, grad in enumerate(grads)
        if grad is not None and grad.numel()
        for (piece,) in pieces(in_memory_order([grad], like=grad), _piece_size(grad))
    ]
    if parts:
        rows, measured = zip(*parts, strict=True)
        squares, peaks, units = widened(torch.stack(measured)).unbind(1)
        for row, square, peak in zip(rows, squares * units.square(), peaks, strict=True):
            sizes[row] = torch.stack([sizes[row, 0] + square, sizes[row, 1].maximum(peak)])
    return sizes


def _measure_piece(piece: Tensor) -> Tensor:
    """Its sum of squares, its largest magnitude, and the unit in which it was squared."""
    magnitudes = piece.abs().to(torch.promote_types(piece.dtype, widest_float(piece.device)))
    unit = torch.ones_like(peak := magnitudes.amax())
    if magnitudes.dtype == torch.float32:  # whose squares would overflow or vanish
        magnitudes /= (unit := peak.clamp(2.0**-100, 2.0**100))
    return torch.stack([_sum(magnitudes.flatten().square_()), peak, unit])


def _sum(values: Tensor) -> Tensor:
    """torch splits one long sum between its threads, but gives each short row to one of them."""
    whole = len(values) - len(values) % _SUM_WIDTH
    return values[:whole].view(-1, _SUM_WIDTH).sum(dim=1).sum() + values[whole:].sum()
