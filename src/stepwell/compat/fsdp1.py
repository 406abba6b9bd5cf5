"""How FSDP1 lays a model's parameters out in flat shards.

With use_orig_params, each of the model's parameters is a 1-D view of a flat parameter. Without it
there are only the flat parameters, so this file makes such views itself.
"""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepwell.errors import TrainingError

WRAPPED_MODULE = "_fsdp_wrapped_module"
"""The attribute under which a wrapper keeps its module, and so a part of parameter names."""


@dataclass(frozen=True)
class FlatSharding:
    """The ranks that share one flat parameter."""

    groups: tuple[dist.ProcessGroup, ...]
    """The group that shards it, after the group that replicates it if the strategy is hybrid."""
    shards: int
    keeps_shapes: bool
    """True only for NO_SHARD with use_orig_params."""
    handle: "weakref.ref[Any]"


@dataclass(frozen=True)
class Piece:
    """The run of one of the model's own parameters that this rank holds. It may be empty."""

    shape: torch.Size
    start: int
    """Where the run begins in the flattened parameter."""
    place: slice
    """Where the run is in this rank's shard of the flat parameter."""


_SHARDINGS, _PIECES, _VIEWS = WeakIdKeyDictionary(), WeakIdKeyDictionary(), WeakIdKeyDictionary()


def is_wrapper(module: object) -> bool:
    """Until something has imported FSDP, which is slow, there are no wrappers."""
    fsdp = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    return fsdp is not None and issubclass(type(module), fsdp.FullyShardedDataParallel)


def is_managed(param: Tensor) -> bool:
    """Whether `param` is a flat parameter, or a view of one."""
    return "_fsdp_flattened" in vars(param)


def is_flat_parameter(param: Tensor) -> bool:
    """Whether `param` joins several of the model's parameters, as without use_orig_params."""
    return "_is_flat_param" in vars(param)


def is_stand_in(param: Tensor) -> bool:
    """Whether `param` is a view that this file made."""
    return is_managed(param) and flat_of(param) in _VIEWS and not is_flat_parameter(param)


def sharding_of(param: Tensor) -> FlatSharding | None:
    """None unless FSDP1 manages `param`.

    A parameter has no reference to its wrapper. Unless `note_wrappers` has seen the model, the
    first call therefore looks through all of Python's objects.
    """
    if not is_managed(param):
        return None
    if param not in _SHARDINGS:
        note_wrappers(gc.get_objects())
    if param not in _SHARDINGS:
        raise TrainingError(
            "FSDP1 has flattened a parameter, but its wrapper cannot be found; keep the wrapped "
            "model alive, and pass topology=stepwell.Topology.of(model)"
        )
    sharding: FlatSharding = _SHARDINGS[param]
    return sharding


def piece_of(param: Tensor) -> Piece | None:
    """None unless `param` is a flattened view."""
    piece: Piece | None = None if sharding_of(param) is None else _PIECES.get(param)
    return piece


def views_of(flat: Tensor) -> list[Tensor]:
    """A view for each of the model's parameters in `flat`, the same objects at every call."""
    sharding_of(flat)
    if (own := vars(flat)["_params"]) is not None:
        return list(own)
    views: list[Tensor] = _VIEWS[flat]
    shard = _local_shard(flat)  # offloading moves it
    for view in views:
        view.data = shard[_PIECES[view].place]
        view.requires_grad = flat.requires_grad
    return views


def flat_of(param: Tensor) -> Tensor:
    """The flat parameter that holds a view's values."""
    flat: Tensor = _handle_of(param).flat_param
    return flat


def run_of(view: Tensor) -> Tensor:
    """This rank's values of a view, even while a forward pass has left the view whole."""
    return _local_shard(flat_of(view))[_PIECES[view].place]


