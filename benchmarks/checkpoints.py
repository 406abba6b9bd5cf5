"""Saving, resuming and exporting 1 GB of state, beside a plain copy and torch's ways."""

import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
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
    warnings.filterwarnings("ignore", module="torch.distributed")
    model, stepper = trained()
    state = {"model": model, "stepper": stepper}
    tensors = [*model.state_dict().values()]
    tensors += [t for each in stepper.optimizer.state.values() for t in each.values()]
    plain = {str(index): tensor for index, tensor in enumerate(tensors)}
    copies, steps = [tensor.clone() for tensor in tensors], count(1)
    size = sum(tensor.nbytes for tensor in tensors)

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        background = stepwell.Checkpoints(folder / "background", state, background=True, keep=1)
        blocking = stepwell.Checkpoints(folder / "blocking", state, keep=1)

        def copy() -> None:
            torch._foreach_copy_(copies, tensors)

        def in_background() -> Callable[[], object]:
            background.save(next(steps))
            return background.wait

        def async_save() -> Callable[[], object]:
            return dcp.async_save(plain, checkpoint_id=folder / "dcp").result

        def save() -> None:
            blocking.save(next(steps))

        def torch_save() -> None:
            with (folder / "state.pt").open("wb") as file:
                torch.save(plain, file)
                file.flush()
                os.fsync(file.fileno())

        ways = {
            "A plain copy, into memory that is there": copy,
            "stepwell's background save: the pause": in_background,
            "dcp.async_save: the pause": async_save,
            "stepwell's blocking save, with hashes and pruning": save,
            "torch.save and fsync": torch_save,
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(options.rounds + 1):
            # A disk goes on working after a write or a deletion, at the cost of whoever is next.
            for name, way in random.Random(turn).sample(list(ways.items()), len(ways)):
                os.sync()
                start = time.perf_counter()
                finish = way()
                seconds[name].append(time.perf_counter() - start)
                if finish is not None:
                    finish()
        exact = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory is not reused
        command = [sys.executable, "-c", PEAK, folder / "blocking", folder / "export"]
        resume, export = map(int, subprocess.check_output(command, env=exact).split())

    times = {name: Timing(each[1:]) for name, each in seconds.items()}
    copied, pause, theirs, saved, torchs = (each.median for each in times.values())
    print(f"{machine('torch')}\n{size / 1e9:.2f} GB, {options.rounds} rounds\n")
    table(["Way", "ms, median (quartiles)"], times.items())
    table(
        ["Figure", "Measured", "Target"],
        [
            ["The pause, over a plain copy", f"{pause / copied:.2f}x", "at most 1.5x"],
            ["The pause, over async_save's", f"{pause / theirs:.2f}x", "below 1x"],
            ["A blocking save, over torch.save", f"{saved / torchs:.2f}x", "at most 1x"],
            ["Memory that a resume adds, of the state", f"{resume / size:.1%}", "at most 10%"],
            ["Memory that an export adds", f"{export / 1e6:.0f} MB", "one shard"],
        ],
    )


if __name__ == "__main__":
    main()
