"""APOLLO (Zhu et al. 2025): the gradient itself, scaled as Adam scales a low-rank sketch of it.

Three details follow the outputs of the authors' package rather than the paper, since published
settings assume them: the update is scaled by the root of `scale`; eps and the limit on the norm's
growth act before bias correction; and decay follows the update.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule, Spread, decay_rate
from stepwell.rules.adam import AdamRule, next_square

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
class SketchRule(AdamRule):
    """Replaces a sketch with Adam's direction for it, before bias correction."""

    shaped = True

    def apply(self, batch: Batch, options: Options) -> None:
        beta1, beta2 = options["betas"]
        batch.update(self._update, options["eps"], beta1, 1 - beta1, beta2, 1 - beta2)

    def column_squares(self, batch: Batch) -> Tensor:
        return batch.means(self._square)[1] * batch.shape[0]

    def _square(self, e: Element) -> Tensor:
        return e.weight.square()

    def _update(self, e: Element, *numbers: Tensor) -> Sequence[Tensor]:
        eps, beta1, gain1, beta2, gain2 = numbers
        mean, square = beta1 * e["exp_avg"] + gain1 * e.grad, next_square(e, e.grad, beta2, gain2)
        return mean / (square.sqrt() + eps), mean, square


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

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        projection = {"projection": self._projection_shape(shape)} if self.svd else {}
        return {"update_norm": (), **projection}

    def sketch(self, shape: torch.Size) -> tuple[SketchRule, torch.Size]:
        """It has a column for each channel."""
        rank, width = self._projection_shape(shape)
        return SketchRule(self.fallback.slow), torch.Size([rank, shape.numel() // width])

    def apply(self, batch: Batch, options: Options) -> None:
        by_row, (adam, _) = self._rows_are_channels(batch.shape), self.sketch(batch.shape)
        sketch = batch.sketch(self._sketched(batch, self._projection(batch, options)))
        before = adam.column_squares(sketch)
        adam.apply(sketch, options)
        after = adam.column_squares(sketch)
        if options["scale_type"] == "tensor":
            before, after = before.sum(1, keepdim=True), after.sum(1, keepdim=True)
            squares = batch.mean(self._square)[:, None].to(before) * batch.shape.numel()
        else:
            squares = batch.means(self._square)[not by_row] * batch.shape[by_row]
        scales = after.sqrt() / (before.sqrt() + _TINY)

        gain = math.sqrt(options["scale"])
        norm = (scales.square() * squares).sum(1).sqrt() * (gain if options["scale_front"] else 1)
        previous, limiter = batch.read("update_norm"), torch.ones_like(norm)
        if not options["disable_nl"]:
            # From a norm of 0, as on the first step, no growth could ever lead anywhere.
            growth = (norm / (previous + _TINY) / _GROWTH).where(previous > 0, 1.0)
            limiter = 1 / growth.clamp(min=1)
        batch.write("update_norm", norm * limiter)

        step_size = options["lr"] * gain * limiter.to(batch.step)
        if options["correct_bias"]:
            first, second = (1 - beta**batch.step for beta in options["betas"])
            step_size *= second.sqrt() / first
        spread = Spread(scales.expand(-1, sketch.shape[1]).unsqueeze(2 if by_row else 1))
        batch.update(self._update, 1 - decay_rate(options), step_size, spread)

    def _sketched(self, batch: Batch, projection: Tensor) -> Tensor:
        by_row = self._rows_are_channels(batch.shape)
        if self.rank == 1 and batch.step.is_cpu:  # a pass beats BLAS's matrix-vector product
            weights = projection.expand(len(batch.step), -1, -1)
            means = batch.means(self._weighted, Spread(weights if by_row else weights.mT))
            return means[not by_row].unsqueeze(1) * batch.shape[by_row]
        # A random sketch is only an estimate. At a low rank, casting costs more than it saves.
        return batch.product(projection, transposed=by_row, rough=not self.svd and self.rank >= 32)

    def _weighted(self, e: Element, weight: Tensor) -> Tensor:
        return e.grad * weight

    def _gradient(self, e: Element) -> Tensor:
        return e.grad

    def _square(self, e: Element) -> Tensor:
        return e.grad.square()

    def _update(self, e: Element, decay: Tensor, lr: Tensor, scale: Tensor) -> Sequence[Tensor]:
        return (decay * (e.weight - lr * (scale * e.grad)),)

    def _rows_are_channels(self, shape: Sequence[int]) -> bool:
        """The other dimension is the one that is projected away."""
        tall = shape[0] >= shape[1]
        return {"std": tall, "reverse_std": not tall, "right": True, "left": False}[self.proj_type]

    def _projection_shape(self, shape: torch.Size) -> tuple[int, int]:
        rank = min(self.rank, *shape) if self.svd else self.rank
        return rank, shape[self._rows_are_channels(shape)]

    def _projection(self, batch: Batch, options: Options) -> Tensor:
        """A matrix for each parameter, or one for all. Whether one is due makes the host wait."""
        by_row, gap = self._rows_are_channels(batch.shape), options["update_proj_gap"]
        size = self._projection_shape(batch.shape)
        updates = [int(step) - 1 for step in batch.step.tolist()]
        if not self.svd:
            periods = [update // gap for update in updates]
            drawn = {period: _gaussian(size, options["seed"], period) for period in set(periods)}
            return torch.stack([drawn[p] for p in (drawn if len(drawn) == 1 else periods)])
        projection = batch.read("projection")
        unset = (~projection.flatten(1).any(1)).tolist()
        if due := [i for i, update in enumerate(updates) if update % gap == 0 or unset[i]]:
            grads = batch.values(self._gradient).nan_to_num(0, 0, 0)  # a skipped step must not fail
            for index in due:
                left, _, right = torch.linalg.svd(grads[index], full_matrices=False)
                projection[index] = (right if by_row else left.mT)[: size[0]]
            batch.write("projection", projection)
        return projection


def _gaussian(size: tuple[int, int], seed: int, period: int) -> Tensor:
    """N(0, 1 / rank). It is drawn on the CPU, to be the same on every device."""
    generator = torch.Generator().manual_seed((seed * 1_000_003 + period) % 2**32)
    return torch.randn(size, generator=generator, device="cpu") / math.sqrt(size[0])
