"""A live module's state dict, sorted into plain tensors, which can be streamed, and the rest."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell.checkpoint.format.tensors import DTYPE_CODES
from stepwell.compat import fsdp1, zero
from stepwell.compat.modules import inner_tensors
from stepwell.distributed.regions import is_sharded
from stepwell.distributed.shards import (
    FlatShard,
    by_own_shape,
    is_plain,
    local,
    shape_of,
    shard_of,
    whole,
)
from stepwell.names import canonical, reshard, unwrap
from stepwell.runtime.checks import check_memory

COMPUTED = "computed:"
"""Begins the name of a tensor that a library's file holds, and that the module does not."""


class ModuleState:
    def __init__(self, target: nn.Module) -> None:
        self.target, self.module = target, unwrap(target)
        reshard(self.module)
        self.raw = _state_dict(self.module)
        """As the module gives it. Under FSDP1, make this object within `fsdp1.unflattened`."""
        for key, value in self.raw.items():
            if isinstance(value, Tensor) and fsdp1.is_managed(value):
                self.raw[key] = by_own_shape(value)
        self.tensors: dict[str, Tensor] = {}
        """By canonical name. They share the module's memory."""
        self.extra: dict[str, Any] = {}
        """What only `load_state_dict` can put back: extra state, sparse tensors and the like."""
        self.lazy: set[str] = set()
        """The names of a lazy module's tensors that have no shape yet."""
        for key, value in self.raw.items():
            if is_lazy(value):
                self.lazy.add(canonical(key))
            elif is_extra(key, value):
                self.extra[canonical(key)] = value
            else:
                self.tensors.update(plain_parts(canonical(key), value))
        self._names: dict[object, str] = {}
        firsts = {n: self._names.setdefault(identity(t), n) for n, t in self.tensors.items()}
        self.aliases = {name: first for name, first in firsts.items() if first != name}
        """For each name but the first of a tied tensor, that first name."""
        self.computed: dict[str, Tensor] = {}

    @cached_property
    def hollow(self) -> list[str]:
        """The names of ZeRO-3's empty placeholders."""
        return [name for name, tensor in self.tensors.items() if shape_of(tensor) != tensor.shape]

    @property
    def is_sharded(self) -> bool:
        return bool(self.hollow) or any(map(is_sharded, self.tensors.values()))

    def unlisted_buffers(self) -> dict[str, Tensor]:
        """Those that the state dict leaves out, such as rotary frequencies, if they have values."""
        buffers = {canonical(name): each for name, each in self.module.named_buffers()}
        return {
            name: each
            for name, each in buffers.items()
            if not (name in self.tensors or name in self.lazy or is_extra(name, each))
            if is_plain(local(each)) and each.dtype in DTYPE_CODES and not check_memory(each)
            if self.find(each) is None and not each.is_inference()
        }

    def find(self, tensor: Tensor) -> str | None:
        """The first name under which the module holds `tensor`."""
        return self._names.get(identity(tensor))

    def source_of(self, key: str, tensor: Tensor) -> str:
        """The name of a tensor that a library writes under `key`. A new tensor joins `computed`."""
        parts = dict(plain_parts(key, tensor)) if not is_extra("", tensor) else {}
        if list(parts) != [key] or parts[key].dtype != tensor.dtype:
            raise ValueError(f"{key} is a {type(tensor).__name__} that safetensors cannot hold")
        if (name := self.find(parts[key])) is None:
            name = f"{COMPUTED}{len(self.computed)}:{key}"
            self.computed[name] = parts[key].detach()
        return name

    def gathered(self, name: str) -> Tensor:
        """All of one tensor. Every rank must ask for the same ones, in the same order."""
        tensor = self.computed[name] if name in self.computed else self.tensors[name]
        if shape_of(tensor) == tensor.shape:
            return whole(tensor.detach())
        with zero.gathered(tensor):
            return tensor.detach().clone()


def is_extra(name: str, value: object) -> bool:
    """Whether a state dict's item cannot be streamed: extra state, or no dense tensor."""
    if name.rpartition(".")[2] == "_extra_state" or not isinstance(value, Tensor):
        return True
    return value.layout != torch.strided or value.is_quantized


def identity(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements of the same memory."""
    if isinstance(tensor, FlatShard):
        return id(tensor.holder)
    if tensor.is_meta or not tensor.numel() or not is_plain(tensor) or fsdp1.is_managed(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def plain_parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of `tensor`'s memory that safetensors can hold.

    torchao's int8 `weight` gives `weight.qdata` and `weight.scale`, for example. A subclass that
    only wraps one tensor of its own shape and dtype keeps the name.
    """
    if type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in DTYPE_CODES:
        yield name, tensor
        return
    parts, shard = inner_tensors(local(tensor)), shard_of(tensor)
    forms = [(part.shape, part.dtype) for part in parts.values()]
    if forms == [(local(tensor).shape, tensor.dtype)]:
        (part,) = parts.values()
        yield from plain_parts(name, shard.wrap(part) if shard else part)
    elif parts and not shard:
        for attribute, part in parts.items():
            yield from plain_parts(f"{name}.{attribute}", part)
    elif tensor.dtype in DTYPE_CODES or shard:
        yield name, tensor
    elif tensor.is_complex():
        yield name, torch.view_as_real(tensor.detach())
    else:
        yield name, tensor.detach().view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def owner_of(name: str, modules: Mapping[str, nn.Module]) -> str:
    """The path of the innermost of `modules` that the state dict's key `name` lies under."""
    while name and (name := name.rpartition(".")[0]) not in modules:
        pass
    return name


def _state_dict(module: nn.Module) -> dict[str, Any]:
    """With the parameters themselves, unless the module's own `state_dict` has no such option."""
    options = inspect.signature(module.state_dict).parameters.values()
    if any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in options):
        return module.state_dict(keep_vars=True)
    return module.state_dict()
