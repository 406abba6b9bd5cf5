"""APOLLO (Zhu et al. 2025): the gradient itself, scaled as Adam scales a low-rank sketch of it.

Three details follow the outputs of the authors' package rather than the paper, since published
settings assume them: the update is scaled by the root of `scale`; eps and the limit on the norm's
growth act before bias correction; and decay follows the update.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rules.adam import AdamRule
from stepwell.rules.base import (
    Batch,
    Element,
    Moment,
    Options,
    Rule,
    Spread,
    Statistics,
    decay_rate,
    ema,
)

_GROWTH = 1.01
_TINY = 1e-8


@dataclass(frozen=True)
class ApolloFallbackRule(AdamRule):
    """AdamW for what is not projected, with eps and decay placed as they are for the rest."""

    def apply(self, batch: Batch, options: Options) -> None:
        decay = 1 - decay_rate(options)
        first, second = (1 - beta**batch.step for beta in options["betas"])
        lr = decay * options["lr"] * (1 if options["correct_bias"] else first / second.sqrt())
        self.descend(batch, options["betas"], lr, decay, options["eps"] / second.sqrt())


@dataclass(frozen=True)
class ApolloRule(Rule):
    shaped = True
    fallback: ApolloFallbackRule
    rank: int
    svd: bool
    proj_type: str

    @property
    def moments(self) -> tuple[Moment, ...]:
        return ()

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) == 2 and shape.numel() else self.fallback

    def statistics(self, shape: torch.Size) -> tuple[Statistics, ...]:
        channels, width = shape if self._rows_are_channels(shape) else shape[::-1]
        rank = min(self.rank, *shape) if self.svd else self.rank
        return (
            Statistics(self.fallback.moments, (rank, channels), exact=False),
            Statistics((Moment("update_norm"),), ()),
            *([Statistics((Moment("projection"),), (rank, width))] if self.svd else []),
        )

    def apply(self, batch: Batch, options: Options) -> None:
        kept_moments, kept_norm, *_ = self.statistics(batch.shape)
        by_row = self._rows_are_channels(batch.shape)
        grad = batch.values(self._gradient)
        channels = grad.mT if by_row else grad  # each column is a channel
        sketch = self._projection(batch, grad, options) @ channels

        beta1, beta2 = options["betas"]
        mean, square = batch.read(kept_moments)
        mean, square = ema(mean, sketch, beta1), ema(square, sketch.square(), beta2)
        batch.write(kept_moments, mean, square)
        over = (1,) if options["scale_type"] == "channel" else (1, 2)
        scaled = mean / (square.sqrt() + options["eps"])
        scales = _norm(scaled, over) / (_norm(sketch, over) + _TINY)

        gain = math.sqrt(options["scale"])
        early_gain, late_gain = (gain, 1.0) if options["scale_front"] else (1.0, gain)
        lengths = _norm(grad, (2,)).mT if by_row else _norm(grad, (1,))
        norm = early_gain * _norm(scales * lengths, (1, 2)).flatten()
        (previous,) = batch.read(kept_norm)
        limiter = torch.ones_like(norm)
        if not options["disable_nl"]:
            # From a norm of 0, as on the first step, no growth could ever lead anywhere.
            growth = (norm / (previous + _TINY) / _GROWTH).where(previous > 0, 1.0)
            limiter = 1 / growth.clamp(min=1)
        batch.write(kept_norm, norm * limiter)

        decay = 1 - decay_rate(options)
        step_size = options["lr"] * early_gain * late_gain * limiter.to(batch.step)
        if options["correct_bias"]:
            step_size *= (1 - beta2**batch.step).sqrt() / (1 - beta1**batch.step)
        scales = scales.expand_as(lengths)
        batch.update(self._update, decay, step_size, Spread(scales.mT if by_row else scales))

    def _gradient(self, e: Element) -> Tensor:
        return e.grad

    def _update(self, e: Element, decay: Tensor, lr: Tensor, scale: Tensor) -> Sequence[Tensor]:
        return (decay * (e.weight - lr * (scale * e.grad)),)

    def _rows_are_channels(self, shape: Sequence[int]) -> bool:
        """The other dimension is the one that is projected away."""
        tall = shape[0] >= shape[1]
        return {"std": tall, "reverse_std": not tall, "right": True, "left": False}[self.proj_type]

    def _projection(self, batch: Batch, grad: Tensor, options: Options) -> Tensor:
        """Each parameter's (rank, width) matrix. Whether one is due makes the host wait."""
        by_row, gap = self._rows_are_channels(batch.shape), options["update_proj_gap"]
        updates = [int(step) - 1 for step in batch.step.tolist()]
        if not self.svd:
            size = self.rank, batch.shape[by_row]
            periods = [update // gap for update in updates]
            drawn = {period: _gaussian(size, options["seed"], period) for period in set(periods)}
            return torch.stack([drawn[period] for period in periods]).to(grad)
        kept = self.statistics(batch.shape)[2]
        (projection,) = batch.read(kept)
        for index, update in enumerate(updates):
            if update % gap == 0 or not projection[index].any():
                # A step that will be skipped must not fail here.
                left, _, right = torch.linalg.svd(grad[index].nan_to_num(0, 0, 0), False)
                projection[index] = (right if by_row else left.mT)[: kept.shape[0]]
        batch.write(kept, projection)
        return projection


def _gaussian(size: tuple[int, int], seed: int, period: int) -> Tensor:
    """N(0, 1 / rank). It is drawn on the CPU, to be the same on every device."""
    generator = torch.Generator().manual_seed((seed * 1_000_003 + period) % 2**32)
    return torch.randn(size, generator=generator, device="cpu") / math.sqrt(size[0])


def _norm(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    """torch's vector_norm is several times slower over any but the last dimension."""
    return tensor.square().sum(dims, keepdim=True).sqrt()
