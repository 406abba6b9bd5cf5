"""SpecForge's optimizer arguments, bare or under `training:`, with those of its APOLLO fork."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from stepwell.dialects.base import Context, Data, Dialect, present, schedule
from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Fraction, Number, PositiveCount
from stepwell.recipe.sources import read_beside

_APOLLO = {
    "rank": 1,
    "proj": "random",
    "scale_type": "tensor",
    "scale": 128,
    "update_proj_gap": 200,
    "proj_type": "std",
}
_MARKS = {"use_fp32_params", "ttt_length", "apollo_config"}
_DEFAULT_TOTAL = 800_000


class SpecForge(Dialect):
    dialect = "specforge"
    marks = (*_MARKS, "model.target_model_path", "model.draft_model_config")

    lr: Number | None = None
    learning_rate: Number = 1e-4
    weight_decay: Number = 0.0
    max_grad_norm: Number = 0.5
    total_steps: PositiveCount | None = None
    max_steps: PositiveCount | None = None
    num_epochs: Number | None = None
    warmup_ratio: Fraction = 0.015
    lr_scheduler: Annotated[Literal["cosine", "constant"], AnyCase] = "cosine"
    use_fp32_params: bool = True
    optimizer_type: Annotated[Literal["adamw", "adamw_8bit", "apollo"], AnyCase] = "adamw"
    optimizer_config: Data | str | None = None
    """APOLLO's settings, or the path of their JSON file."""
    apollo_config: Data | str | None = None
    optimizer_cpu_offload: bool = False

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        inner = cls.prepared(dict(block))
        drafts = str(inner.get("strategy")).lower() in ("eagle3", "peagle", "dflash", "domino")
        return present(cls.marks, {**inner, **block}) + ["strategy"] * drafts

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        if isinstance(inner := block.get("training"), dict):
            own = {
                "optimizer_config",
                "strategy",
                "num_epochs",
                "total_steps",
                "warmup_ratio",
                *_MARKS,
            }
            others = {"lr_scheduler_type", "optim", "num_train_epochs", "warmup_steps"}
            return not own.isdisjoint(inner) and others.isdisjoint(inner)
        if "lr" in block or ("learning_rate" in block and "warmup_steps" not in block):
            bare = {"total_steps", "optimizer_config"}
            bare |= {"warmup_ratio", "optimizer_type"} if "lr" in block else set()
            return not (bare | _MARKS).isdisjoint(block)
        return False

    @classmethod
    def prepared(cls, block: Data) -> Data:
        return inner if isinstance(inner := block.get("training"), dict) else block

    def translate(self, context: Context) -> Data:
        self.unused(context, ["optimizer_cpu_offload"], "here; the state stays with the weights")
        return {
            "optimizer": self._optimizer(context),
            "schedule": self._schedule(context),
            "clip": {"norm": self.max_grad_norm},
            "no_decay": "nothing",
        }

    def _optimizer(self, context: Context) -> Data:
        rate = self.learning_rate if self.lr is None else self.lr
        section = {"name": self.optimizer_type, "lr": rate, "weight_decay": self.weight_decay}
        if not self.use_fp32_params:
            section["master_bits"] = 16
            context.notes.append("without fp32 masters, bf16 weights are rounded stochastically")
        if self.optimizer_type != "apollo":
            self.unused(context, ["optimizer_config", "apollo_config"], "unless on apollo")
            return section
        settings: object = self.optimizer_config or self.apollo_config or {}
        if isinstance(settings, str):
            settings = read_beside(settings, context.folder)
        if not isinstance(settings, dict):
            raise RecipeError('APOLLO\'s JSON holds no settings; write them as in {"rank": 1}')
        return {**section, **_APOLLO, **settings}

    def _schedule(self, context: Context) -> Data:
        horizon = context.length(self.total_steps, self.max_steps)
        if horizon is None and self.num_epochs is not None:
            raise RecipeError(
                "num_epochs gives no step count without the data; set total_steps, or give "
                "total_steps= (--steps)"
            )
        horizon = horizon or _DEFAULT_TOTAL
        run = context.total_steps or min(horizon, self.max_steps or horizon)
        warmup = math.floor(self.warmup_ratio * horizon)
        if self.lr_scheduler == "constant":
            return schedule("constant", run, warmup, warmup_offset=1)
        context.notes.append("the cosine is the plain one, without SpecForge's slight overshoot")
        return schedule("cosine", run, warmup, warmup_offset=1, decay_steps=horizon - warmup)
