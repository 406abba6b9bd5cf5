"""The backend in plain torch. It runs on any device and never waits for it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.kernels.layout import in_memory_order, pieces
from stepwell.kernels.program import Columns, Measure, Program, Update, widest_float

_SUM_WIDTH = 4096


class ReferenceBackend:
    def prepare_measure(self, grads: Sequence[Tensor]) -> Measure:
        return lambda grads: torch.stack([_measure(grad) for grad in grads])

    def prepare_update(self, program: Program, columns: Columns) -> Update:
        return partial(_update, program)


def _update(program: Program, columns: Columns, scalars: Tensor, skip: Tensor) -> None:
    for *row, numbers in zip(*columns, scalars, strict=True):
        for piece in pieces(in_memory_order(row, like=row[1]), _piece_size(row[1])):
            for old, new in zip(piece[1:], program(piece, numbers.unbind()), strict=True):
                old.copy_(old.where(skip, new))  # a 0/1 factor would let NaN through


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
