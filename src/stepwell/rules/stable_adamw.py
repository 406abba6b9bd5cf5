"""StableAdamW (Wortsman et al. 2023): AdamW with Adafactor's update clipping."""

from dataclasses import dataclass

from torch import Tensor

from stepwell.rule import Batch, Element, Options, decay_rate
from stepwell.rules.adam import AdamRule, next_square


@dataclass(frozen=True)
class StableAdamWRule(AdamRule):
    """Each tensor's rate is divided by the RMS of g / sqrt(v), where that is above 1."""

    def apply(self, batch: Batch, options: Options) -> None:
        beta2, eps = options["betas"][1], options["eps"]
        unbias = 1 / (1 - beta2**batch.step)
        rms = batch.mean(self._surprise, beta2, 1 - beta2, unbias, eps**2).sqrt()
        damping = 1 / rms.where(rms > 1, 1.0)
        decay = 1 - damping * decay_rate(options)
        self.descend(batch, options["betas"], damping * options["lr"], decay, eps)

    def _surprise(self, e: Element, *numbers: Tensor) -> Tensor:
        beta2, gain2, unbias, floor = numbers
        return e.grad * e.grad / (next_square(e, e.grad, beta2, gain2) * unbias).maximum(floor)
