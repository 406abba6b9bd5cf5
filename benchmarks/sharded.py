"""Clipping and one AdamW update on two FSDP2 ranks of one thread each, beside torch's fused one."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import stepwell
from benchmarks.harness import (
    clip_then_step,
    llama_shapes,
    parameters,
    side_by_side,
    table,
    timing_options,
)

RANKS = 2


def sharded() -> list[Tensor]:
    whole = parameters(llama_shapes(), torch.float32)
    grads, model = [param.grad for param in whole], nn.Module()
    model.params = nn.ParameterList(whole)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = distribute_tensor(grad, param.device_mesh, param.placements)
    return list(model.parameters())


def on_rank(rank: int, rounds: int) -> None:
    ours = stepwell.AdamW(sharded(), max_grad_norm=1.0)
    ways = {
        "stepwell": ours.step,
        "clip_grad_norm_, fused AdamW": clip_then_step(torch.optim.AdamW(sharded(), fused=True)),
    }
    mine, theirs = side_by_side(ways, rounds).values()
    if not rank:
        row = ["FSDP2", mine, "Fused AdamW, same shards", theirs]
        speed = f"{theirs.median / mine.median:.2f}x"
        table(["On two ranks", "ms", "Peer", "Its ms", "Speed"], [[*row, speed]])


def _joined(rank: int, store: str, work: Callable[[int, int], None], rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    work(rank, rounds)
    dist.destroy_process_group()


def on_ranks(work: Callable[[int, int], None], rounds: int) -> None:
    """Run `work` in a process of one thread for each rank."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_joined, (f"{folder}/store", work, rounds), RANKS)


if __name__ == "__main__":
    on_ranks(on_rank, timing_options(__doc__, rounds=40).rounds)
