"""Reading YAML, JSON and TOML into plain data."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from stepwell.errors import RecipeError
from stepwell.text import read_text

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32

_TOO_DEEP = f"it is nested too deeply: over {MAX_DEPTH} levels"
_TOML_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_TOML_KEY = re.compile(
    rf"(?:^|[\[{{,])[ \t]*+(?:{_TOML_PART}\.[ \t]*+){{{MAX_DEPTH + 1}}}", re.MULTILINE
)
"""tomllib takes time and memory by the square of a dotted key's length."""

_SLIPS = {
    "\xa0": "has a no-break space; type a plain one",
    "^```": "is a Markdown fence; remove it",
}
_YAML_SLIPS = {r"^ *\t": "is indented with a tab; use spaces"}
_JSON_SLIPS = {
    r"^[ \t]*(//|#)": "is a comment, which JSON does not allow; remove it",
    r",(?=\s*[]}])": "has a comma after the last item; remove it",
}
"""What pasting and editing leave in a file, and a parser's own message does not name."""


class _Loader(yaml.CSafeLoader):
    """Refuses repeated keys, and leaves numbers as text for the schema to convert.

    YAML 1.1 would read 010 as 8 and 1:30 as 90.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """Merge keys copy their aliases while the document is built, so count them first."""
        waiting = [node]
        for _ in range(MAX_VALUES):
            match waiting.pop():
                case yaml.MappingNode(value=pairs):
                    waiting += [value for _, value in pairs]
                case yaml.SequenceNode(value=items):
                    waiting += items
            if not waiting or len(waiting) > MAX_VALUES:
                break
        if waiting:
            raise ValueError(f"it has over {MAX_VALUES:,} values, aliases expanded")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=_repeated(key.value), problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: str(node.value))


def read_file(path: str | os.PathLike[str]) -> object:
    """The file's data. A name that does not end in .json or .toml is read as YAML."""
    text = read_text(path, RecipeError, MAX_BYTES)
    if not text.strip():
        return None  # TOML would read it as a recipe of defaults
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=_unique)
        if suffix == ".toml":
            if _LONG_TOML_KEY.search(text):
                raise ValueError(_TOO_DEEP)
            return tomllib.loads(text)
        return parse_yaml(text)
    except ValueError as cause:
        raise RecipeError(f"cannot parse {path}: {cause}{_likely_slip(text, suffix)}") from cause
    except RecursionError:
        raise RecipeError(f"{path} is nested too deeply to be a recipe") from None


def parse_yaml(text: str) -> object:
    """Raises `ValueError` with a one-line message."""
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as cause:
        if "nesting depth" in str(cause):  # libyaml's own limit, met while it looks ahead
            raise ValueError(_TOO_DEEP) from cause
        line = f"line {cause.problem_mark.line + 1}: " if cause.problem_mark else ""
        hint = "; quote a pattern that begins with *" if "alias" in str(cause) else ""
        raise ValueError(f"{line}{cause.problem}{hint}") from cause
    except KeyError as cause:  # from PyYAML's table of booleans
        raise ValueError(f"!!bool {cause} is neither true nor false") from cause
    except yaml.YAMLError as cause:
        raise ValueError(" ".join(str(cause).split())) from cause


def _likely_slip(text: str, suffix: str) -> str:
    own = {".json": _JSON_SLIPS, ".toml": {}}.get(suffix, _YAML_SLIPS)
    for pattern, slip in (_SLIPS | own).items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f". Line {line} {slip}"
    return ""


def _check_size(text: str) -> None:
    """Stop at a limit while scanning: libyaml builds the document by unchecked recursion."""
    depth = nodes = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        nodes += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        if nodes > 2 * MAX_VALUES:  # a value may have a key
            raise ValueError(f"it has over {MAX_VALUES:,} values")


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    data: dict[str, object] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(_repeated(key))
        data[key] = value
    return data


def _repeated(key: str) -> str:
    return f"the key {key!r} appears twice; keep one"
