"""Training loops that are sent SIGTERM as a cluster sends it: to the loader's workers too."""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import stepwell

RECIPE = {"optimizer": {"name": "sgd", "lr": 0.1, "backend": "reference"}}
DATA = torch.arange(160.0).reshape(40, 4) / 160


def terminate_all():
    """The workers first, which is the harder order."""
    for pid in [*(child.pid for child in multiprocessing.active_children()), os.getpid()]:
        os.kill(pid, signal.SIGTERM)
        time.sleep(0.05)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4)


def train(root, when, start="fork", stateful=False, workers_first=False):
    """The signals come within step 3, or between its `save_if_due` and the next batch."""
    torch.set_num_threads(1)
    warnings.showwarning = lambda message, *_: Path(f"{root}.warnings").write_text(str(message))
    model = new_model()
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    stepper, kind = stepwell.Stepper(wrapped, RECIPE), DataLoader
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    loader = kind(DATA, num_workers=1, multiprocessing_context=start)
    batches = iter(loader) if workers_first else loader
    state = {"model": model, "stepper": stepper, **({"data": loader} if stateful else {})}
    with stepwell.Checkpoints(root, state) as checkpoints:
        for batch in batches:
            stepper.backward(wrapped(batch).square().mean())
            if (when, stepper.step_count) == ("within", 2):
                terminate_all()
            checkpoints.save_if_due(stepper.step().step)
            if stepper.step_count == 3 and when == "between":
                terminate_all()
            if stepper.step_count == 3 and when in ("fails between", "fails within"):
                if when == "fails within":
                    stepper.backward(wrapped(batch).square().mean())
                terminate_all()
                raise OSError("the data is gone")


def leave_workers_running(root):
    """Without `close`. As it exits, multiprocessing must still be able to end them."""
    global _kept
    checkpoints = stepwell.Checkpoints(root, {}, on_signal=True)
    _kept = checkpoints, iter(DataLoader(DATA, num_workers=1, multiprocessing_context="fork"))
    next(_kept[1])
    with multiprocessing.get_context("fork").Pool(1) as pool:  # which ends its worker by SIGTERM
        assert pool.apply(abs, [-1]) == 1


def kill_a_worker(root, pipe):
    with stepwell.Checkpoints(root, {}, on_signal=True):
        try:
            for _ in DataLoader(DATA, num_workers=1, multiprocessing_context="fork"):
                time.sleep(
                    0.5
                )  # a busy worker may die with a lock that the loader's shutdown needs
                for child in multiprocessing.active_children():
                    child.kill()
                time.sleep(0.1)
        except RuntimeError as error:
            pipe.send(str(error))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    try:
        train("run", sys.argv[1])
    except SystemExit as end:
        os._exit(end.code)  # gloo's threads now and then abort an orderly exit
