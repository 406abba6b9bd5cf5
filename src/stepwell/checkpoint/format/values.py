"""State as JSON and tensors, without pickle. What JSON lacks is an object with one `$` key."""

import base64
import io
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.text import NESTING
from stepwell.compat.modules import inner_tensors
from stepwell.distributed.shards import is_dtensor
from stepwell.errors import CheckpointError

_SEQUENCES: dict[str, type] = {
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$size": torch.Size,
}
_MAPPINGS: dict[str, type] = {"$dict": dict, "$ordered_dict": OrderedDict, "$counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_PLAIN = frozenset({type(None), bool, int, str})
_EAGER = "$wrapper", "$sparse", "$quantized", "$namespace", "$attributes"
_LIGHTNING = "lightning.fabric.utilities.data", "lightning_fabric.utilities.data"
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: object, name: str) -> tuple[Any, dict[str, Tensor]]:
    """`value` as JSON data, and its tensors, each keyed by its path within `value`."""
    encoder = _Encoder(name)
    return encoder.encode(value, ()), encoder.tensors


def too_deep(place: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save {place}: it is nested more than {NESTING} levels deep, or holds "
        "itself; have state_dict() give a flatter state"
    )


class _Encoder:
    def __init__(self, name: str) -> None:
        self._name = name
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, path: tuple[object, ...]) -> Any:
        if len(path) > NESTING:
            raise too_deep(f"{self._place(path[:4])}...")
        kind = type(value)  # exactly: a subclass would come back as something else
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if kind is Tensor and value.layout is torch.strided and not value.is_quantized:
            return {"$tensor": self._keep(value, path)}
        if kind is list:
            if len(path) < NESTING and _PLAIN.issuperset(map(type, value)):
                return value.copy()
            return [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        if kind is dict and _has_plain_keys(value):
            if len(path) < NESTING and _PLAIN.issuperset(map(type, value.values())):
                return value.copy()
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        if kind in _MAPPINGS.values():
            pairs = [
                [self.encode(k, (*path, "key")), self.encode(v, (*path, k))]
                for k, v in value.items()
            ]
            return {_TAGS[kind]: pairs}
        if kind in _SEQUENCES.values():
            return {_TAGS[kind]: self.encode(list(value), path)}
        if kind is deque:
            return {"$deque": [self.encode(list(value), path), value.maxlen]}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype:
            return {"$dtype": str(value)}
        if parts := _taken_apart(value):
            return {parts[0]: self.encode(parts[1], path)}
        if not is_dtensor(value) and (inner := inner_tensors(value)):  # as torchao's tensors have
            context = value.__tensor_flatten__()[1]
            fields = [_path_of(kind), inner, context, list(value.size()), list(value.stride())]
            return {"$wrapper": self.encode(fields, path)}
        if isinstance(value, Tensor):
            return {"$tensor": self._keep(value, path)}
        if (
            kind is np.ndarray or isinstance(value, np.generic)
        ) and value.dtype.kind in "biufcSUMm":
            data = self.encode(value.tobytes(), path)
            return {"$numpy": [value.dtype.str, value.shape if kind is np.ndarray else None, data]}
        raise CheckpointError(
            f"cannot save {self._place(path)}: it is a {kind.__qualname__}, and checkpoints hold "
            "no pickles; have state_dict() give tensors, NumPy values, numbers, text and "
            "containers of them"
        )

    def _place(self, path: tuple[object, ...]) -> str:
        return self._name + "".join(f"[{part!r}]" for part in path)

    def _keep(self, tensor: Tensor, path: tuple[object, ...]) -> str:
        key = "/".join(map(str, path))
        while key in self.tensors or key in ("", "__metadata__"):
            key += "~"
        self.tensors[key] = tensor
        return key


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return {str}.issuperset(map(type, mapping)) and "\0$" not in "\0".join(("", *mapping))


def _taken_apart(value: Any) -> tuple[str, Any] | None:
    """The tag and the plain content of the other values that modules and hyperparameters hold."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            entries = value.detach().to_sparse_coo().coalesce()
            block = value.values().shape[1:3] if "_bs" in str(value.layout) else None
            layout = str(value.layout).removeprefix("torch.")
            return "$sparse", [layout, block, entries.indices(), entries.values(), value.shape]
        if not value.is_quantized:
            return None
        if value.qscheme() == torch.per_tensor_affine:
            scales: list[Any] = [value.q_scale(), value.q_zero_point()]
        else:
            scales = [value.q_per_channel_scales(), value.q_per_channel_zero_points()]
            scales.append(value.q_per_channel_axis())
        return "$quantized", [value.dequantize(), *scales, value.dtype]
    if type(value) is io.BytesIO:
        return "$buffer", [value.getvalue()]
    if isinstance(value, PurePath):
        return "$path", str(value)
    if type(value) is Namespace:
        return "$namespace", vars(value)
    if _path_of(type(value)) in (f"{each}.AttributeDict" for each in _LIGHTNING):
        return "$attributes", dict(value)
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.Container):
        return "$omegaconf", omegaconf.OmegaConf.to_container(value, resolve=True)
    return None


def decode(data: Any, tensor: Callable[[str], Any], *, lazily: bool = False) -> Any:
    """The inverse of `encode`. `tensor` finds one by its key. If `lazily`, it stays unread."""
    if isinstance(data, list):
        return [decode(item, tensor, lazily=lazily) for item in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if not tag.startswith("$"):
        return {key: decode(item, tensor, lazily=lazily) for key, item in data.items()}
    content = decode(data[tag], tensor, lazily=lazily and tag not in _EAGER)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    match tag:
        case "$tensor":
            return tensor(content) if lazily else tensor(content).read()
        case "$wrapper":
            return loaded_subclass(content[0]).__tensor_unflatten__(*content[1:])
        case "$sparse":
            layout, block, *parts = content
            entries = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
            return entries.to_sparse(layout=vars(torch)[layout], blocksize=block)
        case "$quantized":
            per_tensor = len(content) == 4
            quantize: Any = torch.quantize_per_tensor if per_tensor else torch.quantize_per_channel
            return quantize(*content)
        case "$buffer":
            return io.BytesIO(*content)
        case "$path":
            return Path(content)
        case "$namespace":
            return Namespace(**content)
        case "$attributes":  # a program without the library gets the plain content
            libraries = (sys.modules[each] for each in _LIGHTNING if each in sys.modules)
            return next((each.AttributeDict(content) for each in libraries), content)
        case "$omegaconf":
            return (
                library.OmegaConf.create(content)
                if (library := sys.modules.get("omegaconf"))
                else content
            )
        case "$float":
            return float(content)
        case "$deque":
            return deque(*content)
        case "$bytes":
            return base64.b64decode(content)
        case "$dtype":
            return _DTYPES[content]
        case "$numpy":
            dtype, shape, raw = content
            array = np.frombuffer(raw, np.dtype(dtype))
            return array[0] if shape is None else array.reshape(shape).copy()
    raise CheckpointError(f"the saved state has the unknown tag {tag!r}; upgrade stepwell")


def read_all(data: Any) -> Any:
    """`data`, with every `LazyTensor` in it read."""
    if type(data) in _MAPPINGS.values():
        return type(data)({key: read_all(value) for key, value in data.items()})
    if type(data) in (list, tuple):
        return type(data)(map(read_all, data))
    if type(data) is deque:
        return deque(map(read_all, data), data.maxlen)
    return data.read() if isinstance(data, LazyTensor) else data


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def loaded_subclass(path: str) -> Any:
    """Only a tensor class that the program has imported itself: a checkpoint imports nothing."""
    kinds: list[type] = [Tensor]
    for kind in kinds:
        if _path_of(kind) == path:
            return kind
        kinds += kind.__subclasses__()
    raise CheckpointError(f"the saved state holds a {path}; import its module before resuming")
