"""A matrix of averaged squares, kept as its row and column means (Shazeer and Stern 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepwell.rule import Batch, BroadcastInput


def factor_shapes(name: str, shape: torch.Size) -> dict[str, tuple[int, ...]]:
    """The two statistics that stand for a matrix, or for a stack in the last two dimensions."""
    return {f"{name}_row": tuple(shape[:-1]), f"{name}_col": (*shape[:-2], shape[-1])}


def inverse_root_factors(
    batch: Batch, name: str, means: Sequence[Tensor], eps: float, beta: float | Tensor
) -> tuple[BroadcastInput, BroadcastInput]:
    """Advance the row and column averages, and return the factors of the estimate's inverse root.

    `beta` is one number, or a vector with a number for each parameter.
    """
    if isinstance(beta, Tensor):
        beta = beta.view(-1, *[1] * (means[0].dim() - 1))
    averages = []
    for statistic, mean in zip((f"{name}_row", f"{name}_col"), means, strict=True):
        averages.append((beta * batch.read(statistic) + (1 - beta) * (mean + eps)).to(mean.dtype))
        batch.write(statistic, averages[-1])
    rows, columns = averages
    # Beside a huge row, an idle one would underflow to 0, whose inverse root is infinite.
    rows = (rows / rows.mean(dim=-1, keepdim=True)).clamp(min=torch.finfo(rows.dtype).tiny)
    return BroadcastInput(rows.rsqrt().unsqueeze(-1)), BroadcastInput(columns.rsqrt().unsqueeze(-2))


def update_clip(mean_square: Tensor, threshold: float) -> Tensor:
    """The factor that keeps the RMS of an update within `threshold`."""
    return (mean_square.sqrt() / threshold).clamp(min=1).reciprocal()
