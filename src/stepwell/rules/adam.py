"""Adam (Kingma and Ba 2015), AdamW (Loshchilov and Hutter 2019), AMSGrad (Reddi et al. 2018)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class AdamRule:
    amsgrad: bool = False
    l2: bool = False
    """Add the decay to the gradient, as Adam does, rather than shrink the weight."""

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    def coefficients(self, options: Mapping[str, Any], step: Tensor) -> Sequence[Tensor | float]:
        lr, (beta1, beta2) = options["lr"], options["betas"]
        decay = options["weight_decay"] if self.l2 else 1 - lr * options["weight_decay"]
        step_size = lr / (1 - beta1**step)
        unbias = (1 - beta2**step).rsqrt()
        # 1 - beta is taken here, in double precision: in fp32, 1 - 0.999 is off by 1e-5 of itself.
        return decay, beta1, 1 - beta1, beta2, 1 - beta2, step_size, unbias, options["eps"]

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor]]:
        decay, beta1, gain1, beta2, gain2, step_size, unbias, eps = coefficients
        if self.l2:
            grad = grad + decay * weight
        else:
            weight = decay * weight
        mean = beta1 * moments[0] + gain1 * grad
        square = beta2 * moments[1] + gain2 * grad * grad
        moments = [mean, square, square.maximum(moments[2])] if self.amsgrad else [mean, square]
        return weight - step_size * mean / (moments[-1].sqrt() * unbias + eps), moments
