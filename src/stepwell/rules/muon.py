"""Muon (Jordan et al. 2024): momentum, orthogonalised by a Newton-Schulz iteration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule, Spread, decay_rate
from stepwell.rules.adam import AdamRule


@dataclass(frozen=True)
class MuonFallbackRule(AdamRule):
    """AdamW, under options of its own, for what Muon does not take."""

    def apply(self, batch: Batch, options: Options) -> None:
        super().apply(batch, options["adamw"])


@dataclass(frozen=True)
class MuonRule(Rule):
    shaped = True
    fallback: MuonFallbackRule
    slow: bool = False
    nesterov: bool = True

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (Moment("momentum_buffer", decay_is_slow=self.slow),)

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) == 2 and shape.numel() else self.fallback

    def apply(self, batch: Batch, options: Options) -> None:
        gains = options["momentum"], 1 - options["momentum"]
        direction = orthogonalised(batch.values(self._direction, *gains), options)
        rows, columns = batch.shape
        if options["adjust_lr_fn"] == "match_rms_adamw":  # Liu et al. 2025
            lr = options["lr"] * 0.2 * math.sqrt(max(rows, columns))
        else:
            lr = options["lr"] * math.sqrt(max(1, rows / columns))
        batch.update(self._update, lr, 1 - decay_rate(options), Spread(direction), *gains)

    def _momentum(self, e: Element, beta: Tensor, gain: Tensor) -> Tensor:
        return beta * e["momentum_buffer"] + gain * e.grad

    def _direction(self, e: Element, beta: Tensor, gain: Tensor) -> Tensor:
        momentum = self._momentum(e, beta, gain)
        return beta * momentum + gain * e.grad if self.nesterov else momentum

    def _update(self, e: Element, *inputs: Tensor) -> Sequence[Tensor]:
        lr, decay, direction, *gains = inputs
        return decay * e.weight - lr * direction, self._momentum(e, *gains)


def orthogonalised(matrices: Tensor, options: Options) -> Tensor:
    """Each matrix with its singular values pushed towards 1."""
    a, b, c = options["ns_coefficients"]
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=options["eps"])
    if x.is_cuda and x.dtype == torch.float32:
        x = x.bfloat16()  # precise enough, as the authors found; but slow on most CPUs
    for _ in range(options["ns_steps"]):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
