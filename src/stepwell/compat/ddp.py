"""DistributedDataParallel's reducer, for windows in which the ranks run different passes."""

from typing import Any

import torch
from torch import Tensor


def reduced_parameters(wrapper: Any) -> list[Tensor]:
    """The parameters that the wrapper was built over, but for those that it was told to ignore."""
    return list(wrapper._module_parameters)


def ignored_parameters(wrapper: Any) -> list[Tensor]:
    ignored = wrapper.parameters_to_ignore
    return [param for name, param in wrapper.module.named_parameters() if name in ignored]


def is_learning_graph(wrapper: Any) -> bool:
    """With `static_graph`, the first backward pass reduces in a way that fails under `no_sync`."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def run_forward_collectives(wrapper: Any) -> None:
    """Regroup the buckets and broadcast the buffers now, if the next forward pass would.

    A rank that then skips every forward pass of a window leaves no other rank waiting.
    """
    if torch.is_grad_enabled() and wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True
    if wrapper._check_sync_bufs_pre_fwd():
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def forget_used_parameters(wrapper: Any) -> None:
    """The next reduction would expect a gradient for whatever had one since the last reduction."""
    if wrapper.find_unused_parameters and not wrapper.static_graph:
        wrapper.reducer._reset_state()


def cancel_reduction(wrapper: Any) -> None:
    """Undo a forward pass's promise to reduce in the next backward pass. All ranks call this."""
    wrapper.reducer._reset_state()
    wrapper.require_forward_param_sync = True
