"""kohya's sd-scripts: its TOML, and the JSON presets of the kohya_ss GUI."""

import math
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field

from stepwell.dialects.base import Arguments, Context, Data, Dialect, needed, of_run, schedule
from stepwell.dialects.hf.keys import share
from stepwell.dialects.hf.schedules import SchedulerOptions, checked_type, curve
from stepwell.dialects.optimizers import optimizer
from stepwell.errors import RecipeError
from stepwell.recipe.arguments import typed
from stepwell.recipe.fields import Count, Fraction, Number, Positive

_CLASSES = {
    "bitsandbytes.optim": (
        *("AdamW8bit", "Lion8bit", "PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"),
        "PagedLion8bit",
    ),
    "dadaptation": ("DAdaptAdam", "DAdaptAdaGrad", "DAdaptAdan", "DAdaptLion", "DAdaptSGD"),
    "dadaptation.experimental": ("DAdaptAdamPreprint", "DAdaptAdanIP"),
    "transformers.optimization": ("Adafactor",),
}
_NAMES = {
    **{name.lower(): f"{module}.{name}" for module, names in _CLASSES.items() for name in names},
    "dadaptation": "dadaptation.experimental.DAdaptAdamPreprint",
    "sgdnesterov8bit": "bitsandbytes.optim.SGD8bit",
    **{"sgdnesterov": "sgd", "adamw": "adamw", "lion": "lion", "prodigy": "prodigy"},
    "adamwschedulefree": "schedule_free_adamw",
}
_BLOCK_RATES = "down_lr_weight", "mid_lr_weight", "up_lr_weight", "block_lr"
_PLUS = "loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio"

# The text encoders' parameters, as kohya's LoRA, diffusers and transformers name them.
_FIRST = r"(.*\.)?(lora_te1?_|text_encoder1?\.|text_model\.)|text\."
_SECOND = r"(.*\.)?(lora_te2_|text_encoder_?2\.)"
_T5 = r"(.*\.)?(lora_te3_|text_encoder_?3\.|t5xxl\.)"

