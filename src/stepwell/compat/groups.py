"""What torch.distributed knows about process groups and has no public call for."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The timeout that `group` was made with, or torch's default if its backend keeps none."""
    for device in group._device_types:
        backend: Any = group._get_backend(device)
        if backend._get_backend_name() in ("gloo", "nccl", "xccl"):
            timeout: timedelta = backend.options._timeout
            return timeout
    return dist.default_pg_timeout


def gloo_backend(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Connect the `size` ranks that give this `name`, without involving any other.

    `new_group` needs the whole world, or else names the group after how many groups this process
    has, which differs between the runs of one world. It also keeps the group until it is destroyed.
    """
    store = c10d.PrefixStore(name, c10d._get_default_store())
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def existing_group(ranks: tuple[int, ...]) -> dist.ProcessGroup | None:
    """The oldest process group of exactly these global ranks."""
    groups = c10d._world.pg_group_ranks
    return next((group for group, members in groups.items() if tuple(members) == ranks), None)
