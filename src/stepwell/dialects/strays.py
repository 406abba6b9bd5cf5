"""What a config says that its dialect does not read, and what it leaves unsaid."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stepwell.dialects.base import DIALECTS, NATIVE, Context, Data, Keys, misspelling, present
from stepwell.dialects.unread import WAY_OUT
from stepwell.errors import RecipeError, listing

Path = tuple[str, ...]

COMPOSE = (
    "some settings come from the files under `defaults`, which stepwell does not merge; compose "
    "the config first (hydra.compose, or your command with --cfg job), and give the result"
)

# A config that sets one of these under another name than its dialect's is in another dialect.
_MAIN = re.compile(
    r"(base_|max_|peak_|init_|initial_)?(lr|learning_?rate)|opt|optim|optimi[sz]er(_type|_name|_cls)?"
    r"|(lr_|learning_rate_)?(sched|schedule|scheduler)(_type|_name|_style)?"
    r"|(lr_)?decay_(style|type)|(num_|lr_)?warm_?up(_(steps?|iters|ratio|fraction|epochs|"
    r"proportion|updates|steps_ratio))?|adafactor|use_8bit_(adam|optimizer)"
)
_LESSER = re.compile(
    r"wd|weight_decay|betas|(adamw?_)?beta_?[12]|adamw?_(betas|eps|epsilon)|momentum|min_lr|lr_min"
    r"|(max_|clip_)?grad(ient)?_(norm|clip|clipping)(_norm|_val|_value|_clip)?|clip_grad|max_norm"
)
_RELATED = re.compile(
    r"(^|_)(lrs?|learning_rate|optim|optimi[sz]er|scheduler|warmup|weight_decay|adamw?|muon)(_|$)|^eps$"
)
# Where the optimizer's state is kept, saved or logged changes no update.
_UNRELATED = re.compile(
    r"profil|load|save|(^|_)log(s|ging)?(_|$)|monitor|^zero_|distributed|multi_turn|noise|ltd"
)
_RATE = re.compile(r"(^|_)(lrs?|learning_?rate)(_|$)")
_DECAY = re.compile(r"(^|_)(wd|weight_decay)(_|$)")
_INCLUDES = {"recipe", "base", "_base_", "base_config", "extends", "include", "includes", "inherit"}
_FILE = re.compile(r"\.(ya?ml|json|toml)\b")


def settings_in(data: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Each key that is set, and whose name speaks of an optimizer, a rate or a schedule."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from settings_in(item, (*path, str(index))) if isinstance(item, dict) else ()
    for key, value in data.items() if isinstance(data, dict) else ():
        word = _word(key)
        if value is None or value is False or value in ("", [], {}) or _UNRELATED.search(word):
            continue
        if _MAIN.fullmatch(word) or _LESSER.fullmatch(word) or _RELATED.search(word):
            yield (*path, key), value
        else:
            yield from settings_in(value, (*path, key))


def check_strays(name: str, section: Data, path: Path, context: Context, *, named: bool) -> None:
    """Refuse or note each setting in `section` that the dialect will not read at `path`.

    If the user `named` the dialect, the config is read, but a run may still be refused.
    """
    block, outside = _split(section, path)
    kind = DIALECTS.get(name)
    if kind is None:  # a recipe's own keys are checked by the schema
        proven, strays = False, list(settings_in(outside))
    else:
        proven, inner = bool(kind.evidence(block)), kind.prepared(block)
        wrapper = tuple(key for key, value in block.items() if value is inner)
        strays = list(settings_in(_unread(inner, list(kind.dotted_keys())), path + wrapper))
        if wrapper:
            strays += settings_in(_split(block, wrapper)[1], path)
        if not (name.startswith("verl") and path[-1:] == ("optim",)):  # the rest is verl's own
            strays += settings_in(outside)
        path += wrapper

    refused = []
    for place, value in strays:
        word, is_beside = _word(place[-1]), place[:-1] == path
        if kind and is_beside and misspelling(place[-1], kind.model_fields):
            continue  # the dialect names the key that was meant
        is_grave = _MAIN.fullmatch(word) or (not proven and _LESSER.fullmatch(word))
        if is_grave and (is_beside or not proven) and not named:
            refused.append(".".join(place))
        elif value not in (0, "0"):
            note = f"{'.'.join(place)} has no effect, as {name} does not read it"
            note_unread(context, note, word if place[: len(path)] == path else "")
    if refused:
        raise RecipeError(
            f"the keys fit {name}, which would ignore {listing(refused)}. Use {name}'s own keys, "
            f"or confirm it with dialect={name!r} (--dialect). For another framework, {WAY_OUT}"
        )


def note_unread(context: Context, note: str, key: str) -> None:
    """A key that sets a rate, a warm-up, a decay or a clip cannot be passed over in a run."""
    if _MAIN.fullmatch(key) or _LESSER.fullmatch(key) or _RATE.search(key) or _DECAY.search(key):
        context.unmet.append(f"{note}; remove it, and say it in a recipe's own keys or groups")
    context.notes.append(note)


def written_options(context: Context) -> frozenset[str]:
    """Which of the rate and the weight decay a foreign config sets itself."""
    assumed = [_word(key) for key in context.assumed]
    names = {"lr": {"lr", "learning_rate"}, "weight_decay": {"wd", "weight_decay"}}
    return frozenset(option for option, keys in names.items() if keys.isdisjoint(assumed))


def check_composed(root: Data, path: Path, context: Context, *, named: bool) -> None:
    """A config may bring in other files, as Hydra's `defaults` does, with the missing keys."""
    for depth in range(len(path) + 1):
        for key, value in _split(root, path[:depth])[0].items():
            if not (key.lower() in _INCLUDES and _FILE.search(str(value))):
                continue
            if not named:
                raise RecipeError(
                    f"{key} takes settings from {value}, which stepwell does not merge; give that "
                    "file, with this one's changes as overrides= (--set)"
                )
            context.notes.append(f"the file under `{key}` was not read")
    if not isinstance(entries := root.get("defaults"), list | str):
        return
    for entry in [entries] if isinstance(entries, str) else entries:
        group = next(iter(entry), "") if isinstance(entry, dict) else str(entry)
        if group == "_self_" or "hydra/" in group:
            continue
        is_whole = isinstance(entry, str) and not {"/", "@"} & set(group.lstrip("./"))
        package = re.split(r"[./ ]", group.rpartition("@")[2])
        touches = {"_here_", "_global_", *path} & set(package) or re.search("optim|sched", group)
        if (is_whole or isinstance(entries, str) or touches) and not named:
            raise RecipeError(COMPOSE)
        context.notes.append("the files under `defaults` were not read")


