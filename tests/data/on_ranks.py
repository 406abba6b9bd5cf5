"""One leg of a run. The arguments are the workers, the batch size and the step of its kill."""

import json
import os
import signal
import sys
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stepwell

SIZE, PER_STEP, STEPS = 50, 12, 14


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"index": index, "x": torch.full((4,), index / SIZE) + torch.randn(4)}


def run(root, workers, batch_size, killed_at=None):
    """Each rank notes its samples of each step in a file."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    loader = stepwell.DataLoader(Noisy(), batch_size, shuffle=True, num_workers=workers)
    recipe = {"optimizer": {"lr": 1e-2}, "schedule": {"name": "cosine", "total_steps": STEPS}}
    stepper = stepwell.Stepper(wrapped, recipe)
    state = {"model": wrapped, "stepper": stepper, "data": loader}
    with stepwell.Checkpoints(root, state, every=1, keep=1) as checkpoints:
        with warnings.catch_warnings(action="ignore"):  # of dropout, and DDP's rounding
            checkpoints.resume()
        while not stepper.done:
            batches = iter(loader)
            while not stepper.done and (
                window := [*islice(batches, PER_STEP // ranks // batch_size)]
            ):
                for batch in stepper.accumulate(window):
                    stepper.backward((wrapped(batch["x"]) - batch["x"][:, :1]).square().mean())
                step = stepper.step().step
                if step == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                indices = [index for batch in window for index in batch["index"].tolist()]
                Path(f"{root}-{step}-{rank}.json").write_text(json.dumps(indices))
                checkpoints.save_if_due(step)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run("run", *map(int, sys.argv[1:]))
    dist.barrier()
    os._exit(0)
