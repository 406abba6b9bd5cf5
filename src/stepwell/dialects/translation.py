"""From a block in any dialect to a native recipe's data."""

from stepwell.dialects.base import DIALECTS, Context, Data, Keys
from stepwell.dialects.deepspeed import DeepSpeed
from stepwell.dialects.detection import detect
from stepwell.dialects.hf.hosting import hosted
from stepwell.dialects.hf.keys import TrainerKeys
from stepwell.dialects.hf.llamafactory import LlamaFactory
from stepwell.dialects.strays import defaults_taken
from stepwell.errors import RecipeError, suggestion
from stepwell.recipe.overrides import set_key
from stepwell.recipe.schema import Recipe
from stepwell.recipe.sources import find_beside, read_beside


def translate(name: str, block: Data, overrides: Data, context: Context) -> Data:
    """Overrides in the dialect's keys go into `block`; those in native keys, into the context."""
    kind, host = DIALECTS[name], dict(context.host or {})
    if context.host is not None and kind is not DeepSpeed:
        raise RecipeError(f"host= goes with a DeepSpeed config, and this one is {name}; remove it")
    outer, block = block, kind.prepared(block)
    wrappers = [key for key, value in outer.items() if value is block]
    for key, value in overrides.items():
        own = key.removeprefix(f"{wrappers[0]}.") if wrappers else key
        if _has_key(kind, own):
            set_key(block, own, value, exclusive=False)
        elif key.partition(".")[0] in Recipe.model_fields:
            context.overrides[key] = value
        elif kind is DeepSpeed and _has_key(LlamaFactory, key):
            set_key(host, key, value, exclusive=False)
        else:
            hint = suggestion(key, [*kind.dotted_keys(), *Recipe.model_fields])
            raise RecipeError(f"the override {key} is no key of {name} or of a recipe; {hint}")

    if kind is DeepSpeed:
        trainer = DIALECTS.get(detect(host) or "", LlamaFactory)
        if not issubclass(trainer, TrainerKeys):
            raise RecipeError(
                f"the host is a {trainer.dialect} config; give that of a trainer built on "
                "transformers, or overrides such as optimizer.lr=1e-4"
            )
        keys = trainer.model_validate(trainer.prepared(host))
        return hosted(block, keys, context, whole=context.host is not None)
    parsed = kind.model_validate(block)
    context.assumed = list(defaults_taken(parsed))
    if isinstance(parsed, TrainerKeys) and (engine := _engine_config(parsed, context)):
        return hosted(engine, parsed, context, whole=True)
    return parsed.translate(context)


def _engine_config(trainer: TrainerKeys, context: Context) -> Data | None:
    if not isinstance(config := trainer.deepspeed, str):
        return config
    if find_beside(config, context.folder) is None:
        context.cannot_honour(
            f"deepspeed: {config} was not found, so any optimizer or scheduler in it has no "
            "effect; correct the path, or override deepspeed=null"
        )
        return None
    if not isinstance(data := read_beside(config, context.folder), dict):
        raise RecipeError(f"deepspeed: {config} holds no config; check the path")
    return data


def _has_key(kind: type[Keys], key: str) -> bool:
    """Whether `key` is the dialect's, or is within or around one. verl has no `optimizer.lr`."""
    return any(
        f"{own}.".startswith(f"{key}.") or (key.startswith(f"{own}.") and own != "optimizer")
        for own in kind.dotted_keys()
    )
