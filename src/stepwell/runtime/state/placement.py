"""Where state lives: room for it on the host, and moving it between devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.shards import local, shard_of
from stepwell.kernels.pinned import ALIGNMENT, Slab
from stepwell.runtime.state.layout import Layout


def slab_for(layouts: Iterable[Layout]) -> Slab:
    """Room for the state of those that are offloaded."""
    capacity = 0
    for layout in layouts:
        for field in layout.program.state.values() if layout.offloaded else ():
            size = torch.Size(field.shape(layout.block))
            capacity += field.dtype.itemsize * size.numel() + ALIGNMENT
    return Slab(capacity)


def wait_for_kernels(params: Iterable[Tensor]) -> None:
    """Kernels write offloaded state behind the host's back, so it waits before it reads any."""
    for device in {local(param).device for param in params if param.is_cuda}:
        torch.cuda.synchronize(device)


def move(states: Mapping[Tensor, dict[str, Any]], device: torch.device) -> None:
    """Move every state tensor. From a GPU they go to pinned memory, from which they return fast."""
    moving = [
        (state, name)
        for state in states.values()
        for name, value in state.items()
        if isinstance(value, Tensor) and local(value).device != device
    ]
    to_host = device.type == "cpu"
    with Slab(sum(local(state[name]).nbytes + ALIGNMENT for state, name in moving)) as slab:
        for state, name in moving:
            part, shard = local(state[name]), shard_of(state[name])
            if to_host:
                stride = torch.empty_like(part, device="meta").stride()
                part = slab.zeros(part.shape, part.dtype, stride, user=part.device).copy_(part)
            else:
                part = part.to(device)
            state[name] = part if shard is None else shard.wrap(part)
