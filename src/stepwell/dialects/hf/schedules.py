"""transformers' `lr_scheduler_type`s, which other trainers borrow."""

from typing import Annotated, Any, Literal

from stepwell.dialects.base import Context, Data, Keys, needed, schedule
from stepwell.errors import RecipeError, suggestion
from stepwell.recipe.fields import AnyCase, Count, Fraction, Number, Positive

_Shape = Annotated[Literal["linear", "cosine", "1-sqrt"], AnyCase]

PLATEAU = "reduce_lr_on_plateau"

_PLATEAU_KEYS = "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr"
_FLOORS = "num_cycles", "min_lr", "min_lr_rate"
_OPTIONS = {
    "constant": (),
    "constant_with_warmup": (),
    "linear": (),
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
    "cosine_with_min_lr": _FLOORS,
    "cosine_warmup_with_min_lr": (*_FLOORS, "warmup_lr_rate"),
    PLATEAU: (*_PLATEAU_KEYS, "eps", "verbose"),
    "warmup_stable_decay": (
        *("num_decay_steps", "num_stable_steps", "min_lr_ratio"),
        *("warmup_type", "decay_type", "num_cycles"),
    ),
}


class SchedulerOptions(Keys):
    """`lr_scheduler_kwargs`."""

    closed = True

    num_cycles: Number | None = None
    lr_end: Number = 1e-7
    power: Positive = 1.0
    timescale: Positive | None = None
    min_lr: Number | None = None
    min_lr_rate: Fraction | None = None
    warmup_lr_rate: Fraction | None = None
    num_decay_steps: Count | None = None
    num_stable_steps: Count | None = None
    min_lr_ratio: Fraction = 0.0
    warmup_type: _Shape = "linear"
    decay_type: _Shape = "cosine"
    mode: Annotated[Literal["min", "max"], AnyCase] = "min"
    factor: Fraction = 0.1
    patience: Count = 10
    threshold: Number = 1e-4
    threshold_mode: Annotated[Literal["rel", "abs"], AnyCase] = "rel"
    cooldown: Count = 0
    eps: Number = 1e-8
    verbose: bool = False


def checked_type(key: str, name: str, *, evaluates: bool = False) -> str:
    """Only a trainer that `evaluates`, as transformers' own does, has a plateau schedule."""
    kind = name.strip().lower()
    if kind == "greedy" or (kind == PLATEAU and not evaluates):
        raise RecipeError(
            f"{key}={name} follows a metric, which this dialect does not read; override "
            f"{key}=constant and schedule.name=plateau, and call Stepper.observe(metric)"
        )
    if kind not in _OPTIONS:
        raise RecipeError(f"{key} is {name!r}, which is unknown; {suggestion(kind, _OPTIONS)}")
    return kind


def curve(
    context: Context,
    kind: str,
    total: int | None,
    warmup: int,
    options: SchedulerOptions,
    total_key: str = "max_steps",
) -> Data:
    if extra := sorted(options.model_fields_set - set(_OPTIONS[kind])):
        if not kind.startswith("constant"):
            raise RecipeError(f"lr_scheduler_kwargs.{extra[0]} is no option of {kind}; remove it")
        context.notes.append(f"lr_scheduler_kwargs has no effect on {kind}")
    if kind == "constant" and warmup:
        context.notes.append("the warm-up has no effect on constant; use constant_with_warmup")
    if kind.startswith("constant"):
        return schedule("constant", total, 0 if kind == "constant" else warmup)
    if kind == PLATEAU:
        return _plateau(context, total, warmup, options)
    if kind == "inverse_sqrt":
        return schedule(kind, total, warmup, timescale=options.timescale or warmup or 10000)
    if kind == "warmup_stable_decay":
        if options.num_stable_steps is None:
            needed(total, kind, total_key)
        return _stable_then_decay(total, warmup, options)

    total = needed(total, f"a {kind} schedule", total_key)
    if kind == "polynomial":
        return schedule(kind, total, warmup, power=options.power, min_lr=options.lr_end)
    if not kind.endswith("min_lr"):
        return schedule(kind, total, warmup, cycles=options.num_cycles)
    if (options.min_lr is None) == (options.min_lr_rate is None):
        raise RecipeError(f"{kind} needs one of min_lr and min_lr_rate in lr_scheduler_kwargs")
    settings: Data = {"min_lr": options.min_lr, "min_lr_ratio": options.min_lr_rate}
    settings |= {"cycles": options.num_cycles, "decay_steps": max(1, total - warmup)}
    if kind == "cosine_with_min_lr":
        return schedule("cosine", total, warmup, **settings)
    settings["decay_start"] = warmup - 1
    if options.warmup_lr_rate is None:
        return schedule("cosine", total, warmup, warmup_offset=1, **settings)
    ramp = max(warmup - 1, min(warmup, 1))
    return schedule("cosine", total, ramp, warmup_start_ratio=options.warmup_lr_rate, **settings)


def _plateau(context: Context, total: int | None, warmup: int, options: SchedulerOptions) -> Data:
    """transformers hands the options to torch's `ReduceLROnPlateau`, which has no warm-up."""
    if warmup:
        context.notes.append(f"the warm-up has no effect on {PLATEAU}; set schedule.warmup_steps")
    options.unused(context, ["eps"], "in lr_scheduler_kwargs, as even the smallest cut is made")
    context.notes.append(
        "the rate falls only if the loop calls observe(metric) after each evaluation, as "
        "stepwell's Trainer does"
    )
    given = options.model_dump(include=set(_PLATEAU_KEYS), exclude_unset=True)
    return schedule("plateau", total, 0, **given)


def _stable_then_decay(total: int | None, warmup: int, options: SchedulerOptions) -> Data:
    if (length := options.num_decay_steps) is None:
        raise RecipeError("warmup_stable_decay needs lr_scheduler_kwargs.num_decay_steps; add it")
    settings: dict[str, Any] = {
        "warmup_shape": options.warmup_type.removeprefix("1-"),
        "warmup_start_ratio": options.min_lr_ratio,
        "min_lr_ratio": options.min_lr_ratio,
        "decay_shape": options.decay_type.removeprefix("1-"),
        "decay_steps": length,
        "stable_steps": options.num_stable_steps,
    }
    if options.decay_type == "cosine":
        settings["cycles"] = options.num_cycles
    if options.num_stable_steps is None and total is not None and total - length < warmup:
        settings["decay_start"] = total - length
    return schedule("wsd", total, warmup, **settings)
