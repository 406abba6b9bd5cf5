"""Whatever holds a config, as plain dicts and lists."""

import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from stepwell.errors import RecipeError
from stepwell.recipe.files import MAX_DEPTH, read_file

_REFERENCE = re.compile(r"\$\{(\w+(?:\.\w+)*)\}")


def plain(value: object, origin: str, depth: int = 0) -> Any:
    """`value` as nested dicts and lists. It is a copy, which overrides are free to edit."""
    if depth > MAX_DEPTH:
        raise RecipeError(f"{origin} is nested too deeply: over {MAX_DEPTH} levels")
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = _fields(value)
    elif _is_omegaconf(value):
        value = _resolved(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, origin, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, origin, depth + 1) for item in value]
    return value


def with_references(value: Any, root: Mapping[str, Any], hops: int = 0) -> Any:
    """`value` with each lone Hydra-style `${a.b}` replaced by the number or text there."""
    if isinstance(value, dict):
        return {key: with_references(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [with_references(item, root) for item in value]
    if not isinstance(value, str) or not (match := _REFERENCE.fullmatch(value)) or hops > 8:
        return value
    target: Any = root
    for part in match[1].split("."):
        if not isinstance(target, dict) or part not in target:
            return value
        target = target[part]
    return value if isinstance(target, dict | list) else with_references(target, root, hops + 1)


def find_beside(name: str, folder: Path | None) -> Path | None:
    """The file that a config names: from the working folder, or else from the config's own."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown ~user)
    return next((p for p in (path, (folder or Path()) / path) if os.path.isfile(p)), None)  # noqa: PTH113


def read_beside(name: str, folder: Path | None) -> Any:
    return plain(read_file(find_beside(name, folder) or name), name)


def _fields(instance: Any) -> dict[str, Any]:
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    name = type(instance).__name__
    is_verls = re.fullmatch(r"(FSDP|Mcore|VeOmni|Torchtitan)OptimizerConfig", name)
    return {**fields, "_target_": name} if is_verls else fields


def _is_omegaconf(value: object) -> bool:
    return "omegaconf" in sys.modules and isinstance(value, sys.modules["omegaconf"].Container)


def _resolved(node: Any) -> object:
    """One level. A value that cannot be resolved stays text, and is an error only if it is read."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    values: Any = OmegaConf.to_container(node, resolve=False)
    values = values if isinstance(values, dict) else list(values)
    for key in list(values) if isinstance(values, dict) else range(len(values)):
        try:
            values[key] = node[key]
        except OmegaConfBaseException:
            continue
    return values
