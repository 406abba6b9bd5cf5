"""maxent-grpo's own loop, which reads transformers' keys in its own way."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from stepwell.dialects.base import Context, Data, needed, of_run, schedule
from stepwell.dialects.hf.keys import TrainerKeys

_CURVES = {
    **dict.fromkeys(["constant", "constant_with_warmup"], "constant"),
    **dict.fromkeys(["linear", "linear_decay", "linear_with_warmup"], "linear"),
}


class MaxentGRPO(TrainerKeys):
    dialect = "maxent-grpo"
    marks = "force_custom_loop", "train_grpo_objective", "kl_ctl_step_size"

    optim: str = "adamw_torch"
    lr_scheduler_type: str = "cosine"
    lr_scheduler_kwargs: Any = Field(default_factory=dict)

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        return [key for key in block if key in cls.marks or key.startswith("maxent_")]

    @classmethod
    def prepared(cls, block: Data) -> Data:
        """A limit of 0 or less is off."""
        off = str(block.get("max_grad_norm")).startswith("-")
        return block | {"max_grad_norm": 0} if off else block

    def translate(self, context: Context) -> Data:
        self.unused(context, ["lr_scheduler_kwargs"], "in maxent-grpo's loop")
        context.notes.append(
            "biases and norms are not decayed, as in transformers; maxent-grpo itself would decay "
            "the norms of Llama and Qwen"
        )
        total, asked = context.length(self.max_steps), self.lr_scheduler_type.strip().lower()
        name = _CURVES.get(asked, "cosine")
        if name == "cosine" != asked:
            context.notes.append(f"lr_scheduler_type={asked} is a plain cosine in maxent-grpo")
        if name != "constant":
            needed(total, f"a {name} schedule", "max_steps")
        rates = schedule(name, total, self.warmup(context, total))
        return self.sections(context, "optim", self.optim) | {"schedule": rates}

    def warmup(self, context: Context, total: int | None) -> int:
        if steps := int(self.warmup_steps or 0):
            self.unused(context, ["warmup_ratio"] if self.warmup_ratio else [], "with warmup_steps")
            return min(steps, total or steps)
        return math.floor(of_run(self.warmup_ratio or 0, total, "warmup_ratio", "max_steps"))
