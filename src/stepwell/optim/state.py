"""A parameter's state: what it consists of, and making what is there fit that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.program import Program
from stepwell.kernels.store import SMALL, Store
from stepwell.optim.checks import check_memory
from stepwell.rules.base import Moment, Rule
from stepwell.storage.masters import resized_remainder

State = dict[str, Any]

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
        return _layout(self, param.shape, param.dtype, grad_dtype or param.dtype)

    def bits_for(self, shape: torch.Size) -> int:
        return self.state_bits if shape.numel() >= SMALL else 32


@dataclass(frozen=True)
class Layout:
    """The state of a parameter of one shape under one program."""

    program: Program
    shape: torch.Size
    sketch: "Layout | None" = None

    @property
    def names(self) -> list[str]:
        """Those of all its tensors but the count, beginning with `program.state`."""
        return list(self._tensors)

    @cached_property
    def moment_names(self) -> list[str]:
        return [moment.name for store, _ in self._stores for moment in store.moments]

    def nbytes(self, ranks: int = 1) -> int:
        """On the fullest of `ranks` that share the parameter by rows, its count included."""
        sizes = ((dtype, size or (1,)) for dtype, size, _ in self._tensors.values())
        return 4 + sum(d.itemsize * -(-size[0] // ranks) * prod(size[1:]) for d, size in sizes)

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
        # torch's SGD and Muon keep no count, and their first step is over once they have state.
        count = state.get("step", 1 if state else 0)
        if (names := self.moment_names) and not any(name in state for name in names):
            count = 0  # it has been given another rule, whose averages begin now
        step = torch.as_tensor(count).detach().reshape(())
        result: State = {"step": step.to(param.device, torch.float32, copy=True)}
        tensors = self.hidden(state, param)
        for store, shape in self._stores:
            tensors |= _converted(store, shape, state, param.device)
        # Where a kernel may walk in memory order, state is laid out as the parameter is.
        permuted = not (self.program.ordered or param.is_contiguous())
        for name, (dtype, size, stride) in self._tensors.items():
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
        stores = [(self.program.moments, tuple(self.shape))]
        for name, shape in self.program.rule.statistics(self.shape).items():
            stores.append((Store((Moment(name),), 32, self.program.weights.dtype), shape))
        return stores + (self.sketch._stores if self.sketch else [])

    @cached_property
    def _tensors(self) -> dict[str, tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]:
        """Each one's dtype, shape and contiguous strides."""
        hidden = self.program.weights.hidden, tuple(self.shape)
        tensors = {}
        for fields, shape in (hidden, *((store.fields, shape) for store, shape in self._stores)):
            for name, field in fields.items():
                size = field.shape(shape)
                tensors[name] = field.dtype, size, torch.empty(size, device="meta").stride()
        return tensors


@lru_cache(maxsize=4096)
def _layout(
    demand: Demand, shape: torch.Size, dtype: torch.dtype, grad_dtype: torch.dtype
) -> Layout:
    """A model has few distinct ones, and a mixture of experts may need a new plan at every step."""
    rule = demand.rule.for_shape(shape)
    state_bits = demand.bits_for(shape) if rule.moments else 32
    master_bits = demand.master_bits if dtype == torch.bfloat16 else 32
    program = Program(rule, dtype, grad_dtype, state_bits, master_bits, demand.clamp)
    if (sketch := rule.sketch(shape)) is None:
        return Layout(program, shape)
    (inner, size), wide = sketch, program.weights.dtype
    return Layout(program, shape, Layout(Program(inner, wide, wide, demand.bits_for(size)), size))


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
