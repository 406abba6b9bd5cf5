"""Kills or interrupts a run that saves at every step, at random. Each resume must be bit-exact."""

import argparse
import os
import random
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import xxhash
from torch import nn

import stepwell
from benchmarks.harness import table
from tests import stores

Row = list[object]


class Run:
    def __init__(self, root: str, **options: Any) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(256, 256), nn.Dropout(), nn.Linear(256, 1)).bfloat16()
        recipe = {"optimizer": {"state_bits": 8, "master_bits": 24}, "clip": {"norm": 1}}
        self.stepper = stepwell.Stepper(self.model, recipe)
        state = {"model": self.model, "stepper": self.stepper}
        self.checkpoints = stepwell.Checkpoints(root, state, keep=1, **options)

    def step(self) -> int:
        self.stepper.backward(self.model(torch.randn(2, 256).bfloat16()).square().mean())
        return self.stepper.step().step

    def digest(self) -> str:
        states = (t for state in self.stepper.optimizer.state.values() for t in state.values())
        tensors = (*self.model.parameters(), *states, torch.get_rng_state())
        raw = (tensor.detach().reshape(-1).view(torch.uint8).numpy() for tensor in tensors)
        return str(sorted(map(xxhash.xxh3_64_hexdigest, raw)))


def check_exact(found: dict[int, str], scratch: str) -> None:
    unbroken = Run(scratch)
    while unbroken.stepper.step_count < max(found):
        if (step := unbroken.step()) in found and found[step] != unbroken.digest():
            raise SystemExit(f"the state at step {step} is not the unbroken run's")


def restart(run: Run, pipe: Connection) -> NoReturn:
    """Reports what it resumed, and then each step that it knows to be committed."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", stepwell.StepwellWarning)
        step = run.checkpoints.resume()
    notes = [str(each.message) for each in seen if each.category is stepwell.StepwellWarning]
    pipe.send((step, run.digest(), notes))
    while True:
        step = run.step()
        run.checkpoints.wait()
        pipe.send(step - 1)
        run.checkpoints.save(step)


def received(pipe: Connection) -> Iterator[int]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def kill(count: int, root: str, scratch: str, **options: Any) -> Row:
    """Only the children use the store, since obstore does not survive a fork."""
    generator, found, committed, torn, span = random.Random(0), {}, 0, 0, 0.0
    for turn in range(count + 1):
        ours, theirs = Pipe(duplex=False)
        if not (child := os.fork()):
            restart(Run(root, background=bool(turn % 2), **options), theirs)
        theirs.close()
        try:
            step, digest, notes = ours.recv()
            found[step] = digest
            if step < committed or not all("never committed" in note for note in notes):
                raise SystemExit(f"kill {turn} lost or damaged a committed checkpoint: {notes}")
            if not span:  # the kills fall within the time of three saves
                start, _ = time.monotonic(), [ours.recv() for _ in range(4)]
                span = time.monotonic() - start
            time.sleep(generator.uniform(0, span))
        finally:
            os.kill(child, signal.SIGKILL)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            raise SystemExit("the run ended by itself")
        committed, torn = max([step, *received(ours)]), torn + bool(notes)
    check_exact(found, scratch)
    return [count, torn, max(found), "all exact"]


def kill_on_minio(count: int, root: str, scratch: str) -> Row:
    Path(root).mkdir()
    with stores.minio(root) as port:
        return kill(count, stores.new_url(), scratch, storage_options=stores.s3_options(port))


def interrupt(count: int, root: str, scratch: str) -> Row:
    """Ctrl-C within `save` or `wait`, an emergency save, and a resume by other objects."""
    generator, found, span = random.Random(0), {}, 0.01
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for background, goal in ((False, count // 2), (True, count)):
        run = Run(root, background=background)
        with run.checkpoints as checkpoints:
            checkpoints.resume()
            while len(found) < goal:
                step, start = run.step(), time.monotonic()
                try:
                    try:
                        signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, span))
                        checkpoints.save(step)
                        checkpoints.wait()
                    finally:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                    span = time.monotonic() - start
                except KeyboardInterrupt:
                    span *= 1.02
                    checkpoints.save(step)
                    checkpoints.wait()
                    other = Run(root)
                    if other.checkpoints.resume() != step:
                        raise SystemExit(f"the emergency save of step {step} is lost") from None
                    found[step] = other.digest()
    check_exact(found, scratch)
    return [count, "", max(found), "all exact"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="on disk")
    parser.add_argument("--bucket-kills", type=int, default=200, help="against MinIO")
    parser.add_argument("--interrupts", type=int, default=1000, help="on disk")
    options = parser.parse_args()
    torch.set_num_threads(1)  # torch's threads do not survive a fork
    trials = {
        "SIGKILL, on disk": (kill, options.kills),
        "SIGKILL, on MinIO": (kill_on_minio, options.bucket_kills),
        "Ctrl-C and an emergency save, on disk": (interrupt, options.interrupts),
    }
    with (
        tempfile.TemporaryDirectory(dir=".") as scratch,
        ProcessPoolExecutor(len(trials), get_context("fork")) as pool,
    ):
        Run(scratch).step()  # so that no child has to compile
        futures = {
            name: pool.submit(trial, count, f"{scratch}/{trial.__name__}", scratch)
            for name, (trial, count) in trials.items()
            if count
        }
        rows = [[name, *future.result()] for name, future in futures.items()]
    table(["Stopped by", "Times", "Left a save unfinished", "Steps", "Resumes"], rows)


if __name__ == "__main__":
    main()
