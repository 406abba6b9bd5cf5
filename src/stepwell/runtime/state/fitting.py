"""Making the state that is there fit a layout: its precision, its strides and its device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from stepwell import migrations
from stepwell.compat import autograd
from stepwell.distributed.shards import Shard, block_of, local, shard_of, whole
from stepwell.kernels.pinned import Slab
from stepwell.kernels.store import Store
from stepwell.precision.fields import Field, field_shard
from stepwell.precision.masters import resized_remainder
from stepwell.runtime.checks import check_state
from stepwell.runtime.state.layout import Layout

StateDict = dict[str, Any]
"""One parameter's entry in `optimizer.state`."""

_BITS = {torch.int8: 8, torch.uint8: 4, torch.bfloat16: 16}


class Unread(Tensor):
    """Stands for a saved tensor until its parameter's turn comes to be `fitted`."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: torch.Size, dtype: torch.dtype, read: Callable[[], Tensor]) -> Self:
        blank = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        blank.read = read
        return blank


def as_read(value: Any) -> Any:
    return value.read() if isinstance(value, Unread) else value


def misfit(layout: Layout, state: Mapping[str, Any]) -> str | None:
    """Why `state` cannot be made to fit, as the end of a sentence about the parameter."""
    state = _migrated(layout, state)
    shapes = {name: tuple(layout.shape) for name in layout.program.weights.hidden if name in state}
    for store, shape in layout.stores(layout.shape):
        if found := _as_found(store, state):
            shapes |= {name: field.shape(shape) for name, field in found.fields.items()}
    if isinstance(step := state.get("step"), Tensor):
        shapes["step"] = tuple(step.shape) if step.numel() == 1 else ()
    for name, shape in shapes.items():
        if not isinstance(tensor := state.get(name), Tensor) or tensor.shape != shape:
            found_shape = list(tensor.shape) if isinstance(tensor, Tensor) else tensor
            return f"needs a {name} of shape {list(shape)}, but its {name} is {found_shape}"
        if not isinstance(tensor, Unread) and (problem := check_state(tensor)):
            return f"has a {name} that {problem}"
    return None


def fitted(
    layout: Layout, state: Mapping[str, Any], param: Tensor, slab: Slab, *, copy: bool
) -> StateDict:
    """`state` as `layout` has it, begun afresh where it lacks something. `slab` is for offload."""
    state = {name: as_read(value) for name, value in _migrated(layout, state).items()}
    if (shard := layout.shard) is None:
        return _fitted(layout, {k: _whole(v) for k, v in state.items()}, param, slab, copy=copy)
    own = {*layout.program.weights.hidden, *layout.program.store.by_name}
    cut = {
        name: field_shard(shard, value.shape)
        for name, value in state.items()
        if isinstance(value, Tensor) and name.removesuffix("_scale") in own
    }
    if all(cut.values()):
        state = {n: _block(t, cut[n]) if n in cut else _whole(t) for n, t in state.items()}
    else:  # blocks that this sharding cuts through are decoded first
        state = {name: _whole(value) for name, value in state.items()}
        decoded = _converted(layout.program.store, tuple(layout.shape), state, param.device)
        decoded |= {name: state[name] for name in layout.program.weights.hidden if name in state}
        state = {name: value for name, value in state.items() if name not in cut}
        state |= {name: tensor[shard.slices].clone() for name, tensor in decoded.items()}
    result = _fitted(layout, state, block_of(param, shard), slab, copy=copy)
    for name, field in layout.program.state.items():
        place = shard if field.per == 1 else shard.of_matrix(field.shape(layout.shape))
        result[name] = place.wrap(result[name])
    return result


def master_of(layout: Layout, state: Mapping[str, Any], part: Tensor) -> Tensor:
    """A copy of the full-precision value of `part`, which is this rank's part of a parameter."""
    weights = layout.program.weights
    hidden = [local(tensor).to(part.device) for tensor in _hidden(layout, state).values()]
    is_whole = len(hidden) == len(weights.hidden)
    value = weights.load([part.detach(), *hidden]) if is_whole else part.detach()
    return value.to(weights.dtype, copy=True)


