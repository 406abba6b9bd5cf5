"""transformers' `TrainingArguments`, versions 4 and 5, which TRL's configs are too."""

import math
from collections.abc import Mapping
from typing import Any

from stepwell.dialects.base import Context, Data, misspelling, of_run
from stepwell.dialects.hf.keys import TrainerKeys
from stepwell.dialects.hf.schedules import PLATEAU, checked_type, curve

_TELLING = (
    *("learning_rate", "lr_scheduler_type", "num_train_epochs", "per_device_train_batch_size"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)


class Transformers(TrainerKeys):
    hints = (
        *("lr_scheduler_type", "lr_scheduler_kwargs", "optim_args", "optim_target_modules"),
        *("num_train_epochs", "per_device_train_batch_size", "per_device_eval_batch_size"),
        *("model_name_or_path", "adam_epsilon", "logging_steps", "report_to", "hub_model_id"),
        *("save_strategy", "save_steps", "save_total_limit", "eval_strategy", "eval_steps"),
    )

    optim: str = "adamw_torch_fused"
    lr_scheduler_type: str = "linear"

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        own = block.keys() <= cls.model_fields.keys()
        telling = bool(block.keys() & {"max_steps", "optim", "max_grad_norm"})
        if isinstance(block.get("optim"), dict):
            return False
        return (own and telling) or any(misspelling(key, _TELLING) for key in block)

    def translate(self, context: Context) -> Data:
        return self.sections(context, "optim", self.optim) | {"schedule": self.schedule(context)}

    def schedule(self, context: Context) -> Data:
        kind = checked_type("lr_scheduler_type", self.lr_scheduler_type, evaluates=True)
        total = context.length(self.max_steps)
        # These two schedules have no warm-up, so they need no step count for a ratio either.
        warmup = self.warmup(context, total or (1 if kind in ("constant", PLATEAU) else None))
        return curve(context, kind, total, warmup, self.lr_scheduler_kwargs)

    def warmup(self, context: Context, total: int | None) -> int:
        if not self.warmup_steps:
            return math.ceil(of_run(self.warmup_ratio or 0, total, "warmup_ratio", "max_steps"))
        if self.warmup_ratio and self.warmup_ratio != self.warmup_steps:
            context.notes.append("warmup_ratio has no effect while warmup_steps is positive")
        if self.warmup_steps < 1:
            return math.ceil(of_run(self.warmup_steps, total, "warmup_steps", "max_steps"))
        return int(self.warmup_steps)
