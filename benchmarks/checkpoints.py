"""Saving, resuming and exporting 1 GB of state, beside `torch.save`."""

import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import torch
from torch import nn

import stepwell
from benchmarks.harness import Timing, llama_shapes, machine, parameters, table, timing_options

PEAK = """
import sys, torch, stepwell
from benchmarks.checkpoints import trained
from benchmarks.harness import peak_growth
model, stepper = trained()
checkpoints = stepwell.Checkpoints(sys.argv[1], {"model": model, "stepper": stepper})
print(peak_growth(checkpoints.resume))
print(peak_growth(lambda: stepwell.export_checkpoint(*sys.argv[1:], dtype=torch.bfloat16)))
"""


def trained() -> tuple[nn.Module, stepwell.Stepper]:
    model = nn.ParameterList(parameters(llama_shapes(layers=22), torch.float32))
    stepper = stepwell.Stepper(model, {})
    stepper.step()
    return model, stepper


def main() -> None:
    options = timing_options(__doc__, rounds=15)
    model, stepper = trained()
    state = {"model": model, "stepper": stepper}
    tensors = [*model.state_dict().values()]
    tensors += [t for each in stepper.optimizer.state.values() for t in each.values()]
    plain = {str(index): tensor for index, tensor in enumerate(tensors)}
    steps = count(1)
    size = sum(tensor.nbytes for tensor in tensors)

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        blocking = stepwell.Checkpoints(folder / "blocking", state, keep=1)

        def save() -> None:
            blocking.save(next(steps))

        def torch_save() -> None:
            with (folder / "state.pt").open("wb") as file:
                torch.save(plain, file)
                file.flush()
                os.fsync(file.fileno())

        ways = {
            "stepwell's blocking save, with hashes and pruning": save,
            "torch.save and fsync": torch_save,
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(options.rounds + 1):
            # A disk goes on working after a write or a deletion, at the cost of whoever is next.
            for name, way in random.Random(turn).sample(list(ways.items()), len(ways)):
                os.sync()
                start = time.perf_counter()
                way()
                seconds[name].append(time.perf_counter() - start)
        exact = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory is not reused
        command = [sys.executable, "-c", PEAK, folder / "blocking", folder / "export"]
        resume, export = map(int, subprocess.check_output(command, env=exact).split())

    times = {name: Timing(each[1:]) for name, each in seconds.items()}
    saved, torchs = (each.median for each in times.values())
    print(f"{machine('torch')}\n{size / 1e9:.2f} GB, {options.rounds} rounds\n")
    table(["Way", "ms, median (quartiles)"], times.items())
    table(
        ["Figure", "Measured", "Target"],
        [
            ["A blocking save, over torch.save", f"{saved / torchs:.2f}x", "at most 1x"],
            ["Memory that a resume adds, of the state", f"{resume / size:.1%}", "at most 10%"],
            ["Memory that an export adds", f"{export / 1e6:.0f} MB", "one shard"],
        ],
    )


if __name__ == "__main__":
    main()
