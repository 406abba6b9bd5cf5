"""A DeepSpeed config together with the trainer that hosts it, and fills in its "auto" values."""

import copy
from collections.abc import Iterator
from typing import Any

from stepwell.dialects.base import Context, Data, needed
from stepwell.dialects.deepspeed import DeepSpeed
from stepwell.dialects.hf.keys import TrainerKeys
from stepwell.errors import RecipeError
from stepwell.recipe.arguments import typed
from stepwell.recipe.overrides import set_key

_RATE = "optimizer.params.lr"
_WARMUP = "scheduler.params.warmup_num_steps"
_TOTAL = "scheduler.params.total_num_steps"
_LOWEST = "scheduler.params.warmup_min_lr"

_SOURCES: dict[str, tuple[str, tuple[str, ...]]] = {
    _RATE: ("optimizer.lr", ("learning_rate",)),
    "optimizer.params.betas": ("optimizer.betas", ("adam_beta1", "adam_beta2")),
    "optimizer.params.eps": ("optimizer.eps", ("adam_epsilon",)),
    "optimizer.params.weight_decay": ("optimizer.weight_decay", ("weight_decay",)),
    "scheduler.params.warmup_max_lr": ("optimizer.lr", ("learning_rate",)),
    _WARMUP: ("schedule.warmup_steps", ("warmup_steps", "warmup_ratio")),
    _TOTAL: ("schedule.total_steps", ("max_steps",)),
    "gradient_clipping": ("clip.norm", ("max_grad_norm",)),
}
"""What a host fills in, with the native key and the host's keys that can supply it."""


def hosted(config: Data, host: TrainerKeys, context: Context, *, whole: bool) -> Data:
    """The native data for `config`. Unless `host` is a `whole` config, it has a few overrides."""
    config = _filled(copy.deepcopy(config), host, context, whole=whole)
    engine, context.has_deepspeed = DeepSpeed.model_validate(config), True
    translated = engine.translate(context)
    if whole or (engine.optimizer is None and host.model_fields_set):
        if engine.scheduler is not None:  # the trainer's own is never built
            host = host.model_copy(update=_NO_SCHEDULE)
        translated = host.translate(context) | translated
        if engine.optimizer is not None:
            context.notes.append("DeepSpeed's optimizer decays biases and norms too")
    elif engine.optimizer is None:
        if not any(key.startswith("optimizer") for key in context.overrides):
            raise RecipeError(_NO_OPTIMIZER)
        translated["optimizer"] = {}
    translated.setdefault("schedule", {"total_steps": context.total_steps})
    if (peak := engine.peak()) is not None:
        if (own := translated["optimizer"].get("lr", peak)) != peak:
            context.notes.append(f"lr={own} has no effect, as the scheduler peaks at {peak}")
        translated["optimizer"]["lr"] = peak
    return translated


_NO_SCHEDULE = {
    **dict.fromkeys(["lr_scheduler_type", "lr_scheduler"], "constant"),
    **dict.fromkeys(["warmup_steps", "warmup_ratio"]),
}
_NO_OPTIMIZER = (
    "there is no optimizer block, so the host trainer's optimizer and schedule apply; give that "
    "config as host= (--host), or overrides such as optimizer.lr=1e-4"
)


def _filled(config: Data, host: TrainerKeys, context: Context, *, whole: bool) -> Data:
    present = dict(_leaves(config))
    if _is_auto(present.get(_LOWEST)):
        set_key(config, _LOWEST, 0)
    missing = []
    for key, (native, keys) in _SOURCES.items():
        if key not in present:
            continue
        supplied = whole or not host.model_fields_set.isdisjoint(keys)
        if not _is_auto(value := present[key]):
            if supplied and (theirs := _hosts(key, host, context, value)) != typed(value):
                raise RecipeError(
                    f"{key} is {value} in DeepSpeed's config, but the trainer's {keys[0]} gives "
                    f'{theirs}; make them agree, or write "auto"'
                )
        elif native in context.overrides:
            set_key(config, key, context.overrides[native])
        elif supplied or (key == _TOTAL and context.total_steps):
            set_key(config, key, _hosts(key, host, context))
        elif native == "optimizer.lr" and not _is_auto(present.get(_RATE, "auto")):
            set_key(config, key, present[_RATE])
        else:
            missing.append(key)
    if missing:
        hint = ", ".join(dict.fromkeys(f"{_SOURCES[key][0]}=..." for key in missing))
        also = "" if "optimizer" in config else f". Also, {_NO_OPTIMIZER}"
        raise RecipeError(
            f'{", ".join(missing)} {"is" if len(missing) == 1 else "are"} "auto"; give the host '
            f"trainer's config as host= (--host), or the overrides {hint}{also}"
        )
    return config


def _hosts(key: str, host: TrainerKeys, context: Context, stated: object = None) -> Any:
    """The host's value for `key`. Where that takes a step count that it lacks, `stated`."""
    total = context.length(host.max_steps)
    if key in (_WARMUP, _TOTAL) and total is None and stated is not None:
        return typed(stated)
    if key == _TOTAL:
        return needed(total, f'{key}="auto"', "max_steps")
    if key == _WARMUP:
        return max(1, host.warmup(Context(), total))
    values = [dict(host)[name] for name in _SOURCES[key][1]]
    return values[0] if len(values) == 1 else tuple(values)


def _is_auto(value: object) -> bool:
    return any(
        str(each).lower() == "auto" for each in (value if isinstance(value, list) else [value])
    )


def _leaves(data: Data, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
