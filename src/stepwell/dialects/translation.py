"""From a block in any dialect to a native recipe's data."""

from collections.abc import Iterator
from inspect import isclass
from typing import get_args, get_origin

from stepwell.dialects.base import Context, Data, Keys
from stepwell.dialects.deepspeed import DeepSpeed
from stepwell.dialects.detection import DIALECTS, detect
from stepwell.dialects.hf.hosting import hosted
from stepwell.dialects.hf.keys import TrainerKeys
from stepwell.dialects.hf.llamafactory import LlamaFactory
from stepwell.errors import RecipeError, suggestion
from stepwell.recipe.overrides import set_key
from stepwell.recipe.schema import Recipe
from stepwell.recipe.sources import find_beside, read_beside


def translate(name: str, block: Data, overrides: Data, context: Context) -> Data:
    """Overrides in the dialect's keys go into `block`; those in native keys, into the context."""
    kind, host = DIALECTS[name], dict(context.host or {})
    if context.host is not None and kind is not DeepSpeed:
        raise RecipeError(f"host= goes with a DeepSpeed config, and this one is {name}; remove it")
    wrappers = [key for key, value in block.items() if value is kind.prepared(block)]
    block = kind.prepared(block)
    for key, value in overrides.items():
        own = key.removeprefix(f"{wrappers[0]}.") if wrappers else key
        if _has_key(kind, own):
            set_key(block, own, value, exclusive=False)
        elif key.partition(".")[0] in Recipe.model_fields:
            context.overrides[key] = value
        elif kind is DeepSpeed and _has_key(LlamaFactory, key):
            set_key(host, key, value, exclusive=False)
        else:
            hint = suggestion(key, [*_keys(kind), *Recipe.model_fields])
            raise RecipeError(f"the override {key} is no key of {name} or of a recipe; {hint}")

    if kind is DeepSpeed:
        trainer = DIALECTS.get(detect(host) or "", LlamaFactory)
        keys = (trainer if issubclass(trainer, TrainerKeys) else LlamaFactory).model_validate(host)
        return hosted(block, keys, context, whole=context.host is not None)
    parsed = kind.model_validate(block)
    if isinstance(parsed, TrainerKeys) and (engine := _engine_config(parsed, context)):
        return hosted(engine, parsed, context, whole=True)
    return parsed.translate(context)


def _engine_config(trainer: TrainerKeys, context: Context) -> Data | None:
    if not isinstance(config := trainer.deepspeed, str):
        return config
    if find_beside(config, context.folder) is None:
        context.notes.append(
            f"deepspeed: {config} was not found, so any optimizer or scheduler in it has no "
            "effect; load that file, with this config as host="
        )
        return None
    if not isinstance(data := read_beside(config, context.folder), dict):
        raise RecipeError(f"deepspeed: {config} holds no config; check the path")
    return data


def _has_key(kind: type[Keys], key: str) -> bool:
    """Whether `key` is the dialect's, or is within or around one. verl has no `optimizer.lr`."""
    return any(
        f"{own}.".startswith(f"{key}.") or (key.startswith(f"{own}.") and own != "optimizer")
        for own in _keys(kind)
    )


def _keys(kind: type[Keys], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        kinds = get_args(field.annotation) or [field.annotation]
        kinds = [] if get_origin(field.annotation) is tuple else kinds
        if inner := [each for each in kinds if isclass(each) and issubclass(each, Keys)]:
            yield from _keys(inner[0], f"{prefix}{name}.")
        else:
            yield prefix + name
