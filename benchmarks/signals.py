"""What `save_if_due` costs a small step on two ranks, while it watches for SIGTERM."""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stepwell
from benchmarks import host
from benchmarks.harness import side_by_side, table

STEPS = 64
"""In a round. The ranks compare notes at least once in so many."""


def on_rank(rank: int, folder: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    model, batch = DistributedDataParallel(host.mlp(5, 64)), torch.randn(32, 64)
    stepper, inside = stepwell.Stepper(model, {"clip": {"norm": 1}}), list[float]()

    def steps(checkpoints: stepwell.Checkpoints | None) -> None:
        for _ in range(STEPS):
            stepper.backward(model(batch).square().mean())
            stepper.step()
            if checkpoints is not None:
                start = time.perf_counter()
                checkpoints.save_if_due(stepper.step_count)
                inside.append(time.perf_counter() - start)

    with stepwell.Checkpoints(f"{folder}/run", {"model": model, "stepper": stepper}) as watching:
        for _ in range(8):  # a run's first steps are watched more closely
            steps(watching)
        ways = {"without": lambda: steps(None), "with": lambda: steps(watching)}
        without, watched = side_by_side(ways, rounds).values()
    if not rank:
        shares = watched.median / without.median - 1
        call = sum(inside[-rounds * STEPS :]) / sum(watched.seconds)
        times = [f"{1e6 * each.median / STEPS:.0f}" for each in (without, watched)]
        table(
            ["µs a step, without", "With `save_if_due`", "More", "Share inside the call"],
            [[*times, f"{shares:.1%}", f"{call:.1%}"]],
        )
        print(end="", flush=True)
    dist.barrier()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder, parser.parse_args().rounds), 2)


if __name__ == "__main__":
    main()
