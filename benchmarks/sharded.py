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
    machine,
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
    ours = stepwell.AdamW(params := sharded(), max_grad_norm=1.0)
    ways = {
        "stepwell": ours.step,
        "clip_grad_norm_, fused AdamW": clip_then_step(torch.optim.AdamW(sharded(), fused=True)),
    }
    times = side_by_side(ways, rounds)
    held = sum(
        state[k].to_local().nbytes for state in ours.state.values() for k in state.keys() - {"step"}
    )
    if not rank:
        mine, theirs = (each.median for each in times.values())
        print(machine("torch"), "\n")
        table(["Way", "ms, median (quartiles)"], times.items())
        share = held / sum(8 * param.numel() for param in params)
        rows = [
            ["Speed", f"{theirs / mine:.2f}x", "1.3x"],
            ["State on a rank", f"{share:.3f}", "1/2"],
        ]
        table(["Figure", "Measured", "Target"], rows)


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
