"""SGD with momentum (Polyak 1964), and Nesterov's form of it (Sutskever et al. 2013)."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stepwell.rule import Batch, Element, Moment, Options, Rule


@dataclass(frozen=True)
class SGDRule(Rule):
    momentum: bool = False
    slow: bool = False
    nesterov: bool = False
    l2: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (Moment("momentum_buffer", decay_is_slow=self.slow),) if self.momentum else ()

    def apply(self, batch: Batch, options: Options) -> None:
        gain = 1 - options["dampening"] * (batch.step > 1).to(batch.step)  # not on the first step
        batch.update(
            self._update, options["lr"], options["weight_decay"], options["momentum"], gain
        )

    def _update(self, e: Element, *numbers: Tensor) -> Sequence[Tensor]:
        lr, decay, beta, gain = numbers
        grad = e.grad + decay * e.weight if self.l2 else e.grad
        if not self.momentum:
            return (e.weight - lr * grad,)
        velocity = beta * e["momentum_buffer"] + gain * grad
        return e.weight - lr * (grad + beta * velocity if self.nesterov else velocity), velocity
