"""The first launch is killed in the middle of a save in every arrangement. The second resumes."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import assert_same_bits

from stepwell import CheckpointError

dist.init_process_group("gloo", timeout=timedelta(seconds=60))

from jobs import ON_FOUR, ON_TWO, RANK, SIZE, Job  # noqa: E402

jobs = {kind: Job(kind) for kind in (ON_TWO if SIZE == 2 else ON_FOUR)}
saves = {kind: job.checkpoints(kind, background=True) for kind, job in jobs.items()}
(start,) = {each.resume() for each in saves.values()}
if start:
    assert start == 2
    for kind, job in jobs.items():
        assert_same_bits(job.to(5).state(), Job(kind).to(5).state())
    print("identical", flush=True)
    dist.barrier()
    os._exit(0)

for kind, job in jobs.items():
    job.to(2)
    saves[kind].save(2)
    saves[kind].wait()
    job.to(4)
flushing = threading.Semaphore(0)
if RANK == 1:
    os.fsync = os.fdatasync = lambda descriptor: (flushing.release(), threading.Event().wait())
for each in saves.values():
    each.save(4)
    if RANK == 1:
        flushing.acquire()
dist.barrier()
if RANK == 1:
    os.kill(os.getpid(), signal.SIGKILL)
for each in saves.values():
    with pytest.raises(CheckpointError, match="lost contact"):
        each.wait()
    if RANK:  # a rank that only waits for another survivor hears of the death when that one goes
        break
os._exit(0)
