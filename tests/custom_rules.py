"""Rules as a user would write them, with public names only."""

from dataclasses import dataclass

import stepwell
from stepwell.rule import Beta


@dataclass(frozen=True)
class RMSpropRule(stepwell.Rule):
    lr: float = 1e-2
    alpha: Beta = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0

    def state(self):
        return {"square_avg": stepwell.State(signed=False)}

    def update(self, e):
        grad = e.grad + self.weight_decay * e.weight if self.weight_decay else e.grad
        square = self.alpha * e["square_avg"] + (1 - self.alpha) * grad.square()
        weight = e.weight - self.lr * grad / (square.sqrt() + self.eps)
        return {"weight": weight, "square_avg": square}


class RMSprop(stepwell.Optimizer):
    rule = RMSpropRule


def transcendental(weight, grad, start, step, lr, decay, power):
    """The same code runs traced, and on plain tensors as the reference."""
    size = (grad.abs() + 1).log() * (-grad.square()).exp() + (grad.abs() + 0.5).pow(power)
    pull = (weight - start) * (1 / step).exp().log() * (-0.5) ** step
    return (1 - lr * decay) * weight - lr * (grad.sign() * size + pull + grad**3)


@dataclass(frozen=True)
class TranscendentalRule(stepwell.Rule):
    lr: float = 1e-2
    weight_decay: float = 0.1
    power: float = 0.7

    def state(self):
        return {"start": stepwell.State(from_weights=True, min_bits=32), "last": stepwell.State()}

    def update(self, e):
        options = self.lr, self.weight_decay, self.power
        return {
            "weight": transcendental(e.weight, e.grad, e["start"], e.step, *options),
            "last": e.grad,
        }


class Transcendental(stepwell.Optimizer):
    rule = TranscendentalRule
