"""Joining the other ranks: over NCCL with a GPU each where there are GPUs, or else over gloo."""

import os

import torch
import torch.distributed as dist


def join() -> torch.device:
    """Gives this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device
