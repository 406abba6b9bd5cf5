"""CAME (Luo et al. 2023, algorithm 2): Adafactor, steered by its confidence in the momentum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule, Spread, decay_rate


@dataclass(frozen=True)
class CAMERule(Rule):
    """For matrices, or stacks of them in the last two dimensions."""

    shaped = True
    slow: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (Moment("exp_avg", decay_is_slow=self.slow),)

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        sides = {"row": tuple(shape[:-1]), "col": (*shape[:-2], shape[-1])}
        return {f"exp_avg_{kind}_{side}": sides[side] for kind in ("sq", "res") for side in sides}

    def for_shape(self, shape: torch.Size) -> Rule:
        return self if len(shape) >= 2 and shape.numel() else UnfactoredCAMERule(self.slow)

    def apply(self, batch: Batch, options: Options) -> None:
        (beta1, beta2, beta3), (eps1, eps2) = options["betas"], options["eps"]
        scales = _factors(batch, "exp_avg_sq", batch.means(self._square), eps1, beta2)
        clip = _clip(batch.mean(self._scaled_square, *scales), options)
        inputs = *scales, clip, beta1, 1 - beta1
        instability = batch.means(self._instability, *inputs)
        confidence = _factors(batch, "exp_avg_res", instability, eps2, beta3)
        batch.update(self._update, options["lr"], 1 - decay_rate(options), *confidence, *inputs)

    def _square(self, e: Element) -> Tensor:
        return e.grad * e.grad

    def _scaled_square(self, e: Element, row: Tensor, column: Tensor) -> Tensor:
        return (e.grad * row * column).square()

    def _direction_and_mean(self, e: Element, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        row, column, clip, beta1, gain1 = inputs
        direction = e.grad * row * column * clip
        return direction, beta1 * e["exp_avg"] + gain1 * direction

    def _instability(self, e: Element, *inputs: Tensor) -> Tensor:
        direction, mean = self._direction_and_mean(e, *inputs)
        return (direction - mean).square()

    def _update(self, e: Element, *inputs: Tensor) -> Sequence[Tensor]:
        lr, decay, row, column, *rest = inputs
        _, mean = self._direction_and_mean(e, *rest)
        return decay * e.weight - lr * (mean * row * column), mean


@dataclass(frozen=True)
class UnfactoredCAMERule(Rule):
    """For vectors and scalars, which have a whole second moment and no confidence term."""

    slow: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg", decay_is_slow=self.slow), Moment("exp_avg_sq", signed=False)

    def apply(self, batch: Batch, options: Options) -> None:
        beta1, beta2, _ = options["betas"]
        inputs = beta2, 1 - beta2, options["eps"][0]
        clip = _clip(batch.mean(self._scaled_square, *inputs), options)
        decay = 1 - decay_rate(options)
        batch.update(self._update, options["lr"], decay, clip, beta1, 1 - beta1, *inputs)

    def _square(self, e: Element, beta2: Tensor, gain2: Tensor, eps: Tensor) -> Tensor:
        return beta2 * e["exp_avg_sq"] + gain2 * (e.grad * e.grad + eps)

    def _scaled_square(self, e: Element, *inputs: Tensor) -> Tensor:
        return e.grad * e.grad / self._square(e, *inputs)

    def _update(self, e: Element, *inputs: Tensor) -> Sequence[Tensor]:
        lr, decay, clip, beta1, gain1, *rest = inputs
        square = self._square(e, *rest)
        mean = beta1 * e["exp_avg"] + gain1 * (e.grad / square.sqrt() * clip)
        return decay * e.weight - lr * mean, mean, square


def _factors(
    batch: Batch, name: str, means: Sequence[Tensor], eps: float, beta: float
) -> tuple[Spread, Spread]:
    """Advance a rank-1 estimate of a matrix, and return the factors of its inverse root."""
    averages = []
    for statistic, mean in zip((f"{name}_row", f"{name}_col"), means, strict=True):
        averages.append(beta * batch.read(statistic) + (1 - beta) * (mean + eps))
        batch.write(statistic, averages[-1])
    rows, columns = averages
    rows = rows / rows.mean(dim=-1, keepdim=True)
    return Spread(rows.rsqrt().unsqueeze(-1)), Spread(columns.rsqrt().unsqueeze(-2))


def _clip(mean_square: Tensor, options: Options) -> Tensor:
    clip: Tensor = 1 / (mean_square.sqrt() / options["clip_threshold"]).clamp(min=1)
    return clip
