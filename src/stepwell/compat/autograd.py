"""What gradient release, fp32 sums and the pointer checks need of autograd's inner workings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def set_gradient_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Autograd then converts each gradient as it arrives. One that is there is converted now."""
    grad, param.grad = param.grad, None
    param.grad_dtype = dtype
    param.grad = None if grad is None else grad.to(dtype)


def backward_id() -> int | None:
    """A number for the backward pass that this thread is running, if it is running one."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, unless it ends in an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory is not its value: autograd's shorthand for zeros, or a negated view."""
    return tensor._is_zerotensor() or tensor.is_neg()


def materialized(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the value of a lazy one."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()


@contextmanager
def following_the_capture() -> Iterator[None]:
    """Autograd nodes that an earlier loss keeps alive leave their stream for the capturing one.

    Where torch cannot do that, they make the capture fail.
    """
    with ExitStack() as undo:
        if "set_override_stale_capture_stream" in vars(torch.autograd.graph):
            override = torch.autograd.graph.set_override_stale_capture_stream
            undo.callback(override, torch._C._override_stale_capture_stream())
            override(True)
        yield


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Each node of the graph behind `loss`, once."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def has_fp16_gradients(loss: Tensor) -> bool:
    """Whether a backward pass from `loss` computes in fp16 anywhere, as it does under autocast."""
    for node in nodes_of(loss):
        tensors = list(node._input_metadata)
        # A compiled region is one node. To unpack a hooked tensor could recompute the region.
        is_compiled = node.name() == "CompiledFunctionBackward"
        if is_compiled and not any(each.unpack_hook for each in node._raw_saved_tensors):
            tensors += filter(torch.is_tensor, node.saved_tensors)
        dtypes = [each.dtype for each in tensors]
        if node.name() == "CheckpointFunctionBackward":  # reentrant, so also one node
            casts = map(vars(node).get, ("cpu_autocast_kwargs", "device_autocast_kwargs"))
            dtypes += [cast["dtype"] for cast in casts if cast and cast["enabled"]]
        if torch.float16 in dtypes:
            return True
    return False
