"""Lion (Chen et al. 2023, algorithm 2)."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule, decay_rate


@dataclass(frozen=True)
class LionRule(Rule):
    slow: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (Moment("exp_avg", decay_is_slow=self.slow),)

    def apply(self, batch: Batch, options: Options) -> None:
        beta1, beta2 = options["betas"]
        gains = beta1, 1 - beta1, beta2, 1 - beta2
        batch.update(self._update, options["lr"], 1 - decay_rate(options), *gains)

    def _update(self, e: Element, *numbers: Tensor) -> Sequence[Tensor]:
        lr, decay, beta1, gain1, beta2, gain2 = numbers
        direction = (beta1 * e["exp_avg"] + gain1 * e.grad).sign()
        return decay * e.weight - lr * direction, beta2 * e["exp_avg"] + gain2 * e.grad