_Unquoted = BeforeValidator(lambda v: v.replace('"', "") if isinstance(v, str) else v)
_Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Kohya(Dialect):
    dialect = "kohya"
    marks = (
        *("network_module", "network_dim", "unet_lr", "enable_bucket", "bucket_reso_steps"),
        *("caption_extension", "shuffle_caption", "save_model_as", "max_data_loader_n_workers"),
        *("lr_scheduler_num_cycles", "learning_rate_te", "learning_rate_te1", "LoRA_type"),
    )

    optimizer_type: str | None = None
    optimizer: str = "AdamW"
    """The GUI's name for `optimizer_type`."""
    use_8bit_adam: bool = False
    use_lion_optimizer: bool = False
    optimizer_args: Annotated[Arguments, _Unquoted] = Field(default_factory=dict)
    max_grad_norm: Number = 1.0
    fused_backward_pass: bool = False

    learning_rate: Number = 2e-6
    unet_lr: Number | None = None
    text_encoder_lr: Annotated[tuple[Number, ...], _Listed] = ()
    t5xxl_lr: Number | None = None
    learning_rate_te: Number | None = None
    learning_rate_te1: Number | None = None
    learning_rate_te2: Number | None = None
    sdxl: bool | None = None
    train_text_encoder: bool | None = None
    network_train_unet_only: bool = False
    network_args: Arguments = Field(default_factory=dict)
    loraplus_lr_ratio: Number = 0.0
    loraplus_unet_lr_ratio: Number = 0.0
    loraplus_text_encoder_lr_ratio: Number = 0.0
    down_lr_weight: Any = None
    mid_lr_weight: Any = None
    up_lr_weight: Any = None
    block_lr: Any = None

    max_train_steps: Count = 0
    max_train_epochs: Count = 0
    epoch: Count = 1
    lr_scheduler: str = "constant"
    lr_scheduler_type: str | None = None
    lr_scheduler_args: Annotated[Arguments, _Unquoted] = Field(default_factory=dict)
    lr_warmup: Number | None = None
    """The GUI's, in percent of the run."""
    lr_warmup_steps: Number = 0
    lr_decay_steps: Number = 0
    lr_scheduler_num_cycles: Number | None = None
    lr_scheduler_power: Positive = 1.0
    lr_scheduler_timescale: Positive | None = None
    lr_scheduler_min_lr_ratio: Fraction | None = None

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        return sorted(_flattened(block).keys() & set(cls.marks))

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        """A data set's TOML has kohya's keys too, but sets no rate."""
        telling = {"learning_rate", "unet_lr", "optimizer", "optimizer_type"}
        return bool(cls.evidence(block) and telling & _flattened(block).keys())

    @classmethod
    def prepared(cls, block: Data) -> Data:
        """The GUI writes "" for a field that is not set, and appends flags that beat its fields."""
        flat = _flattened(block)
        flat |= _flags(str(flat.pop("additional_parameters", None) or ""))
        return {key: value for key, value in flat.items() if value != ""}

    def translate(self, context: Context) -> Data:
        self.unused(context, ["fused_backward_pass"], "here; set optimizer.gradient_release")
        given = {**dict(self), **self.network_args}
        if by_block := [key for key in _BLOCK_RATES if given[key]]:
            raise RecipeError(
                f"{by_block[0]} gives each block of the U-Net a rate; remove it, and name the "
                "blocks in a recipe's groups, each with an lr_scale"
            )
        unet, encoders = self._rates(context)
        rate = unet or max(encoders.values())
        return {
            "optimizer": self._optimizer(context, rate),
            "schedule": self._schedule(context),
            "clip": {"norm": self.max_grad_norm},
            "groups": self._groups(context, rate, unet, encoders),
            "no_decay": "nothing",
        }

    def _optimizer(self, context: Context, rate: float) -> Data:
        flagged = "AdamW8bit" if self.use_8bit_adam else "Lion" if self.use_lion_optimizer else None
        given = flagged or self.optimizer_type or self.optimizer
        if flagged or self.optimizer_type:
            context.assumed[:] = [key for key in context.assumed if key != "optimizer"]
        word, arguments = given.lower(), dict(self.optimizer_args)
        if word.endswith("schedulefree") and word not in _NAMES:
            raise RecipeError(f"stepwell has no {given}; use AdamWScheduleFree")
        if word == "adafactor" and (
            arguments.get("relative_step", True) or arguments.get("warmup_init")
        ):
            raise RecipeError(
                "Adafactor with relative_step sets its own rate, and a recipe has a schedule; put "
                "relative_step=False, scale_parameter=False, warmup_init=False in optimizer_args"
            )
        if word.startswith("sgdnesterov"):
            arguments = {"momentum": 0.9, **arguments, "nesterov": True}
        if word == "prodigy" and arguments.get("slice_p", 1) != 1:  # which stepwell's lacks
            given, word = "prodigyopt.Prodigy", ""
        name = _NAMES.get(word, given if "." in given else f"torch.optim.{given}")
        if word not in _NAMES and "." not in given and given not in vars(torch.optim):
            raise RecipeError(
                f"the optimizer {given!r} is neither kohya's nor torch's; give its class's path"
            )
        return optimizer(context, "optimizer_type", name, arguments=arguments, lr=rate)

    def _rates(self, context: Context) -> tuple[float, dict[str, float]]:
        """The U-Net's rate, and each text encoder's by its pattern. A part at 0 is not trained."""
        base, listed = self.learning_rate, self.text_encoder_lr
        if self.unet_lr is not None or listed:  # a LoRA or another network
            unet = base if self.unet_lr is None else self.unet_lr
            first, second, third = (*listed, *[listed[-1] if listed else base] * 3)[:3]
            if "optimizer_type" not in self.model_fields_set and not (unet or first):
                unet = first = second = third = base  # to the GUI, two zeros mean "not set"
            if len(listed) == 2:  # the second is SDXL's CLIP-G, or FLUX's T5
                third = second
            rates = [first, second, self.t5xxl_lr or third]
        else:
            two = self.learning_rate_te1, self.learning_rate_te2
            is_sdxl = two != (None, None) if self.sdxl is None else self.sdxl
            own = two if is_sdxl else (self.learning_rate_te,) * 2
            if self.train_text_encoder is False and any(own):
                context.notes.append("learning_rate_te has no effect without train_text_encoder")
                own = None, None
            unet, rates = base, [base if each is None else each for each in (*own, None)]
        if self.network_train_unet_only:
            rates = [0.0] * 3
        if not (unet or any(rates)):
            raise RecipeError("every learning rate is 0; set learning_rate")
        return unet, {_SECOND: rates[1], _T5: rates[2], _FIRST: rates[0]}

    def _groups(
        self, context: Context, rate: float, unet: float, encoders: dict[str, float]
    ) -> list[Data]:
        plus, unet_plus, text_plus = (
            typed(self.network_args.get(key)) or dict(self)[key] for key in _PLUS
        )
        unet_plus, text_plus = unet_plus or plus, text_plus or plus
        parts = [("", unet, unet_plus)]
        if set(encoders.values()) != {unet} or unet_plus != text_plus:
            if len(set(encoders.values())) == 1:
                encoders = {"|".join(encoders): encoders[_FIRST]}
            parts = [*((start, own, text_plus) for start, own in encoders.items()), *parts]
            context.notes.append(
                "the text encoders' own rate reaches the parameters under lora_te*, "
                "text_encoder*, text_model or text; for other names, override groups"
            )
        groups: list[Data] = []
        for start, own, ratio in parts:
            scales = {".*(lora_up|lora_B).*": ratio} if ratio else {}
            scales |= {".*": 1} if start or own != rate else {}
            groups += [
                {"match": f"re:({start}){end}", "optional": True, "lr_scale": share(own * by, rate)}
                for end, by in scales.items()
            ]
        return groups

    def _schedule(self, context: Context) -> Data:
        total = context.length(None if self.max_train_epochs else self.max_train_steps)
        if (self.optimizer_type or self.optimizer).lower().endswith("schedulefree"):
            ignored = "lr_scheduler", "lr_warmup", "lr_warmup_steps"
            self.unused(context, ignored, "on a schedule-free optimizer")
            return schedule("constant", total, 0)
        if self.lr_scheduler_type:
            return self._torchs_cosine(total)
        kind = checked_type("lr_scheduler", self.lr_scheduler)
        if self.lr_warmup_steps:
            self.unused(context, ["lr_warmup"] if self.lr_warmup else [], "with lr_warmup_steps")
        asked = self.lr_warmup_steps or (self.lr_warmup or 0) / 100
        warmup = self._steps(asked, total or (1 if kind == "constant" else None), "the warm-up")
        cycles = self.lr_scheduler_num_cycles
        if cycles is None:  # the GUI restarts at each epoch
            cycles = 1 if self.lr_warmup is None else self.epoch
        floor = self.lr_scheduler_min_lr_ratio
        options: Data = {
            "cosine_with_restarts": {"num_cycles": cycles},
            "polynomial": {"power": self.lr_scheduler_power},
            "inverse_sqrt": {"timescale": self.lr_scheduler_timescale},
            "cosine_with_min_lr": {"num_cycles": cycles / 2, "min_lr_rate": floor},
            "warmup_stable_decay": {"num_cycles": cycles / 2, "min_lr_ratio": floor},
        }.get(kind, {})  # type: ignore[assignment]
        if kind == "warmup_stable_decay":
            options["num_decay_steps"] = self._steps(self.lr_decay_steps, total, "lr_decay_steps")
        else:
            self.unused(context, ["lr_decay_steps"], f"on {kind}")
        for key, words in _SCHEDULE_KEYS.items():
            if options.keys().isdisjoint(words) and dict(self)[key] != 1:
                self.unused(context, [key], f"on {kind}")
        checked = SchedulerOptions.model_validate(options | self.lr_scheduler_args)
        return curve(context, kind, total, warmup, checked, self._length_key)

    def _torchs_cosine(self, total: int | None) -> Data:
        """`CosineAnnealingLR` reaches 0 at `T_max`, and then climbs again."""
        arguments = dict(self.lr_scheduler_args)
        period, floor = arguments.pop("T_max", None), arguments.pop("eta_min", 0)
        name = str(self.lr_scheduler_type).rpartition(".")[2]
        if name != "CosineAnnealingLR" or arguments or floor or not isinstance(period, int):
            raise RecipeError(
                f"lr_scheduler_type={name} builds a class, and only CosineAnnealingLR with a T_max "
                "is read; remove it, and give the curve as in schedule.name=cosine"
            )
        total = needed(total, name, self._length_key)
        return schedule("cosine", total, 0, cycles=total / max(period, 1) / 2)

    def _steps(self, given: float, total: int | None, purpose: str) -> int:
        """A number below 1 is a share of the run."""
        return math.floor(given if given >= 1 else of_run(given, total, purpose, self._length_key))

    @property
    def _length_key(self) -> str:
        return (
            "a length in steps in place of max_train_epochs"
            if self.max_train_epochs
            else "max_train_steps"
        )


_SCHEDULE_KEYS = {
    "lr_scheduler_num_cycles": ("num_cycles",),
    "lr_scheduler_power": ("power",),
    "lr_scheduler_timescale": ("timescale",),
    "lr_scheduler_min_lr_ratio": ("min_lr_rate", "min_lr_ratio"),
}


def _flattened(block: Mapping[str, Any]) -> Data:
    """sd-scripts merges the tables of a TOML file, whatever they are called."""
    flat: Data = {}
    for key, value in block.items():
        flat |= value if isinstance(value, dict) else {key: value}
    return flat


def _flags(line: str) -> Data:
    """A command line's options: `--a=1 --b x=1 y=2 --c` gives 1, a list and True."""
    try:
        words = shlex.split(line.replace("\\", "/"))
    except ValueError as cause:
        raise RecipeError(f"cannot split additional_parameters: {cause}; close the quote") from None
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current = values[name] = [value] if equals else []
        else:
            current.append(word)
    return {name: each[0] if len(each) == 1 else each or True for name, each in values.items()}
