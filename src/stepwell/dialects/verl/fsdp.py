"""verl's `FSDPOptimizerConfig`."""

from typing import Annotated, Literal

from stepwell.dialects.base import Context, Data, present, schedule
from stepwell.dialects.optimizers import optimizer
from stepwell.dialects.verl.base import Verl
from stepwell.recipe.fields import AnyCase, Fraction, Number

_Curve = Annotated[Literal["constant", "cosine"], AnyCase]


class VerlFSDP(Verl):
    dialect = "verl-fsdp"
    target = "FSDPOptimizerConfig"
    own_keys = frozenset({"zero_indexed_step"})

    optimizer: str = "AdamW"
    optimizer_impl: str = "torch.optim"
    min_lr_ratio: Fraction = 0.0
    warmup_style: _Curve | None = None
    lr_scheduler_type: _Curve = "constant"
    num_cycles: Number = 0.5
    zero_indexed_step: bool = True
    # The SFT trainer had keys of its own until verl 0.6, and a cosine by default.
    warmup_steps_ratio: Fraction | None = None
    lr_scheduler: Annotated[Literal["cosine"], AnyCase] | None = None

    def sections(self, context: Context) -> Data:
        keys, given = self, self.model_fields_set
        is_sft = given & {"warmup_steps_ratio", "lr_scheduler"}
        if is_sft or present(["model.partial_pretrain"], context.parent):
            keys = self.model_copy(update={"lr_scheduler_type": "cosine"})
        if self.warmup_steps_ratio is not None:
            keys = keys.model_copy(update={"lr_warmup_steps_ratio": self.warmup_steps_ratio})
        return {
            "optimizer": self._optimizer(context),
            "schedule": keys._schedule(context),
            "clip": self.clip(context),
            "no_decay": "nothing",
        }

    def _optimizer(self, context: Context) -> Data:
        settings: Data = {"lr": self.lr, "weight_decay": self.weight_decay}
        if any(word in self.optimizer.lower() for word in ("adam", "ademamix")):
            settings["betas"] = self.betas
        else:
            self.unused(context, ["betas"], f"on {self.optimizer}; use override_optimizer_config")
        arguments = self.override_optimizer_config
        if "ademamix" in self.optimizer.lower() and "betas" not in arguments:
            context.notes.append("AdEMAMix takes three betas; the third is its own, 0.9999")
            settings["betas"] = (*self.betas, 0.9999)
        name = f"{self.optimizer_impl}.{self.optimizer}"
        return optimizer(context, "optimizer", name, arguments=arguments, **settings)

    def _schedule(self, context: Context) -> Data:
        total = self.total(context)
        warmup = self.warmup(context, total)
        if self.warmup_style is not None:
            context.deprecated("warmup_style", "lr_scheduler_type")
        if (self.warmup_style or self.lr_scheduler_type) == "constant":
            ignored = "min_lr_ratio", "num_cycles", "zero_indexed_step"
            self.unused(context, ignored, "on a constant schedule")
            return schedule("constant", total, warmup)
        total, ahead = self.needed(total, "a cosine schedule"), int(not self.zero_indexed_step)
        return schedule(
            "cosine",
            total,
            warmup,
            warmup_offset=ahead,
            decay_start=warmup - ahead,
            decay_steps=max(1, total - warmup),
            min_lr_ratio=self.min_lr_ratio,
            cycles=self.num_cycles,
        )
