"""Writers in processes of their own. They are forked from one server, so each starts at once."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import time
import warnings
from contextlib import contextmanager

import torch

import stepwell

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["stepwell.checkpoint.manager", "obstore", "torch._dynamo"])


class Filled(torch.nn.ParameterList):
    """Every weight has one value, so a mix of two saves shows."""

    def __init__(self, value=0, count=3, size=4):
        super().__init__(torch.full((size,), float(value)) for _ in range(count))

    def fill(self, value):
        for param in self:
            param.data.fill_(value)
        return self

    @property
    def value(self):
        (value,) = torch.cat([param.detach().unique() for param in self]).unique().tolist()
        return value


@contextmanager
def process(function, *arguments):
    child = CONTEXT.Process(target=function, args=arguments)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def race(roots, options, value, barrier, results):
    """For each root, all try to save at one instant, and hold on until all have tried."""
    for root in roots:
        with stepwell.Checkpoints(root, {"model": Filled(value)}, **options) as checkpoints:
            barrier.wait(60)
            try:
                checkpoints.save(1)
                results.put((root, value, None))
            except stepwell.CheckpointError as error:
                results.put((root, value, str(error)))
            barrier.wait(60)


def hold(root, options, pipe):
    """Saves each step that it is sent, and answers with the error, if any."""
    with stepwell.Checkpoints(root, {"model": (model := Filled())}, **options) as checkpoints:
        while step := pipe.recv():
            try:
                model.fill(step)
                checkpoints.save(step)
                pipe.send(None)
            except stepwell.CheckpointError as error:
                pipe.send(str(error))


def no_locks(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def hold_without_locks(*arguments):
    fcntl.flock = no_locks
    hold(*arguments)


def save_for_ever(root, options, same_step, ready, pause):
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    with stepwell.Checkpoints(root, {"model": (model := Filled())}, **options) as checkpoints:
        for value in itertools.count(1):
            model.fill(value)
            checkpoints.save(1 if same_step else value)
            ready.set()
            time.sleep(pause)


def use_a_bucket_after_a_fork(root, options, pipe):
    checkpoints = stepwell.Checkpoints(root, {"model": Filled()}, **options)
    checkpoints.save(1)
    if not os.fork():
        try:
            checkpoints.save(2)
        except stepwell.CheckpointError as error:
            pipe.send(str(error))
        os._exit(0)
    os.wait()
    checkpoints.save(3)
    checkpoints.close()
    pipe.send("the parent goes on")