def unpacked(layout: Layout, state: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """Copies of this rank's part of each moment and statistic that `state` has, unpacked."""
    values: dict[str, Tensor] = {}
    state = {name: as_read(value) for name, value in _migrated(layout, state).items()}
    for store, shape in layout.stores(layout.block):
        if (found := _as_found(store, state)) is not None:
            fields = {name: local(state[name]).to(device, copy=True) for name in found.fields}
            values |= found.unpack(fields, shape)
    return values


def as_in_torch(layout: Layout, state: Mapping[str, Any], param: Tensor) -> StateDict:
    """The count and the rule's own moments, unpacked, as torch's optimizers keep them."""
    values = unpacked(layout, state, local(param).device)
    result = {"step": torch.as_tensor(state["step"]).to("cpu", copy=True)}
    for name in sorted(values.keys() & layout.moment_names):  # in the same order on every rank
        shard = layout.shard if name in layout.program.state else None
        result[name] = values[name] if shard is None else shard.wrap(values[name])
    return result


def _migrated(layout: Layout, state: Mapping[str, Any]) -> StateDict:
    """`state` with its 4-bit codes widened, where the layout has more bits. Those are `Unread`."""
    result = dict(state)
    for store, shape in layout.stores(layout.shape):
        shard = layout.shard if store is layout.program.store else None
        packed = torch.uint8, Field(torch.uint8, per=2).shape(shape)
        for moment in store.moments:
            saved = state.get(moment.name)
            if (
                moment.bits > 4
                and isinstance(saved, Tensor)
                and (saved.dtype, saved.shape) == packed
            ):
                read = partial(_widened, saved, shape, shard, signed=moment.signed)
                result[moment.name] = Unread(torch.Size(shape), torch.int8, read)
    return result


def _widened(saved: Tensor, shape: tuple[int, ...], shard: Shard | None, *, signed: bool) -> Tensor:
    codes = as_read(saved)
    if shard and (cut := shard_of(codes)) and cut == field_shard(shard, codes.shape):
        return shard.wrap(migrations.eight_bit_codes(local(codes), shard.shape, signed=signed))
    return migrations.eight_bit_codes(whole(codes), shape, signed=signed)


def _fitted(
    layout: Layout, state: Mapping[str, Any], part: Tensor, slab: Slab, *, copy: bool
) -> StateDict:
    """For plain tensors, of which the program's have the shape of `part`."""
    state = {name: _plain(value) for name, value in state.items()}
    # torch's SGD and Muon keep no count, and their first step is over once they have state.
    count = state.get("step", 1 if state else 0)
    if (names := layout.moment_names) and not any(name in state for name in names):
        count = 0  # it has been given another rule, whose averages begin now
    step = torch.as_tensor(count).detach().reshape(())
    result: StateDict = {"step": step.to(part.device, torch.float32, copy=True)}

    program, tensors = layout.program, _hidden(layout, state)
    for store, shape in layout.stores(part.shape):
        tensors |= _converted(store, shape, state, part.device)
    if fresh := [m.name for m in program.moments if m.from_weights and m.name not in tensors]:
        master = master_of(layout, state, part)
        tensors |= program.store.pack({name: master.clone() for name in fresh})

    # Where a kernel may walk in memory order, state is laid out as the parameter is.
    permuted = not (program.ordered or part.is_contiguous())
    for name, (dtype, size, stride) in layout.tensors(part.shape).items():
        if permuted and name in program.state:
            stride = torch.empty_like(part, device="meta").stride()
        tensor, on_host = tensors.get(name), layout.offloaded and name in program.state
        fits = not (tensor is None or copy or (tensor.dtype, tensor.stride()) != (dtype, stride))
        if tensor is None or not (fits and _is_at_home(tensor, part.device, on_host=on_host)):
            if on_host and 0 not in size:
                place = slab.zeros(size, dtype, stride, user=part.device)
            else:
                place = torch.empty_strided(
                    size, stride, dtype=dtype, device="cpu" if on_host else part.device
                )
            tensor = place.zero_() if tensor is None else place.copy_(tensor)
        result[name] = tensor
    return result


def _is_at_home(tensor: Tensor, device: torch.device, *, on_host: bool) -> bool:
    if not on_host:
        return tensor.device == device
    return tensor.is_cpu and (device.type != "cuda" or tensor.is_pinned() or not tensor.numel())


def _hidden(layout: Layout, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """What `state` has of the weight's hidden bits, in the layout's dtypes."""
    tensors = {}
    for name, field in layout.program.weights.hidden.items():
        tensor = state.get(name)
        # torch.optim casts all state to floats as it loads, which ruins a remainder.
        if tensor is None or tensor.is_floating_point() != field.dtype.is_floating_point:
            continue
        if not tensor.is_floating_point() and tensor.dtype != field.dtype:
            tensor = resized_remainder(tensor, field.dtype)
        tensors[name] = tensor.to(field.dtype)
    return tensors


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach() if value.requires_grad else value
    return autograd.materialized(value) if autograd.is_lazy(value) else value


def _whole(value: Any) -> Any:
    return whole(value) if isinstance(value, Tensor) else value


def _block(tensor: Tensor, shard: Shard | None) -> Tensor:
    assert shard is not None
    return local(tensor) if shard_of(tensor) == shard else whole(tensor)[shard.slices].clone()


def _as_found(store: Store, state: Mapping[str, Any]) -> Store | None:
    """Those of `store`'s moments that `state` has, at the precisions that their dtypes show."""
    found = tuple(
        replace(moment, bits=_BITS.get(value.dtype, 32) if isinstance(value, Tensor) else 32)
        for moment in store.moments
        if (value := state.get(moment.name)) is not None
    )
    if not found:
        return None
    return store if found == store.moments else Store(found, store.dtype)


def _converted(
    store: Store, shape: tuple[int, ...], state: Mapping[str, Any], device: torch.device
) -> dict[str, Tensor]:
    """The fields of the moments that `state` has, at `store`'s precisions or a cast away."""
    if (found := _as_found(store, state)) is None:
        return {}
    tensors = {name: state[name] for name in found.fields}
    changes = [(moment.bits, store.by_name[moment.name].bits) for moment in found.moments]
    if all(old == new or (old > 8 and new == 32) for old, new in changes):
        return tensors
    values = found.unpack({name: t.detach().to(device) for name, t in tensors.items()}, shape)
    return Store(tuple(map(store.by_name.__getitem__, values)), store.dtype).pack(values)
