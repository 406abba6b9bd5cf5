"""optimi's conventions, which Lion and StableAdamW follow: fully decoupled decay, and `beta1`."""

from collections.abc import Sequence

from stepwell.errors import OptimizerError
from stepwell.rule import Rule
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import number, options_of


class DecoupledRule(Rule):
    """With `decouple_lr`, decay follows the schedule, not its peak (Loshchilov, Hutter 2019)."""

    decouple_lr: bool
    max_lr: float | None

    def __post_init__(self) -> None:
        if self.decouple_lr and self.max_lr == 0:
            raise OptimizerError("max_lr=0 is out of range with decouple_lr; give the peak rate")

    def decay_rate(self) -> float:
        """The share of a weight that decay takes in one step."""
        rate = self.lr / self.max_lr if self.decouple_lr and self.max_lr else self.lr
        return rate * self.weight_decay


class DecoupledOptimizer(Optimizer):
    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        if defaults["max_lr"] is None:
            defaults["max_lr"] = number("lr", defaults["lr"])

    def _complete_group(self, group: Group) -> None:
        if group["max_lr"] is None:
            group["max_lr"] = self.defaults["max_lr"]
        if "beta1" in group or "beta2" in group:  # as optimi's groups spell them
            first, second = options_of(self.rule)["betas"].checked(group["betas"])
            group["betas"] = group.pop("beta1", first), group.pop("beta2", second)
