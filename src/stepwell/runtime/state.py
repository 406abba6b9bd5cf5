"""A parameter's state: what it consists of, and making what is there fit that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.shards import Shard, local, shard_of, whole
from stepwell.kernels.program import Program
from stepwell.kernels.store import SMALL, Store
from stepwell.precision.fields import field_shard, keeps_blocks
from stepwell.precision.masters import resized_remainder
from stepwell.rule import Moment, Rule
from stepwell.runtime.checks import check_memory

State = dict[str, Any]
Tensors = dict[str, tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]
"""Each one's dtype, shape and contiguous strides."""

_BITS = {torch.int8: 8, torch.uint8: 4, torch.bfloat16: 16}


@dataclass(frozen=True)
class Demand:
    """Those of a group's options that decide its state and its kernels."""

    rule: Rule
    state_bits: int
    master_bits: int
    clamp: bool
    backend: str
    seed: int

    def layout(self, param: Tensor, grad_dtype: torch.dtype | None = None) -> "Layout":
        return _layout(self, param.shape, param.dtype, grad_dtype or param.dtype, shard_of(param))

    def bits_for(self, shape: torch.Size, shard: Shard | None = None) -> int:
        if shape.numel() < SMALL:
            return 32
        if self.state_bits <= 8 and shard is not None and not keeps_blocks(shard):
            return 16 if len(shape) > 1 else 32
        return self.state_bits


