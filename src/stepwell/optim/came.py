"""CAME, with came-pytorch's arguments and defaults."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from stepwell.rule import is_slow
from stepwell.rules.came import CAMERule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, number, several


class CAME(Optimizer):
    """One full moment, and factored ones for the rest. It takes stepwell's `Extras`.

    `eps` is added to the squared gradient and to the instability. `betas` are those of the
    momentum, the squared gradient and the instability.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "betas": betas,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, extras)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {
            "betas": several("betas", group["betas"], 3, below=1),
            "eps": several("eps", group["eps"], 2, positive=True),
            "clip_threshold": number("clip_threshold", group["clip_threshold"], positive=True),
        }

    def _rule(self, options: Mapping[str, Any]) -> CAMERule:
        return CAMERule(is_slow(options["betas"][0]))
