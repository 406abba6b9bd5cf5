"""The memory that gradients take on a rank between two micro-batches under FSDP2."""

import gc
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwell
from benchmarks.harness import table

LAYERS, WIDTH = 8, 1024


def build() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def resident() -> int:
    gc.collect()
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def held(recipe: stepwell.Recipe) -> int:
    """The growth of resident memory from the start of a window to its last micro-batch."""
    model, mesh = build(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with stepwell.Stepper(model, recipe) as stepper:
        for length in (1, 2):  # the first window warms up
            stepper.zero_grad()
            before = resident()
            for batch in stepper.accumulate([torch.ones(1, WIDTH)] * length):
                growth = resident() - before
                stepper.backward(model(batch).sum())
    return growth


def on_rank(rank: int, size: int, store: str, rows: "torch.multiprocessing.SimpleQueue") -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
    row = [str(size)]
    for sharded in (True, False):
        recipe = stepwell.load_recipe({"accumulation": {"sharded": sharded}})
        planned = stepwell.plan_run(build(), recipe, world_size=size).memory.gradients
        row += [f"{held(recipe) / 2**20:.1f}", f"{planned / 2**20:.0f}"]
    if not rank:
        rows.put(row)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    queue, sizes = torch.multiprocessing.get_context("spawn").SimpleQueue(), (2, 4)
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            torch.multiprocessing.spawn(on_rank, (size, f"{folder}/store{size}", queue), size)
    header = [
        "Ranks",
        "MiB, in shards",
        "`plan`",
        "MiB, with `accumulation.sharded: false`",
        "`plan`",
    ]
    table(header, [queue.get() for _ in sizes])
