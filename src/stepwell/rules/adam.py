"""Adam (Kingma and Ba 2015), AdamW (Loshchilov and Hutter 2019), AMSGrad (Reddi et al. 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule, decay_rate


@dataclass(frozen=True)
class AdamRule(Rule):
    slow: bool = False
    amsgrad: bool = False
    l2: bool = False
    """Add the decay to the gradient, as Adam does, rather than shrink the weight."""

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (
            Moment("exp_avg", decay_is_slow=self.slow, divided_by="exp_avg_sq"),
            Moment("exp_avg_sq", signed=False),
            *([Moment("max_exp_avg_sq", signed=False)] if self.amsgrad else []),
        )

    def apply(self, batch: Batch, options: Options) -> None:
        decay = options["weight_decay"] if self.l2 else 1 - decay_rate(options)
        self.descend(batch, options["betas"], options["lr"], decay, options["eps"])

    def descend(
        self,
        batch: Batch,
        betas: Sequence[float],
        lr: float | Tensor,
        decay: float | Tensor,
        eps: float | Tensor,
    ) -> None:
        beta1, beta2 = betas
        step_size = lr / (1 - beta1**batch.step)
        unbias = (1 - beta2**batch.step).rsqrt()
        # 1 - beta is taken here, in double precision: in fp32, 1 - 0.999 is off by 1e-5 of itself.
        gains = beta1, 1 - beta1, beta2, 1 - beta2
        batch.update(self._update, decay, step_size, unbias, eps, *gains)

    def _update(self, e: Element, *numbers: Tensor) -> Sequence[Tensor]:
        decay, step_size, unbias, eps, beta1, gain1, beta2, gain2 = numbers
        weight, grad = (
            (e.weight, e.grad + decay * e.weight) if self.l2 else (decay * e.weight, e.grad)
        )
        moments = [beta1 * e["exp_avg"] + gain1 * grad, next_square(e, grad, beta2, gain2)]
        if self.amsgrad:
            moments.append(moments[1].maximum(e["max_exp_avg_sq"]))
        return weight - step_size * moments[0] / (moments[-1].sqrt() * unbias + eps), *moments


def next_square(e: Element, grad: Tensor, beta2: Tensor, gain2: Tensor) -> Tensor:
    """A term that would be denormal is slow to make, so it is raised to a normal one.

    Dropping it would leave a live first moment over nothing but eps, which may be tiny too.
    """
    size, least = grad.abs(), (2 * torch.finfo(grad.dtype).tiny / gain2).sqrt()
    size = size.clamp(min=least).where(size > 0, size)
    return beta2 * e["exp_avg_sq"] + gain2 * size * size
