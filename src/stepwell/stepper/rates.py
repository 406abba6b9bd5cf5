"""Each group's rate is the base rate times its `lr_scale`, and nothing else may set it."""

import torch
from torch import Tensor

from stepwell.compat.devices import table_device
from stepwell.distributed.shards import local
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import number
from stepwell.runtime.resume import INITIAL, as_plain, note_initial

_NEED_OURS = "ema_decay", "adaptive_clip", "cautious_decay"


def check_agreement(recipe: Recipe, optimizer: torch.optim.Optimizer) -> None:
    """For an optimizer that the user has built, of whose options a Stepper sets only the rate."""
    groups, config = optimizer.param_groups, recipe.optimizer
    for key, value in config.model_dump(include=set(recipe.written), exclude_defaults=True).items():
        held = [as_plain(group.get(key)) for group in groups]
        is_set = any(key in group for group in groups) or key in _NEED_OURS
        if key not in ("name", "lr") and is_set and as_plain(value) not in held:
            raise TrainingError(
                f"the recipe has optimizer.{key}={value}, and the optimizer that was given has "
                f"{held[0]}; set it in one place"
            )


def with_optimizers_own(recipe: Recipe, optimizer: torch.optim.Optimizer) -> Recipe:
    """With the optimizer's own peaks, where the recipe leaves them out."""
    groups, own = optimizer.param_groups, {}
    if any(group.get("lr") is None for group in groups):
        raise TrainingError(f"this {type(optimizer).__name__} has no lr to schedule; give it one")
    if "lr" not in recipe.written:
        rates, default = list(map(_peak, groups)), as_plain(optimizer.defaults.get("lr"))
        own["lr"] = default if default in rates and default else max(rates, default=0.0)
    if "weight_decay" not in recipe.written and recipe.schedule.weight_decay_shape != "constant":
        own["weight_decay"] = max(group.get("weight_decay", 0.0) for group in groups)
    return recipe.with_options(**own) if own else recipe


def _peak(group: Group) -> float:
    """The base rate that the group was built for. A schedule may have moved its `lr` since."""
    built = group.get(INITIAL, {}) if "lr_scale" in group else {}
    if not isinstance(built.get("lr"), float):
        built = {**group, "lr": group.get("initial_lr", group["lr"])}
    return float(built["lr"] / scale) if (scale := built.get("lr_scale", 1)) else 0.0


class Rates:
    def __init__(self, optimizer: torch.optim.Optimizer, peak: float) -> None:
        self._optimizer, self._native = optimizer, isinstance(optimizer, Optimizer)
        self._written: list[float] = []
        self._tensors: dict[int, tuple[Tensor, int, float]] = {}
        """For each group whose rate is a tensor: that tensor, its version and its value."""
        plain = [group for group in optimizer.param_groups if "lr_scale" not in group]
        rates = {float(group["lr"]) for group in plain}
        if len(rates) > 1 and not (peak > 0 and peak in rates):
            raise TrainingError(
                f"the optimizer's groups have the rates {sorted(rates)}, and none is the recipe's "
                f"{peak}; give each group an lr_scale, its factor on the recipe's rate"
            )
        for group in plain:
            group["lr_scale"] = float(group["lr"]) / peak if len(rates) > 1 else 1.0
            if self._native and "peak_lr" in group:
                group["peak_lr"] = peak * group["lr_scale"]
            note_initial(group, {key: group[key] for key in group.keys() & {"lr_scale", "peak_lr"}})

    def check(self) -> None:
        """Raise if anything else has set a rate since `write`."""
        for index, group in enumerate(self._optimizer.param_groups):
            is_new = index >= len(self._written)
            if is_new and "lr_scale" in group:
                continue
            expected = self._optimizer.defaults["lr"] if is_new else self._written[index]
            if not self._holds(index, group["lr"], expected):
                raise TrainingError(
                    f"the lr of group {index} was set to {float(group['lr'])}, but the Stepper "
                    "sets every rate; edit the group's lr_scale, or call step(lr=...), and attach "
                    "no scheduler"
                )

    def write(self, base: float) -> None:
        groups = self._optimizer.param_groups
        self._written = [base * number("lr_scale", g.setdefault("lr_scale", 1.0)) for g in groups]
        for index, (group, rate) in enumerate(zip(groups, self._written, strict=True)):
            if self._native and group["capturable"] and not isinstance(group["lr"], Tensor):
                device = next((table_device(local(p).device) for p in group["params"]), None)
                group["lr"] = torch.empty((), dtype=torch.float64, device=device)
            if not isinstance(lr := group["lr"], Tensor):
                group["lr"] = rate
            elif not self._is_as_written(index, lr, rate):
                # A CUDA graph reads the tensor where it is. Groups may share the first one given.
                if index not in self._tensors or lr is not self._tensors[index][0]:
                    group["lr"] = lr = torch.empty_like(lr)
                self._tensors[index] = lr.fill_(rate), lr._version, rate

    def _holds(self, index: int, lr: float | Tensor, rate: float) -> bool:
        return (isinstance(lr, Tensor) and self._is_as_written(index, lr, rate)) or bool(lr == rate)

    def _is_as_written(self, index: int, lr: Tensor, rate: float) -> bool:
        """Known without a wait for the device."""
        tensor, *written = self._tensors.get(index, (None,))
        return lr is tensor and written == [lr._version, rate]
