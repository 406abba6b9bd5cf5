"""verl's `VeOmniOptimizerConfig`."""

import math
from typing import Annotated, Literal

from stepwell.dialects.base import Context, Data, schedule
from stepwell.dialects.verl.base import Verl
from stepwell.recipe.fields import AnyCase, Number

_LINEAR_FLOOR = 1e-7


class VerlVeOmni(Verl):
    dialect = "verl-veomni"
    target = "VeOmniOptimizerConfig"
    own_keys = frozenset({"lr_min", "lr_start", "lr_decay_ratio"})

    optimizer: Annotated[Literal["adamw", "anyprecision_adamw", "muon"], AnyCase] = "adamw"
    lr_min: Number = 0.0
    lr_start: Number = 0.0
    lr_decay_ratio: Number = 1.0
    lr_scheduler_type: Annotated[Literal["constant", "cosine", "linear"], AnyCase] = "constant"

    def sections(self, context: Context) -> Data:
        self.unused(context, ["lr_warmup_steps"], "under VeOmni; use lr_warmup_steps_ratio")
        self.unused(context, ["override_optimizer_config"], "under VeOmni")
        return {
            "optimizer": self._optimizer(context),
            "schedule": self._schedule(context),
            "clip": self.clip(context),
            "no_decay": "nothing",
        }

    def _optimizer(self, context: Context) -> Data:
        section = {"lr": self.lr, "weight_decay": self.weight_decay}
        if self.optimizer == "muon":
            context.notes.append("muon runs with torch's defaults, and AdamW at the same rate")
            return {"name": "muon", **section, "adamw_lr": self.lr, "adamw_betas": self.betas}
        bits = 16 if self.optimizer == "anyprecision_adamw" else 32
        return {"name": "adamw", **section, "betas": self.betas, "state_bits": bits}

    def _schedule(self, context: Context) -> Data:
        total, name = self.total(context), self.lr_scheduler_type
        warmup, settings = self.warmup_by_ratio(total), {"warmup_start_lr": self.lr_start}
        if name == "cosine":
            end = math.floor(self.needed(total, "a cosine schedule") * self.lr_decay_ratio)
            length = 0 if end < warmup else max(1, end - warmup)
            settings |= {"min_lr": self.lr_min, "decay_steps": length}
        else:
            self.unused(context, ["lr_min", "lr_decay_ratio"], f"on a {name} schedule")
        if name == "linear":
            self.needed(total, "a linear schedule")
            context.notes.append(f"VeOmni's linear schedule never falls below {_LINEAR_FLOOR}")
            settings |= {"min_lr": _LINEAR_FLOOR, "clamp": True}
        return schedule(name, total, warmup, **settings)
