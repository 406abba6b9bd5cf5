"""The files that a Trainer's checkpoint has besides the state: ours, and those of users' code."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path

import numpy as np
import torch

Stamps = dict[str, tuple[int, int, int]]
"""For each file under a folder, what changes when it is written."""

_ADVICE = (
    b"this_is_a_checkpoint_of_stepwell\nfirst_run__stepwell_export_CHECKPOINT_OUT_--to_trainer"
)
TRIPWIRES = dict.fromkeys(["optimizer.pt", "scheduler.pt"], b"\x80\x02c" + _ADVICE + b"\n.")
"""Without these files the stock Trainer would restart the moments and the schedule in silence.

Each is a pickle of one name that nothing defines, so `torch.load` fails and shows that name.
"""
_SECRET = re.compile(
    r"((hub|hf|auth|access|api|session)_)?token|.*_(hub|auth|access|api)_token"
    r"|(.*_)?(secret(_access)?(_key)?|password|api_?key|authorization)",
    re.IGNORECASE,
)


class _Secret(str):
    """Pickles as None. The Trainer pickles its arguments beside the model, and pushes that file."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


def hide_secrets(settings: dict[str, object]) -> None:
    """Also within such arguments as `model_init_kwargs`. The program can still use them."""
    for name, value in settings.items():
        if isinstance(value, dict):
            hide_secrets(value)
        elif _is_secret(name, value):
            settings[name] = _Secret(value)


def as_json(settings: Mapping[str, object], indent: int | None = None) -> bytes:
    """Whatever a metric or an argument is, it is written in some form."""
    try:
        return json.dumps(settings, indent=indent, default=_plain).encode()
    except TypeError:  # a key that JSON cannot hold
        return json.dumps(_plain(settings), indent=indent).encode()


def fields_of(instance: object) -> dict[str, object]:
    assert dataclasses.is_dataclass(instance)
    names = {field.name for field in dataclasses.fields(instance)}
    return {name: value for name, value in vars(instance).items() if name in names}


def without_secrets(settings: Mapping[str, object]) -> dict[str, object]:
    return {str(k): None if _is_secret(k, v) else _plain(v) for k, v in settings.items()}


def stamps_in(folder: Path) -> Stamps:
    found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {
        path.relative_to(folder).as_posix(): (status.st_ino, status.st_size, status.st_mtime_ns)
        for path, status in found.items()
    }


def written_since(stamps: Stamps, folder: Path) -> Stamps:
    return {name: now for name, now in stamps_in(folder).items() if now != stamps.get(name)}


def contents(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names}


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return without_secrets(value)
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(fields_of(value))
    is_a_name = isinstance(value, os.PathLike | torch.dtype | torch.device | complex)
    return str(value) if is_a_name else f"<{type(value).__name__}>"  # a repr may show a secret


def _is_secret(name: object, value: object) -> bool:
    return isinstance(value, str) and _SECRET.fullmatch(str(name)) is not None