def note_wrappers(candidates: Iterable[Any]) -> None:
    """Remember the layout of every FSDP1 wrapper among `candidates`."""
    for wrapper in filter(is_wrapper, candidates):
        if (handle := vars(wrapper).get("_handle")) is None or handle.flat_param in _SHARDINGS:
            continue
        flat, is_sharded = handle.flat_param, handle.uses_sharded_strategy
        groups, views = groups_of(wrapper), flat._params
        keeps_shapes = not is_sharded and views is not None
        shards = groups[-1].size() if is_sharded else 1
        sharding = FlatSharding(groups, shards, keeps_shapes, weakref.ref(handle))
        if views is None:
            views = _VIEWS[flat] = [_blank_view(flat) for _ in flat._shapes]
        for param in (flat, *views, *(flat._shared_params or ())):
            _SHARDINGS[param] = sharding
        rows = zip(views, flat._shapes, flat._shard_param_infos, strict=True)
        for view, shape, info in () if keeps_shapes else rows:
            offset = info.offset_in_shard or 0
            place = slice(offset, offset + (info.numel_in_shard or 0))
            _PIECES[view] = Piece(shape, info.intra_param_start_idx or 0, place)


def groups_of(wrapper: Any) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which the wrapper averages gradients."""
    replicating = vars(wrapper).get("_inter_node_pg")
    return (wrapper.process_group,) if replicating is None else (replicating, wrapper.process_group)


def flat_parameters(model: nn.Module) -> list[Tensor]:
    """Those of every wrapper in or around `model`."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    wrappers: list[Any] = list(filter(is_wrapper, model.modules()))
    note_wrappers(wrappers)
    flats = [wrapper._handle.flat_param for wrapper in wrappers if wrapper._handle is not None]
    return list(dict.fromkeys([*flats, *map(flat_of, filter(is_managed, model.parameters()))]))


@contextmanager
def unflattened(model: nn.Module) -> Iterator[None]:
    """Within the block, `model` has no inner wrappers, and its own parameters, as flat views.

    That is for reading names and roles and for taking a state dict, not for running the model.
    """
    flat: Any
    if not (flats := flat_parameters(model)):
        yield
        return
    with ExitStack() as undo:
        for module in list(model.modules()):
            children = {
                name: vars(child)["_modules"][WRAPPED_MODULE] if is_wrapper(child) else child
                for name, child in module._modules.items()
            }
            own = {k: p for k, p in module._parameters.items() if k != "_flat_param"}
            undo.callback(
                vars(module).update, _modules=module._modules, _parameters=module._parameters
            )
            vars(module).update(_modules=children, _parameters=own)
        inside = set(model.modules())
        for flat in flats:
            views = {(i.module, i.param_name): v for i, v in _with_views(flat)}
            for tie in flat._shared_param_infos:
                views[tie.module, tie.param_name] = views[tie.prim_module, tie.prim_param_name]
            for (module, name), view in views.items():
                if module in inside:
                    module._parameters[name] = view
                    if name in vars(module):  # a view of the whole, whose memory is freed
                        undo.callback(vars(module).update, {name: vars(module).pop(name)})
        yield


def gathered(run: Tensor, start: int, shape: torch.Size, holder: Tensor) -> Tensor:
    """A whole tensor from each rank's run. Its bytes are added to zeros, which keeps every bit."""
    handle = _handle_of(holder)
    flat = run.new_zeros(shape.numel(), device=handle.device)
    flat[start : start + len(run)] = run
    if handle.uses_sharded_strategy:
        dist.all_reduce(flat.view(torch.uint8), group=handle.process_group)
    return flat.view(shape).to(run.device)


def forget_whole_copy(flat: Tensor) -> None:
    """Before the shards are edited: FSDP1 would reuse a copy that no backward pass has freed."""
    whole = vars(flat).get("_full_param_padded")
    if whole is not None and whole.untyped_storage().nbytes():
        _handle_of(flat).reshard(free_unsharded_flat_param=True)


