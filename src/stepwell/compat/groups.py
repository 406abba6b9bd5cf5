"""What torch.distributed knows about process groups and has no public call for."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The timeout that `group` was made with, or torch's default if its backend keeps none."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if backend._get_backend_name() in ("gloo", "nccl", "xccl"):
            timeout: timedelta = backend.options._timeout
            return timeout
    return dist.default_pg_timeout


def default_store() -> dist.Store:
    """The key-value store through which the processes found each other."""
    return c10d._get_default_store()


def existing_group(ranks: tuple[int, ...]) -> dist.ProcessGroup | None:
    """The oldest process group of exactly these global ranks."""
    groups = c10d._world.pg_group_ranks
    return next((group for group, members in groups.items() if tuple(members) == ranks), None)