@dataclass(frozen=True)
class Layout:
    """The state of a parameter of one shape under one program."""

    program: Program
    shape: torch.Size
    sketch: "Layout | None" = None
    shard: Shard | None = None
    """For a DTensor. The program's state is cut alike, and the rest is whole on every rank."""

    @property
    def block(self) -> torch.Size:
        """The shape of what this rank holds."""
        return self.shape if self.shard is None else self.shard.shape

    @property
    def names(self) -> list[str]:
        """Those of all its tensors but the count, beginning with `program.state`."""
        return list(self._tensors)

    @cached_property
    def moment_names(self) -> list[str]:
        return [moment.name for store, _ in self._stores for moment in store.moments]

    def nbytes(self, ranks: int = 1) -> int:
        """On the fullest of `ranks` that share the parameter by rows, its count included."""
        rows = self.shape[0] if self.shape else 1
        share = -(-rows // ranks) / max(1, rows)
        return 4 + sum(
            round(dtype.itemsize * prod(size) * (share if name in self.program.state else 1))
            for name, (dtype, size, _) in self._tensors.items()
        )

    def misfit(self, state: Mapping[str, Any]) -> str | None:
        """Why `state` cannot be made to fit, as the end of a sentence about the parameter."""
        shapes = {name: tuple(self.shape) for name in self.program.weights.hidden if name in state}
        for store, shape in self._stores:
            if found := _as_found(store, state):
                shapes |= {name: field.shape(shape) for name, field in found.fields.items()}
        for name, shape in shapes.items():
            if not isinstance(tensor := state.get(name), Tensor) or tensor.shape != shape:
                found_shape = list(tensor.shape) if isinstance(tensor, Tensor) else tensor
                return f"needs a {name} of shape {list(shape)}, but its {name} is {found_shape}"
            if problem := check_memory(tensor):
                return f"has a {name} that {problem}"
        return None

    def conformed(self, state: Mapping[str, Any], param: Tensor, *, copy: bool) -> State:
        """`state` at this precision and on the parameter's device, with zeros where it has none."""
        if self.shard is None:
            return self._conformed({k: _whole(v) for k, v in state.items()}, param, copy=copy)
        shard, fields = self.shard, self.program.state
        cut = {n: field_shard(shard, t.shape) for n, t in state.items() if self._is_cut(n, t)}
        if all(cut.values()):
            state = {n: _block(t, cut[n]) if n in cut else _whole(t) for n, t in state.items()}
        else:  # blocks that this sharding cuts through are decoded first
            everything = {name: _whole(value) for name, value in state.items()}
            blank = torch.empty(self.shape, dtype=param.dtype, device=param.device)
            state = self._conformed(everything, blank, copy=False)
            state |= {name: state[name][shard.slices].clone() for name in fields}
        result = self._conformed(state, local(param), copy=copy)
        for name, field in fields.items():
            whole_shape = field.shape(self.shape)
            result[name] = (shard if field.per == 1 else shard.of_matrix(whole_shape)).wrap(
                result[name]
            )
        return result

    def _is_cut(self, name: str, value: object) -> bool:
        own = [*self.program.weights.hidden, *(each.name for each in self.program.rule.moments)]
        return isinstance(value, Tensor) and name.removesuffix("_scale") in own

    def _conformed(self, state: Mapping[str, Any], param: Tensor, *, copy: bool) -> State:
        """For plain tensors. Those of the program have the parameter's shape, the whole or not."""
        # torch's SGD and Muon keep no count, and their first step is over once they have state.
        count = state.get("step", 1 if state else 0)
        if (names := self.moment_names) and not any(name in state for name in names):
            count = 0  # it has been given another rule, whose averages begin now
        step = torch.as_tensor(count).detach().reshape(())
        result: State = {"step": step.to(param.device, torch.float32, copy=True)}
        tensors = self.hidden(state, param)
        for store, shape in self._stores_for(param.shape):
            tensors |= _converted(store, shape, state, param.device)
        # Where a kernel may walk in memory order, state is laid out as the parameter is.
        permuted = not (self.program.ordered or param.is_contiguous())
        for name, (dtype, size, stride) in self._tensors_for(param.shape).items():
            if permuted and name in self.program.state:
                stride = torch.empty_like(param, device="meta").stride()
            tensor, wanted = tensors.get(name), (dtype, param.device, stride)
            if tensor is None or copy or (tensor.dtype, tensor.device, tensor.stride()) != wanted:
                fresh = torch.empty_strided(size, stride, dtype=dtype, device=param.device)
                tensor = fresh.zero_() if tensor is None else fresh.copy_(tensor.detach())
            result[name] = tensor
        return result

    def hidden(self, state: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
        """What `state` has of the weight's hidden bits, in their present dtypes."""
        tensors = {}
        for name, field in self.program.weights.hidden.items():
            tensor = state.get(name)
            # torch.optim casts all state to floats as it loads, which ruins a remainder.
            if tensor is None or tensor.is_floating_point() != field.dtype.is_floating_point:
                continue
            if not tensor.is_floating_point() and tensor.dtype != field.dtype:
                tensor = resized_remainder(tensor, field.dtype)
            tensors[name] = tensor.to(param.device, field.dtype)
        return tensors

    @cached_property
    def _stores(self) -> list[tuple[Store, tuple[int, ...]]]:
        return self._stores_for(self.shape)

    @cached_property
    def _tensors(self) -> Tensors:
        return self._tensors_for(self.shape)

    def _stores_for(self, block: torch.Size) -> list[tuple[Store, tuple[int, ...]]]:
        stores = [(self.program.moments, tuple(block))]
        for name, shape in self.program.rule.statistics(self.shape).items():
            stores.append((Store((Moment(name),), 32, self.program.weights.dtype), shape))
        return stores + (self.sketch._stores if self.sketch else [])

    @lru_cache(maxsize=4096)  # noqa: B019 (layouts are cached anyway)
    def _tensors_for(self, block: torch.Size) -> Tensors:
        hidden = self.program.weights.hidden, tuple(block)
        tensors = {}
        for fields, shape in (hidden, *((s.fields, shape) for s, shape in self._stores_for(block))):
            for name, field in fields.items():
                size = field.shape(shape)
                tensors[name] = field.dtype, size, torch.empty(size, device="meta").stride()
        return tensors


@lru_cache(maxsize=4096)
def _layout(
    demand: Demand,
    shape: torch.Size,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    shard: Shard | None,
) -> Layout:
    """A model has few distinct ones, and a mixture of experts may need a new plan at every step."""
    rule = demand.rule.for_shape(shape)
    state_bits = demand.bits_for(shape, shard) if rule.moments else 32
    master_bits = demand.master_bits if dtype == torch.bfloat16 else 32
    program = Program(rule, dtype, grad_dtype, state_bits, master_bits, demand.clamp)
    if (sketch := rule.sketch(shape)) is None:
        return Layout(program, shape, None, shard)
    (inner, size), wide = sketch, program.weights.dtype
    stand_in = Layout(Program(inner, wide, wide, demand.bits_for(size)), size)
    return Layout(program, shape, stand_in, shard)


def _whole(value: Any) -> Any:
    return whole(value) if isinstance(value, Tensor) else value


def _block(tensor: Tensor, shard: Shard | None) -> Tensor:
    assert shard is not None
    return local(tensor) if shard_of(tensor) == shard else whole(tensor)[shard.slices].clone()


def _as_found(store: Store, state: Mapping[str, Any]) -> Store | None:
    """Those of `store`'s moments that `state` has, at the precision that their dtype shows."""
    present = tuple(moment for moment in store.moments if state.get(moment.name) is not None)
    if not present:
        return None
    first = state[present[0].name]
    bits = _BITS.get(first.dtype, 32) if isinstance(first, Tensor) else 32
    same = bits == store.bits and len(present) == len(store.moments)
    return store if same else replace(store, moments=present, bits=bits)


def _converted(
    store: Store, shape: tuple[int, ...], state: Mapping[str, Any], device: torch.device
) -> dict[str, Tensor]:
    if (found := _as_found(store, state)) is None:
        return {}
    tensors = {name: state[name] for name in found.fields}
    if found.bits == store.bits or (found.bits > 8 and store.bits == 32):
        return tensors
    values = found.unpack({name: t.detach().to(device) for name, t in tensors.items()}, shape)
    return replace(found, bits=store.bits).pack(values)
