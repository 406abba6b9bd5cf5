"""`shard_state` under DDP: its speed beside other sharded optimizers, and the bytes on a rank.

The speed is that of the clip, one AdamW update and the gather, on two ranks of one thread each.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import stepwell
from benchmarks.harness import (
    Shape,
    clip_then_step,
    llama_shapes,
    parameters,
    side_by_side,
    table,
)
from stepwell.distributed.shards import local

Step = Callable[[], object]
COUNTS = 2, 4, 8
LABELS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def zero_redundancy(shapes: list[Shape], *, bucket_view: bool) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    params = parameters(shapes, torch.float32)
    options = {"parameters_as_bucket_view": bucket_view, "fused": True}
    return clip_then_step(ZeroRedundancyOptimizer(params, torch.optim.AdamW, **options))


class Weights(nn.Module):
    """Its backward pass gives each parameter the gradient that it came with."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.grads, self.params = [param.grad for param in params], nn.ParameterList(params)
        self.zero_grad()

    def forward(self) -> Tensor:
        pairs = zip(self.params, self.grads, strict=True)
        return sum(param.flatten().dot(grad.flatten()) for param, grad in pairs)


def deepspeed_zero_1(shapes: list[Shape], dtype: torch.dtype) -> tuple[Step, Step]:
    """A backward pass, which averages the gradients, and the step that uses them up."""
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # it serves inference, and needs a compiler
    model = Weights(parameters(shapes, dtype))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def backward() -> None:
        engine.backward(engine())
        dist.barrier()

    return backward, engine.step


def speed(shapes: list[Shape], rounds: int) -> None:
    peers = {
        "`ZeroRedundancyOptimizer`, fp32": zero_redundancy(shapes, bucket_view=False),
        "`ZeroRedundancyOptimizer` with bucket views, fp32": zero_redundancy(
            shapes, bucket_view=True
        ),
    }
    ways = dict(peers)
    for dtype, label in LABELS.items():
        ours = stepwell.AdamW(parameters(shapes, dtype), max_grad_norm=1.0, shard_state=True)
        ways[f"`shard_state`, {label}"] = ours.step
    for dtype, label in LABELS.items():
        ways[f"untimed {label}"], ways[f"DeepSpeed ZeRO-1, {label}"] = deepspeed_zero_1(
            shapes, dtype
        )
    times = {n: t for n, t in side_by_side(ways, rounds).items() if not n.startswith("untimed")}
    if dist.get_rank():
        return
    peer = min(times[name].median for name in peers)
    rows = [[name, each, f"{peer / each.median:.2f}x"] for name, each in times.items()]
    table(["Way", "ms", "Speed"], rows)


def state_bytes(shapes: list[Shape], group: dist.ProcessGroup | None) -> int:
    """The memory behind this rank's state after a step, at 32/32 bits on bf16 weights."""
    topology = None if group is None else stepwell.Topology(group)
    params = parameters(shapes, torch.bfloat16)
    optimizer = stepwell.AdamW(params, shard_state=group is not None, topology=topology)
    optimizer.step()
    memory = (
        local(t).untyped_storage() for state in optimizer.state.values() for t in state.values()
    )
    return sum({each.data_ptr(): each.nbytes() for each in memory}.values())


def memory(shapes: list[Shape], rounds: int) -> None:
    rank, fullest = dist.get_rank(), torch.zeros(len(COUNTS), dtype=torch.int64)
    for index, count in enumerate(COUNTS):
        group = dist.new_group(range(count))
        fullest[index] = state_bytes(shapes, group) if rank < count else 0
    dist.all_reduce(fullest, dist.ReduceOp.MAX)
    if rank:
        return
    whole, weights = state_bytes(shapes, None), sum(torch.Size(each).numel() for each in shapes)
    counts, held = (1, *COUNTS), (whole, *fullest.tolist())
    table(
        ["Bytes a parameter, on so many ranks", *map(str, counts)],
        [
            ["`shard_state`", *(f"{4 + each / weights:.2f}" for each in held)],
            ["Megatron's formula, 6 + 12/ranks", *(f"{6 + 12 / count:.2f}" for count in counts)],
        ],
    )


PARTS = {"speed": (speed, 2), "memory": (memory, max(COUNTS))}


def on_rank(rank: int, store: str, part: str, shapes: list[Shape], rounds: int) -> None:
    work, ranks = PARTS[part]
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in own.items()})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    work(shapes, rounds)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads now and then abort an orderly exit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    shapes = llama_shapes(1, 32, 64, 100) if options.tiny else llama_shapes()
    local_only = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "DS_ACCELERATOR": "cpu"}
    os.environ.update(local_only, OMP_NUM_THREADS="1")
    for part in [options.only] if options.only else PARTS:
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/store", part, shapes, options.rounds
            torch.multiprocessing.spawn(on_rank, arguments, PARTS[part][1])


if __name__ == "__main__":
    main()
