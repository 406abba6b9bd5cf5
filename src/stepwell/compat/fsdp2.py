"""The gradients that FSDP2 holds back between micro-batches, out of an optimizer's reach.

FSDP2 assumes that every micro-batch gives gradients to the same parameters. Where they differ, as
with experts, it mixes dtypes in one reduction, or adds one parameter's partial sums to another's.
"""

from functools import partial
from typing import Any

import torch

from stepwell.compat.autograd import set_gradient_dtype


def parameter_groups(unit: Any) -> list[Any]:
    """A unit has one for each mesh among its parameters. Older versions of torch allow only one."""
    state = unit._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or [vars(state).get("_fsdp_param_group")]
    return [group for group in groups if group is not None]


def data_ranks(group: Any) -> int:
    """How many ranks' gradients the group averages."""
    return int(group.mesh_info.mesh.size())


def is_hybrid(group: Any) -> bool:
    return bool(group.mesh_info.replicate_mesh_dim is not None)


def note_unfrozen(group: Any) -> None:
    """A group takes its dtypes from the parameters that were trainable at its first pass."""
    group._init_mp_dtypes()


def widen_sums(group: Any) -> None:
    """Reduce 16-bit gradients in fp32, and keep them so. FSDP2 would round each reduction."""
    group._init_mp_dtypes = partial(_init_wide_dtypes, group)  # its first pass calls this again
    group._init_mp_dtypes()


def narrow_sums(group: Any) -> None:
    if vars(group).pop("_init_mp_dtypes", None) is not None:
        group._init_mp_dtypes()
        for param in (each.sharded_param for each in group.fsdp_params):
            if param.grad_dtype != param.dtype:
                set_gradient_dtype(param, param.dtype)


def _init_wide_dtypes(group: Any) -> None:
    type(group)._init_mp_dtypes(group)
    if (own := group._orig_dtype) is None:  # nothing is trained
        return
    if own.itemsize == 2:
        group._orig_dtype = torch.float32  # which serves only as the dtype of reduced gradients
        for param in group.fsdp_params:
            if param.sharded_param.requires_grad:
                set_gradient_dtype(param.sharded_param, torch.float32)
    if (group._reduce_dtype or group.mp_policy.param_dtype or own).itemsize == 2:
        group._reduce_dtype = torch.float32
        for param in group.fsdp_params:
            param.reduce_dtype = torch.float32


def reset(unit: Any) -> None:
    """Recover from a pass that raised half-way, where this version of torch can."""
    state = unit._get_fsdp_state()
    if state._is_root and "_reset_iter_state" in vars(type(state)):
        state._reset_iter_state()


def finish_backward(unit: Any) -> None:
    """Reduce what is held back, as the end of a backward pass does."""
    if (state := unit._get_fsdp_state())._is_root:
        state._root_post_backward_final_callback()


class HeldGradients:
    """Stands before a parameter group's reduction while a window defers some of it."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._in_partial_sum: list[Any] = []

    def watch(self) -> None:
        self._group.post_backward = self._post_backward

    def unwatch(self) -> None:
        vars(self._group).pop("post_backward", None)

    def drop(self) -> None:
        self._group._partial_reduce_output = None
        for param in self._gathered():
            param.unsharded_accumulated_grad = param._unsharded_param.grad = None

    def _gathered(self) -> list[Any]:
        return [param for param in self._group.fsdp_params if "_unsharded_param" in vars(param)]

    def _post_backward(self, *unused: Any) -> None:
        group, params = self._group, self._gathered()
        if not group.reduce_grads:
            if params:  # torch's own method fails for a unit that no forward pass has reached
                type(group).post_backward(group)
            return
        if any(param.unsharded_accumulated_grad is not None for param in params):
            for param in params:
                param.accumulate_unsharded_grad_if_needed()
                param.to_accumulated_grad_if_needed()
        self._align_partial_sum(params)
        type(group).post_backward(group)

    def _align_partial_sum(self, params: list[Any]) -> None:
        """Give the partial sum and this reduction the same parameters, with zeros for the rest."""
        group = self._group
        partial = group._partial_reduce_output
        earlier = [] if partial is None else self._in_partial_sum
        before = set(map(id, earlier))
        takes_all = vars(group).get("reduce_scatter_unused_params", False)
        now = []
        for param in params:
            whole = param._unsharded_param
            if id(param) in before and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
            if whole.grad is not None or (takes_all and whole.requires_grad):
                now.append(param)
        if partial is not None and len(now) > len(earlier):
            with group.device_handle.stream(group.comm_ctx.reduce_scatter_stream):
                parts = iter(partial.split([_padded(param) for param in earlier]))
                group._partial_reduce_output = torch.cat(
                    [next(parts) if id(p) in before else partial.new_zeros(_padded(p)) for p in now]
                )
        self._in_partial_sum = now


def _padded(param: Any) -> int:
    return int(param.padded_sharded_param_size.numel())
