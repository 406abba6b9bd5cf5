"""Saving, resuming and exporting the 52M model's state, beside `torch.save`."""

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
from benchmarks.harness import Timing, llama_shapes, parameters, table, timing_options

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
    model = nn.ParameterList(parameters(llama_shapes(), torch.float32))
    stepper = stepwell.Stepper(model, {})
    stepper.step()
    return model, stepper


def main() -> None:
    options = timing_options(__doc__, rounds=7)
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

    ours, torchs = (Timing(each[1:]) for each in seconds.values())
    speed = f"{torchs.median / ours.median:.2f}x"
    table(
        [f"{size / 1e9:.2f} GB on disk", "ms", "Peer", "Its ms", "Speed"],
        [["A blocking save, hashed and pruned", ours, "`torch.save` and fsync", torchs, speed]],
    )
    table(
        ["Memory that a resume adds, MB", "That an export adds, MB"],
        [[f"{resume / 1e6:.0f}", f"{export / 1e6:.0f}"]],
    )


if __name__ == "__main__":
    main()
