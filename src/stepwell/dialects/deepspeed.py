"""DeepSpeed's JSON, with every "auto" filled in already."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stepwell.dialects.base import Arguments, Context, Data, Dialect, Keys, schedule
from stepwell.dialects.optimizers import optimizer
from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Count, Fraction, Number, Positive, PositiveCount

_ALIASES = {"lamb": "deepspeed.ops.lamb.FusedLamb"}
_Whatever = BeforeValidator(lambda _: None)


class _Optimizer(Keys):
    closed = True

    type: str
    params: Arguments = Field(default_factory=dict)
    legacy_fusion: bool = False


class _SchedulerParams(Keys):
    closed = True

    warmup_min_lr: Number = 0.0
    warmup_max_lr: Number | None = None
    warmup_num_steps: PositiveCount = 1000
    warmup_type: str = "log"
    total_num_steps: PositiveCount | None = None
    warmup_min_ratio: Fraction = 0.0
    cos_min_ratio: Fraction = 1e-4
    last_batch_iteration: Annotated[None, _Whatever] = None


class _Scheduler(Keys):
    closed = True

    type: Annotated[Literal["warmuplr", "warmupdecaylr", "warmupcosinelr"], AnyCase]
    params: _SchedulerParams = Field(default_factory=_SchedulerParams)


class _Half(Keys):
    loss_scale: Number = 0.0
    initial_scale_power: Annotated[Count, Field(le=64)] = 16
    loss_scale_window: PositiveCount = 1000
    min_loss_scale: Positive = 1.0
    enabled: bool | Literal["auto"] = False


class DeepSpeed(Dialect):
    dialect = "deepspeed"
    marks = (
        *("zero_optimization", "train_micro_batch_size_per_gpu", "steps_per_print"),
        *("optimizer.params", "scheduler.params"),
    )

    optimizer: _Optimizer | None = None
    scheduler: _Scheduler | None = None
    gradient_clipping: Number = 1.0
    fp16: _Half = Field(default_factory=_Half)

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        inner = [block.get(key) for key in ("optimizer", "scheduler")]
        typed = any(isinstance(each, dict) and "type" in each for each in inner)
        marked = "gradient_clipping" in block or bool(cls.evidence(block))
        return typed or ("learning_rate" not in block and marked)

    def translate(self, context: Context) -> Data:
        """Only the sections that DeepSpeed decides. The others are the host's."""
        translated: Data = {"clip": {"norm": self.gradient_clipping}}
        if "gradient_clipping" not in self.model_fields_set:
            context.notes.append("gradient_clipping is 1.0 by default; DeepSpeed 0.18 had it off")
        if self.optimizer is not None:
            section = _optimizer(context, self.optimizer)
            translated |= {"optimizer": section, "no_decay": "nothing", "groups": []}
        if self.scheduler is not None:
            translated["schedule"] = _schedule(context, self.scheduler)
        if self.fp16.enabled:
            translated["loss_scale"] = _loss_scale(self.fp16)
        if self.fp16.enabled is True:
            context.notes.append(
                "an fp16 overflow halves the scale at once, and the schedule moves"
            )
        return translated

    def peak(self) -> float | None:
        """The scheduler's own peak rate, which replaces the optimizer's."""
        if self.scheduler is None or self.scheduler.type == "warmupcosinelr":
            return None
        peak = self.scheduler.params.warmup_max_lr
        return 1e-3 if peak is None and self.scheduler.type == "warmupdecaylr" else peak


def _optimizer(context: Context, block: _Optimizer) -> Data:
    name, params = block.type.lower(), dict(block.params)
    if "max_grad_norm" in params:
        raise RecipeError("optimizer.params.max_grad_norm is not read; use gradient_clipping")
    settings: Data = {"lr": 1e-3}
    if name in ("adam", "adamw"):
        is_torchs = params.pop("torch_adam", False)
        decoupled = params.pop("adam_w_mode", True) or name == "adamw"
        name = "adamw" if decoupled else "adam"
        settings["weight_decay"] = 0.01 if is_torchs and decoupled else 0.0
        if not params.pop("bias_correction", True):
            raise RecipeError("optimizer.params.bias_correction=false is not supported; remove it")
        if not params.pop("fp32_optimizer_states", True):
            settings["state_bits"] = 16
    elif name == "lion":
        settings["betas"] = 0.9, 0.999
    name = _ALIASES.get(name, name)
    return optimizer(context, "optimizer.type", name, arguments=params, **settings)


def _schedule(context: Context, block: _Scheduler) -> Data:
    """The scheduler's counter lags by one, so the first two updates run at the minimum."""
    params, horizon = block.params, block.params.total_num_steps
    warmup, total = max(2, params.warmup_num_steps), context.length(horizon)
    if params.warmup_type not in ("log", "linear"):
        context.notes.append(f"warmup_type={params.warmup_type} is unknown, which means log")
    ramp = {
        "warmup_offset": -1,
        "warmup_shape": "linear" if params.warmup_type == "linear" else "log",
    }
    rates, ratios = ("warmup_min_lr", "warmup_max_lr"), ("warmup_min_ratio", "cos_min_ratio")
    params.unused(context, rates if block.type == "warmupcosinelr" else ratios, f"on {block.type}")
    lowest = params.warmup_min_lr
    if block.type == "warmuplr":
        return schedule("constant", total, warmup, warmup_start_lr=lowest, **ramp)
    if (horizon := horizon or total) is None:
        raise RecipeError(
            "the decay needs a step count; set scheduler.params.total_num_steps, or give "
            "total_steps= (--steps)"
        )
    if horizon != total:
        context.notes.append(f"the decay ends at total_num_steps={horizon}, in a run of {total}")
    if block.type == "warmupdecaylr":
        decay = {"decay_start": warmup + 1, "decay_steps": max(0, horizon - warmup)}
        ends = {"warmup_start_lr": lowest, "min_lr": lowest}
        return schedule("linear", total, warmup, **ramp, **decay, **ends)
    ends = {"warmup_start_ratio": params.warmup_min_ratio, "min_lr_ratio": params.cos_min_ratio}
    length = max(1, horizon - warmup)
    return schedule("cosine", total, warmup, first_lr=0.0, decay_steps=length, **ramp, **ends)


def _loss_scale(half: _Half) -> Data:
    if fixed := half.loss_scale:
        return {"initial": fixed, "minimum": fixed, "growth_interval": None}
    return {
        "initial": 2.0**half.initial_scale_power,
        "minimum": half.min_loss_scale,
        "growth_interval": half.loss_scale_window,
    }