def defaults_taken(keys: Keys, prefix: str = "") -> Iterator[str]:
    for key, value in keys:
        if isinstance(value, Keys):
            yield from defaults_taken(value, f"{prefix}{key}.") if not key.endswith("args") else ()
        elif key not in keys.model_fields_set and value is not None and value is not False:
            yield from [prefix + key] if _MAIN.fullmatch(key) or _LESSER.fullmatch(key) else ()


def note_defaults(name: str, block: Mapping[str, Any], context: Context) -> None:
    """Say whose defaults were assumed, unless the block names its own class."""
    if name == NATIVE or not context.assumed or present(["_target_"], block):
        return
    note = f"the defaults of {name} were assumed for {', '.join(context.assumed)}"
    if not DIALECTS[name].evidence(block):
        note += "; no key proves the framework, so set these if yours is another"
    context.notes.append(note)


def _word(key: str) -> str:
    return key.lower().lstrip("-").replace("-", "_").rpartition(".")[2]


def _split(data: Data, path: Path) -> tuple[Data, Data]:
    """The block at `path`, and `data` without it."""
    if not path:
        return data, {}
    block, rest = _split(data[path[0]], path[1:])
    return block, {**data, path[0]: rest}


def _unread(block: Data, read: list[str]) -> Data:
    """`block` without the dotted keys in `read`. A section that is read in part keeps the rest."""
    rest = {}
    for key, value in block.items():
        inner = [each.removeprefix(f"{key}.") for each in read if each.startswith(f"{key}.")]
        if key not in read and not inner:
            rest[key] = value
        elif inner and isinstance(value, dict) and not next(settings_in({key: True}), None):
            rest[key] = _unread(value, inner)
    return rest
