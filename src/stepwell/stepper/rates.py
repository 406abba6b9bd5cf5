"""Each group's rate is the base rate times its `lr_scale`, and nothing else may set it."""

import torch

from stepwell.errors import TrainingError
from stepwell.runtime.options import number


class Rates:
    def __init__(self, optimizer: torch.optim.Optimizer, peak: float) -> None:
        self._optimizer = optimizer
        self._written: list[float] = []
        plain = [group for group in optimizer.param_groups if "lr_scale" not in group]
        rates = {float(group["lr"]) for group in plain}
        if len(rates) > 1 and not (peak > 0 and peak in rates):
            raise TrainingError(
                f"the optimizer's groups have the rates {sorted(rates)}, and none is the recipe's "
                f"{peak}; give each group an lr_scale, its factor on the recipe's rate"
            )
        for group in plain:
            group["lr_scale"] = float(group["lr"]) / peak if len(rates) > 1 else 1.0
            if "peak_lr" in group:  # the rate at which Muon's second rate is at its own peak
                group["peak_lr"] = peak * group["lr_scale"]

    def check(self) -> None:
        """Raise if anything else has set a rate since `write`."""
        for index, group in enumerate(self._optimizer.param_groups):
            is_new = index >= len(self._written)
            if is_new and "lr_scale" in group:
                continue
            expected = self._optimizer.defaults["lr"] if is_new else self._written[index]
            if group["lr"] != expected:
                raise TrainingError(
                    f"the lr of group {index} was set to {float(group['lr'])}, but the Stepper "
                    "sets every rate; edit the group's lr_scale, or call step(lr=...), and attach "
                    "no scheduler"
                )

    def write(self, base: float) -> None:
        groups = self._optimizer.param_groups
        self._written = [base * number("lr_scale", g.setdefault("lr_scale", 1.0)) for g in groups]
        for group, rate in zip(groups, self._written, strict=True):
            if isinstance(group["lr"], torch.Tensor):  # an optimizer that keeps one needs one
                group["lr"] = torch.full_like(group["lr"], rate)
            else:
                group["lr"] = rate