def drop_gradients(flat: Tensor) -> None:
    """Also those that `no_sync` or a failed backward pass left out of an optimizer's reach."""
    flat.grad = None
    vars(flat).pop("_saved_grad_shard", None)
    for view in views_of(flat):
        view.grad = None


def has_narrow_sums(module: Any) -> bool:
    """Whether `module` is a wrapper that adds its unit's gradients up in 16 bits anywhere."""
    if not is_wrapper(module) or (handle := module._handle) is None:
        return False
    if module._comm_hook is _reduce_in_fp32 or not handle.flat_param.requires_grad:
        return False
    dtypes = handle._orig_param_dtype, handle._fwd_bwd_param_dtype, handle._reduce_dtype
    return any(each.itemsize == 2 for each in dtypes)


@contextmanager
def wide_sums(wrapper: Any) -> Iterator[None]:
    """Within the block, the wrapper's unit has fp32 gradients. Drop them before it ends.

    FSDP1 rounds each reduction to the weights' dtype, unless it knows the hook that made it.
    """
    from torch.distributed.algorithms._comm_hooks import LOW_PRECISION_HOOKS

    hooks: list[Any] = LOW_PRECISION_HOOKS
    hooks += [] if _reduce_in_fp32 in hooks else [_reduce_in_fp32]
    handle, flat = wrapper._handle, wrapper._handle.flat_param
    kept = wrapper._comm_hook, wrapper._comm_hook_state, handle._keep_low_precision_grads
    vars(wrapper).update(_comm_hook=_reduce_in_fp32, _comm_hook_state=wrapper)
    handle._keep_low_precision_grads = False
    for each in (flat, *(flat._shared_params or ())):
        each.grad_dtype = None  # FSDP1 assigns gradients in the weights' dtype too
    widening = flat.register_post_accumulate_grad_hook(_widen_gradient)
    try:
        yield
    finally:
        wrapper._comm_hook, wrapper._comm_hook_state, handle._keep_low_precision_grads = kept
        widening.remove()
        _offload_gradient_as(flat, handle._orig_param_dtype)


def _widen_gradient(flat: Tensor) -> None:
    flat.grad = None if flat.grad is None else flat.grad.float()


def _reduce_in_fp32(wrapper: Any, grad: Tensor, shard: Tensor | None = None) -> None:
    """`shard` takes this rank's part of the mean. Without one, `grad` takes all of it."""
    *replicas, own = groups = groups_of(wrapper)
    grad.div_(prod(group.size() for group in groups))
    if shard is not None:
        dist.reduce_scatter(shard, list(grad.chunk(own.size())), group=own)
    for group in groups if shard is None else replicas:
        dist.all_reduce(grad if shard is None else shard, group=group)
    _offload_gradient_as(wrapper._handle.flat_param, torch.float32)


def _offload_gradient_as(flat: Any, dtype: torch.dtype) -> None:
    if (held := vars(flat).get("_cpu_grad")) is not None and held.dtype != dtype:
        flat._cpu_grad = torch.zeros_like(held, dtype=dtype, pin_memory=held.is_pinned())


def _with_views(flat: Any) -> Iterator[tuple[Any, Any]]:
    return zip(flat._param_infos, views_of(flat), strict=True)


def _local_shard(flat: Tensor) -> Tensor:
    shard: Tensor = vars(flat).get("_local_shard", flat)
    return shard.detach()


def _handle_of(param: Tensor) -> Any:
    sharding = sharding_of(param)
    if sharding is None or (handle := sharding.handle()) is None:
        raise TrainingError(
            "the FSDP1 wrapper of a parameter is gone; keep the wrapped model alive"
        )
    return handle


def _blank_view(flat: Tensor) -> Tensor:
    view = nn.Parameter(flat.detach()[:0])
    vars(view)["_fsdp_flattened"] = True
    view.grad_dtype = None  # keep_low_precision_grads leaves gradients of another dtype
    return view
