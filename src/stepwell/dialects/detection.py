"""Finding the recipe within a config, and telling whose spelling it has.

The order in which the dialects are asked decides nothing. A mark, which is a key that only one
framework has, settles the matter. A block without a mark goes to the dialect that reads most of it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from stepwell.dialects.base import DIALECTS, NATIVE, Dialect, dialect_name, misspelling
from stepwell.dialects.strays import COMPOSE, settings_in
from stepwell.dialects.unread import WAY_OUT, refuse_unread
from stepwell.dialects.verl.base import Verl
from stepwell.errors import RecipeError, listing, suggestion
from stepwell.recipe.schema import Recipe

Path = tuple[str, ...]


def checked_name(dialect: str) -> str:
    name, names = dialect_name(dialect), [NATIVE, *sorted(DIALECTS)]
    if name not in names:
        raise RecipeError(f"the dialect {dialect!r} is unknown; {suggestion(name, names)}")
    return name


def locate(
    data: Mapping[str, Any], dialect: str | None, within: Path, *, has_defaults: bool
) -> tuple[Path, str]:
    """The path of the one block in `data`, and its dialect. By default, `data` is native."""
    kinds = DIALECTS.values()
    keys = (key for kind in kinds for key in (*kind.model_fields, *kind.marks))
    words = {key.partition(".")[0] for key in keys} | {"schedule", "clip", "_target_"}
    found = dict(_blocks(data, (), dialect, words))
    if len(found) > 1:
        choices = [f"{'.'.join(within + path)} ({name})" for path, name in found.items()]
        raise RecipeError(
            f"there are several optimizer blocks: {listing(choices, most=8)}; pick one with "
            "section= (--section)"
        )
    path, name = found.popitem() if found else ((), NATIVE)
    if dialect is None and name == NATIVE:
        block = data
        for part in path:
            block = block[part]
        _check_native(block, has_defaults)
    return path, dialect or name


def detect(block: Mapping[str, Any]) -> str | None:
    """The dialect of `block` itself. Raises if the keys point to several, or to an unread one."""
    refuse_unread(block)
    candidates = [kind for kind in DIALECTS.values() if kind.recognises(block)]
    if proven := {kind.dialect: keys for kind in candidates if (keys := kind.evidence(block))}:
        return _only(proven)
    read = {kind.dialect: keys for kind in candidates if (keys := _read_keys(kind, block))}
    if read:
        most = max(map(len, read.values()))
        return _only({name: keys for name, keys in read.items() if len(keys) == most})
    sections = (isinstance(block.get(key), dict) for key in ("optimizer", "schedule", "clip"))
    return NATIVE if any(sections) else None


def _read_keys(kind: type[Dialect], block: Mapping[str, Any]) -> list[str]:
    """The keys that `kind` reads, or none if the block is mostly strange to it."""
    block, fields = kind.prepared(dict(block)), kind.model_fields
    read = [key for key in block if key in fields or misspelling(key, fields)]
    return read if 2 * len(read) >= len(block) or block.keys() & set(kind.hints) else []


def _only(keys_of: Mapping[str, list[str]]) -> str:
    if len(keys_of) > 1:
        claims = " and ".join(f"{name} ({listing(keys_of[name], 3)})" for name in sorted(keys_of))
        raise RecipeError(
            f"the keys do not tell the framework: they fit {claims}; name it with dialect= "
            "(--dialect)"
        )
    return next(iter(keys_of))


def _check_native(block: Mapping[str, Any], has_defaults: bool) -> None:
    """A recipe with a slip is left to the schema, which names the key. Other files end here."""
    fields = Recipe.model_fields
    strange = [key for key in block if key not in fields and not misspelling(key, fields)]
    settings = [".".join(path) for path, _ in settings_in(block)]
    if not strange:
        return
    if has_defaults:
        raise RecipeError(COMPOSE)
    if not settings and block.keys().isdisjoint(fields):
        raise RecipeError(
            f"no key sets an optimizer, a rate or a schedule (there are {listing(strange)}); "
            "give the training config, or write a recipe, such as 'optimizer: {lr: 3e-4}'"
        )
    if len(block) >= 3 * len(strange):  # mostly a recipe's sections
        return
    raise RecipeError(
        f"this is no recipe, which would have no {listing(strange, 3)}, and no key shows it to be "
        f"from a framework that stepwell reads ({', '.join(sorted(DIALECTS))}). If it is, name "
        f"the framework with dialect= (--dialect). Otherwise {WAY_OUT}"
    )


def _blocks(
    data: Mapping[str, Any], path: Path, wanted: str | None, words: set[str]
) -> Iterator[tuple[Path, str]]:
    """An inner section is examined only if it has one of the dialects' `words` as a key."""
    if path and words.isdisjoint(data):
        name = None
    else:
        name = detect(data) if wanted is None else _claimed(data, path, wanted)
    if name is not None and not _holds_verls(data):
        yield path, name
        return
    inner = [
        block
        for key, value in data.items()
        if isinstance(value, dict) and value
        for block in _blocks(value, (*path, key), wanted, words)
    ]
    # A whole verl config has other keys that look like a trainer's, as in its rollout settings.
    verls = [block for block in inner if block[1].startswith("verl")]
    yield from verls or inner


def _claimed(data: Mapping[str, Any], path: Path, wanted: str) -> str | None:
    """The user has named the dialect, so any sign of an optimizer's block will do."""
    if wanted in DIALECTS and DIALECTS[wanted].recognises(data):
        return wanted
    if name := next((name for name, kind in DIALECTS.items() if kind.recognises(data)), None):
        return name
    if any(isinstance(data.get(key), dict) for key in ("optimizer", "schedule", "clip")):
        return NATIVE
    if wanted in DIALECTS and not path:
        kind = DIALECTS[wanted]
        return None if kind.model_fields.keys().isdisjoint(kind.prepared(dict(data))) else wanted
    return None


def _holds_verls(data: Mapping[str, Any]) -> bool:
    optim, kinds = data.get("optim"), [k for k in DIALECTS.values() if issubclass(k, Verl)]
    return isinstance(optim, dict) and any(kind.recognises(optim) for kind in kinds)
