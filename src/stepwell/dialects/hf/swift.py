"""ms-swift's YAML or JSON: `swift sft` and `swift rlhf`, and their `megatron` counterparts."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from stepwell.dialects.base import Context, Data, Dialect, needed, of_run, present
from stepwell.dialects.hf.keys import lora_plus
from stepwell.dialects.hf.transformers import Transformers
from stepwell.dialects.megatron import DecayStyle, DType, WSDStyle, curve
from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Beta, Count, Fraction, Number, PositiveCount

_MARKS = (
    *("tuner_type", "train_type", "tuner_backend", "rlhf_type", "split_dataset_ratio"),
    *("model_author", "lorap_lr_ratio", "aligner_lr", "freeze_aligner", "lazy_tokenize"),
)
_MEGATRONS = (
    *("micro_batch_size", "global_batch_size", "train_iters", "lr_warmup_fraction"),
    *("lr_warmup_iters", "lr_decay_style", "tensor_model_parallel_size", "recompute_granularity"),
)
# These files of ms-swift's have no optimizer or scheduler, and leave the clip to the trainer.
_PRESETS = "zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"


def _default_rate(tuner: str) -> float:
    return 1e-5 if tuner == "full" else 1e-4


def _check_one_rate(rate: float, **others: float | None) -> None:
    for key, other in others.items():
        if other not in (None, rate):
            raise RecipeError(
                f"{key} is for the modules that ms-swift lists for each architecture; override "
                f"{key}=null, and name them in groups=[{{match: '*visual*', lr_scale: ...}}]"
            )


class Swift(Transformers):
    dialect = "ms-swift"
    marks = _MARKS

    tuner_type: str = "lora"
    train_type: str | None = None
    """The name of `tuner_type` before version 4."""
    weight_decay: Number = 0.1
    adam_beta2: Beta = 0.95
    lr_scheduler_type: str = "cosine"
    optimizer: Annotated[Literal["default", "lorap", "muon", "multimodal"] | None, AnyCase] = None
    lorap_lr_ratio: Number | None = None
    vit_lr: Number | None = None
    aligner_lr: Number | None = None
    use_galore: bool = False

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        return present(cls.marks, block) + ["deepspeed"] * (block.get("deepspeed") in _PRESETS)

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        is_megatrons = SwiftMegatron.recognises(block)
        return bool(cls.evidence(block)) and not is_megatrons and Transformers.recognises(block)

    @classmethod
    def prepared(cls, block: Data) -> Data:
        return block | {"deepspeed": None} if block.get("deepspeed") in _PRESETS else block

    def translate(self, context: Context) -> Data:
        if self.use_galore:
            raise RecipeError("use_galore asks for an optimizer that stepwell lacks; try apollo")
        if "learning_rate" not in self.model_fields_set:
            default = _default_rate(self.train_type or self.tuner_type)
            return self.model_copy(update={"learning_rate": default}).translate(context)
        rate = self.learning_rate
        _check_one_rate(rate, vit_lr=self.vit_lr, aligner_lr=self.aligner_lr)
        translated = super().translate(context)
        if self.optimizer == "muon":
            section = {"name": "muon", "lr": rate, "weight_decay": self.weight_decay}
            section |= self.muon(rate) | self.optim_args
            return translated | {"optimizer": section, "no_decay": "nothing"}
        if self.lorap_lr_ratio and self.optimizer in (None, "lorap"):
            return translated | {"groups": lora_plus(self.lorap_lr_ratio, 1e-6, rate)}
        self.unused(context, ["lorap_lr_ratio"], f"with optimizer={self.optimizer}")
        return translated


class SwiftMegatron(Dialect):
    dialect = "ms-swift-megatron"
    marks = _MARKS

    tuner_type: str = "full"
    train_type: str | None = None
    optimizer: Annotated[Literal["adam", "sgd"], AnyCase] = "adam"
    lr: Number | None = None
    vit_lr: Number | None = None
    aligner_lr: Number | None = None
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.95
    adam_eps: Number = 1e-8
    sgd_momentum: Number = 0.9
    weight_decay: Number = 0.1
    weight_decay_incr_style: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = (
        "constant"
    )
    start_weight_decay: Number | None = None
    end_weight_decay: Number | None = None
    clip_grad: Number = 1.0
    train_iters: PositiveCount | None = None
    lr_decay_style: DecayStyle = "cosine"
    lr_decay_iters: PositiveCount | None = None
    lr_warmup_iters: Count = 0
    lr_warmup_fraction: Fraction | None = None
    lr_warmup_init: Number = 0.0
    min_lr: Number = 0.0
    lr_wsd_decay_style: WSDStyle = "exponential"
    lr_wsd_decay_iters: PositiveCount | None = None
    use_precision_aware_optimizer: bool = False
    exp_avg_dtype: DType = "fp32"
    exp_avg_sq_dtype: DType = "fp32"

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        is_megatrons = present(_MEGATRONS, block) and "learning_rate" not in block
        return bool(is_megatrons and cls.evidence(block))

    @classmethod
    def prepared(cls, block: Data) -> Data:
        """In a config for Ray, the keys under `train` add to those at the top."""
        if not isinstance(train := block.get("train"), dict):
            return block
        return {key: value for key, value in block.items() if key != "train"} | train

    def translate(self, context: Context) -> Data:
        rate = _default_rate(self.train_type or self.tuner_type) if self.lr is None else self.lr
        context.assumed += ["lr"] if self.lr is None else []
        _check_one_rate(rate, vit_lr=self.vit_lr, aligner_lr=self.aligner_lr)
        section, rates = self._optimizer(context) | {"lr": rate}, self._schedule(context)
        if self.weight_decay_incr_style != "constant":
            if self.start_weight_decay is None or self.end_weight_decay is None:
                raise RecipeError(
                    "weight_decay_incr_style needs start_weight_decay and end_weight_decay too"
                )
            section["weight_decay"] = self.start_weight_decay
            rates["weight_decay_shape"] = self.weight_decay_incr_style
            rates["final_weight_decay"] = self.end_weight_decay
        else:
            ends = "start_weight_decay", "end_weight_decay"
            self.unused(context, ends, "without a weight_decay_incr_style")
        return {
            "optimizer": section,
            "schedule": rates,
            "clip": {"norm": self.clip_grad},
            "no_decay": "vectors_and_biases",
        }

    def _optimizer(self, context: Context) -> Data:
        if self.optimizer == "sgd":
            self.unused(context, ["adam_beta1", "adam_beta2", "adam_eps"], "on sgd")
            return {"name": "sgd", "weight_decay": self.weight_decay, "momentum": self.sgd_momentum}
        self.unused(context, ["sgd_momentum"], "on adam")
        section = {"name": "adamw", "weight_decay": self.weight_decay, "eps": self.adam_eps}
        section["betas"] = self.adam_beta1, self.adam_beta2
        narrow = self.exp_avg_dtype.startswith("b") and self.exp_avg_sq_dtype.startswith("b")
        if self.use_precision_aware_optimizer and narrow:
            return section | {"state_bits": 16}
        moments = "exp_avg_dtype", "exp_avg_sq_dtype"
        self.unused(context, moments, "unless both are bf16, with use_precision_aware_optimizer")
        return section

    def _schedule(self, context: Context) -> Data:
        total, style = context.length(self.train_iters), self.lr_decay_style
        end, warmup = self.lr_decay_iters or total, self.lr_warmup_iters
        if self.lr_warmup_fraction is not None:
            self.unused(context, ["lr_warmup_iters"], "while lr_warmup_fraction is set")
            exact = of_run(self.lr_warmup_fraction, end, "lr_warmup_fraction", "train_iters")
            if not math.isclose(exact, warmup := round(exact)):
                context.notes.append(f"the warm-up of {exact:g} steps is rounded to {warmup}")
        if style != "wsd":
            self.unused(context, ["lr_wsd_decay_style", "lr_wsd_decay_iters"], f"on {style}")
        if style == "constant":
            self.unused(context, ["min_lr"], "on a constant schedule")
        else:
            needed(end, f"lr_decay_style={style}", "train_iters")
        return curve(
            style,
            total=total,
            warmup=warmup,
            end=end,
            first=self.lr_warmup_init,
            floor=self.min_lr,
            wsd=(self.lr_wsd_decay_style, self.lr_wsd_decay_iters),
            unit="iters",
        )
