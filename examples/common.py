"""What the examples share: text that every Python has, and joining the other ranks."""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor


def python_manual(length: int, count: int) -> Tensor:
    """`count` sequences of `length` bytes from Python's own manual, as token ids."""
    text = " ".join(" ".join(topics.values()).split()).encode()
    return torch.tensor(list(text[: count * length])).view(count, length)


def join() -> torch.device:
    """Join over NCCL with a GPU for each rank, or else over gloo. Gives this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device
