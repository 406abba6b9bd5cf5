"""NorMuon (Li et al. 2025, algorithm 1): Muon, with each neuron's update scaled as Adam would."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.optim.common.matrices import Matrices, MatrixView
from stepwell.optim.muon import Coefficients, Muon, MuonRule
from stepwell.rule import Batch, Beta, BroadcastInput, Element
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer

_ROW_SQUARES = "second_momentum_buffer"
_TINY = 1e-10


@dataclass(frozen=True)
class NorMuonRule(MuonRule):
    lr: float = 2e-2
    weight_decay: float = 0.0
    _: KW_ONLY
    beta2: Beta = 0.95

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        view = MatrixView.of(shape, self.matrices)
        return {_ROW_SQUARES: (*view.stack, view.rows, 1)}

    def _scale(self, batch: Batch, view: MatrixView, direction: BroadcastInput) -> BroadcastInput:
        """One over each row's running RMS, times what gives each matrix its norm back."""
        squares = batch.means(self._square, direction=direction)[0]
        squares = squares.reshape(len(squares), *view.stack, view.rows, -1).mean(dim=-1)
        average = batch.read(_ROW_SQUARES).squeeze(-1).lerp(squares, 1 - self.beta2)
        batch.write(_ROW_SQUARES, average.unsqueeze(-1))
        inverses, parts, scales = 1 / (average.sqrt() + _TINY), self._parts(view), []
        for square, inverse in zip(
            squares.split(parts, -1), inverses.split(parts, -1), strict=True
        ):
            norm = _norm(square * inverse.square(), view.columns) + _TINY
            rows = square.shape[-1]
            if self.adjust_lr_fn == "match_rms_adamw":  # the paper's: an RMS of exactly 0.2
                wanted: Tensor | float = min(rows, view.columns) ** 0.5
            else:
                wanted = _norm(square, view.columns)
            scales.append(inverse * (self._adjustment(rows, view.columns) * wanted / norm))
        return view.for_each_row(torch.cat(scales, dim=-1))

    def _square(self, e: Element, direction: Tensor) -> Tensor:
        return direction.square()


def _norm(row_means: Tensor, columns: int) -> Tensor:
    """The Frobenius norm of matrices, from the mean square of each row."""
    return (row_means.sum(dim=-1, keepdim=True) * columns).sqrt()


@register_optimizer("normuon")
class NorMuon(Muon):
    """Muon with a running mean square for each row, to even out neurons' updates (Li et al. 2025).

    It takes Muon's arguments, with other defaults: `lr=0.02` and `weight_decay=0`.

    Args:
        beta2: The decay rate of the rows' mean squares.
    """

    rule = NorMuonRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-2,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        use_muon: bool = True,
        matrices: Matrices = "all",
        split: Sequence[int] | None = None,
        adamw_lr: float | None = 3e-4,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        beta2: float = 0.95,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))
