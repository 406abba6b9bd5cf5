"""The keys of transformers' `TrainingArguments` that the trainers built on it all have."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from stepwell.dialects.base import Arguments, Context, Data, Dialect
from stepwell.dialects.hf.schedules import SchedulerOptions
from stepwell.dialects.optimizers import optimizer
from stepwell.errors import RecipeError
from stepwell.recipe.fields import Beta, Fraction, Integer, Number

_FromJSON = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
_APOLLO = {"rank": 128, "proj": "random", "scale_type": "channel", "scale": 1.0}

LAYERWISE = "here; to update during backward, set optimizer.gradient_release=true and clip.norm=0"


class TrainerKeys(Dialect):
    learning_rate: Number = 5e-5
    weight_decay: Number = 0.0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_epsilon: Number = 1e-8
    max_grad_norm: Number = 1.0
    max_steps: Integer = -1
    warmup_steps: Number | None = None
    warmup_ratio: Fraction | None = None
    lr_scheduler_kwargs: Annotated[SchedulerOptions, _FromJSON] = Field(
        default_factory=SchedulerOptions
    )
    optim_args: Arguments = Field(default_factory=dict)
    optim_target_modules: str | tuple[str, ...] | None = None
    deepspeed: Data | str | None = None
    """DeepSpeed's config, or its path. Its blocks take the place of the trainer's settings."""

    @property
    def adam(self) -> Data:
        return {"betas": (self.adam_beta1, self.adam_beta2), "eps": self.adam_epsilon}

    def muon(self, lr: float) -> Data:
        """Muon's options, where its matrices and its AdamW share one rate."""
        adamw = {f"adamw_{key}": value for key, value in self.adam.items()}
        return {"adjust_lr_fn": "match_rms_adamw", "adamw_lr": lr, **adamw}

    @abstractmethod
    def warmup(self, context: Context, total: int | None) -> int: ...

    def sections(self, context: Context, key: str, name: str) -> Data:
        """All but the schedule, for the optimizer called `name`."""
        shared = {"clip": {"norm": self.max_grad_norm}, "no_decay": "biases_and_norms"}
        if name.lower() in ("apollo_adamw", "apollo_adamw_layerwise"):
            if name.lower().endswith("layerwise"):
                context.notes.append(f"the layerwise form of {name} has no effect {LAYERWISE}")
            return shared | self._apollo(context)
        self.unused(context, ["optim_target_modules"], f"on {name}")
        settings: Data = {"lr": self.learning_rate, "weight_decay": self.weight_decay}
        if "ademamix" in name.lower():
            arguments = dict(self.optim_args)
            settings["betas"] = *self.adam["betas"], arguments.pop("beta3", 0.9999)
        elif name.lower() == "schedule_free_adamw":  # it warms up by itself as well
            arguments = {"warmup_steps": int(self.warmup_steps or 0), **self.optim_args}
        elif name.lower() == "adafactor":
            arguments = {"scale_parameter": False, "relative_step": False, **self.optim_args}
        else:
            arguments = self.optim_args
        section = optimizer(context, key, name, shared=self.adam, arguments=arguments, **settings)
        if "betas" not in section:
            self.unused(context, ["adam_beta1", "adam_beta2"], f"on {name}")
        if "eps" not in section:
            self.unused(context, ["adam_epsilon"], f"on {name}")
        return {**shared, "optimizer": section}

    def _apollo(self, context: Context) -> Data:
        """transformers passes Adam's settings to the projected layers alone, and no decay."""
        if (targets := self.optim_target_modules) is None:
            raise RecipeError("APOLLO needs optim_target_modules; add it, as in 'all-linear'")
        self.unused(context, ["weight_decay"], "on APOLLO, to which transformers does not pass it")
        if isinstance(targets, str):
            everything = targets.replace("_", "-") == "all-linear"
            patterns = ["*"] if everything else [rf"re:({targets})\.weight"]
        else:
            patterns = [rf"re:(.*({target}).*)\.weight" for target in targets]
        section = {"name": "apollo", "lr": self.learning_rate, **_APOLLO, **self.optim_args}
        return {"optimizer": section, "groups": projected(patterns, **self.adam)}


def projected(patterns: Sequence[str], **options: object) -> list[Data]:
    """Groups under which APOLLO projects the linear layers that match, and nothing else."""
    chosen = {"match": "|".join(patterns).replace("|re:", "|"), "kind": "linear", **options}
    return [chosen, {"match": "*", "optional": True, "rank": 0}]


def lora_plus(ratio: float, embedding_lr: float, lr: float) -> list[Data]:
    """LoRA+ (Hayou et al. 2024), as peft groups it."""
    return [
        {"match": "*lora_embedding_*", "optional": True, "lr_scale": share(embedding_lr, lr)},
        {"match": "*lora_B*", "lr_scale": ratio},
        {"match": "*", "kind": "vector", "optional": True, "lr_scale": ratio},
    ]


def share(rate: float, learning_rate: float) -> float:
    if not learning_rate:
        raise RecipeError("a group's own rate follows learning_rate, which is 0; raise that")
    return rate / learning_rate
