"""The `hparams` block of dashtoon's HunyuanVideo trainer, with diffusers' schedules."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from stepwell.dialects.base import Arguments, Context, Data, Dialect
from stepwell.dialects.hf.schedules import SchedulerOptions, checked_type, curve
from stepwell.dialects.optimizers import optimizer
from stepwell.recipe.fields import AnyCase, Count, Number, PositiveCount


class HParams(Dialect):
    dialect = "hparams"
    marks = "hparams.optimizer_type", "hparams.optimizer_args", "gradient_precision", "flow_match"
    hints = "optimizer_args", "grad_clip_method"

    learning_rate: Number = 1e-4
    optimizer_type: str = "adamw"
    optimizer_args: Arguments = Field(default_factory=dict)
    max_grad_norm: Number = 1.0
    grad_clip_method: Annotated[Literal["norm", "value"], AnyCase] = "norm"
    lr_scheduler: str = "constant"
    lr_warmup_steps: Count = 0
    max_train_steps: PositiveCount | None = None

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        block = cls.prepared(dict(block))
        own = {"optimizer_args", "grad_clip_method", "max_train_steps"}
        if "learning_rate" in block and "total_steps" not in block:
            own |= {"optimizer_type", "lr_warmup_steps"}
        return not own.isdisjoint(block) and "use_fp32_params" not in block

    @classmethod
    def prepared(cls, block: Data) -> Data:
        return inner if isinstance(inner := block.get("hparams"), dict) else block

    def translate(self, context: Context) -> Data:
        name, arguments = self.optimizer_type, self.optimizer_args
        kind = checked_type("lr_scheduler", self.lr_scheduler)
        total, warmup = context.length(self.max_train_steps), self.lr_warmup_steps
        return {
            "optimizer": optimizer(
                context, "optimizer_type", name, arguments=arguments, lr=self.learning_rate
            ),
            "schedule": curve(context, kind, total, warmup, SchedulerOptions(), "max_train_steps"),
            "clip": {self.grad_clip_method: self.max_grad_norm},
            "no_decay": "nothing",
        }
