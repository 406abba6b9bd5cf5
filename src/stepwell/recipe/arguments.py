"""`name=value` arguments. Their values are literals, and are never evaluated."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_NEXT = re.compile(r"[\s,;]+(?=[A-Za-z_]\w*\s*=(?!=))")
_WORD = re.compile(r"[A-Za-z_][\w.-]*")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\.?(nan|inf)", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_arguments(given: object) -> dict[str, Any]:
    """From a mapping, a list of strings, or one string with commas or spaces between them."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {str(name): typed(value) for name, value in given.items()}
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise ValueError("should be name=value strings, or a mapping")
    arguments: dict[str, Any] = {}
    for pair in (pair for item in items for pair in _pairs(item)):
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise ValueError(f"holds {pair!r}; write name=value, as in eps=1e-8")
        if name in arguments:
            raise ValueError(f"gives {name} twice; keep one")
        arguments[name] = _literal(name, text)
    return arguments


def typed(value: Any) -> Any:
    """A value that no schema describes, with numbers for the text that files leave them as."""
    if isinstance(value, list | tuple):
        return tuple(map(typed, value))
    if isinstance(value, Mapping):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        if text.lstrip("+-").replace("_", "").isdecimal():
            return int(text)
        return float(re.sub(r"\.(?=[a-zA-Z]{3})", "", text))
    return value


def _pairs(text: str) -> Iterator[str]:
    """Split before each `name=` that is outside brackets and quotes."""
    start = 0
    for gap in _NEXT.finditer(text):
        piece = text[start : gap.start()]
        bare = re.sub(r"'[^']*'|\"[^\"]*\"", "", piece)
        if not set(bare) & {"'", '"'} and sum(map(bare.count, "([{")) <= sum(
            map(bare.count, ")]}")
        ):
            yield from filter(None, [piece.strip()])
            start = gap.end()
    yield from filter(None, [text[start:].strip(" \t\n,;")])


def _literal(name: str, text: str) -> Any:
    if _WORD.fullmatch(text) or _NUMBER.fullmatch(text):
        return _WORDS.get(text.lower(), typed(text))
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(
            f"gives {name} the value {text!r}, which is no literal; write a number, a tuple, "
            "True, False, None or quoted text"
        ) from None
    return value if isinstance(value, str) else typed(value)
