"""Kills a run that saves at every step, at random moments. Each resume must be bit-exact."""

import argparse
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path

import torch
import xxhash
from torch import nn

import stepwell


class Run:
    def __init__(self, root: Path, background: bool) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(256, 256), nn.Dropout(), nn.Linear(256, 1)).bfloat16()
        recipe = {"optimizer": {"state_bits": 8, "master_bits": 24}, "clip": {"norm": 1}}
        self.stepper = stepwell.Stepper(self.model, recipe)
        state = {"model": self.model, "stepper": self.stepper}
        self.checkpoints = stepwell.Checkpoints(root, state, keep=1, background=background)

    def step(self) -> int:
        self.stepper.backward(self.model(torch.randn(2, 256).bfloat16()).square().mean())
        return self.stepper.step().step

    def digest(self) -> str:
        states = (t for state in self.stepper.optimizer.state.values() for t in state.values())
        tensors = (*self.model.parameters(), *states, torch.get_rng_state())
        raw = (tensor.detach().reshape(-1).view(torch.uint8).numpy() for tensor in tensors)
        return str(sorted(map(xxhash.xxh3_64_hexdigest, raw)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills, generator = parser.parse_args().kills, random.Random(0)
    torch.set_num_threads(1)  # torch's threads do not survive a fork
    warnings.simplefilter("ignore", stepwell.StepwellWarning)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        root, found, torn = Path(scratch), {}, 0
        Run(root, background=False).step()  # so that no child has to compile
        for kill in range(kills):
            if not (child := os.fork()):
                run = Run(root, background=bool(kill % 2))
                run.checkpoints.resume()
                while True:
                    run.checkpoints.save(run.step())
            time.sleep(generator.uniform(0.03, 0.25))
            os.kill(child, signal.SIGKILL)
            if os.waitpid(child, 0)[1] != signal.SIGKILL:
                raise SystemExit("the run ended by itself")
            torn += any(root.glob(".checkpoint-*"))
            run = Run(root, background=False)
            if (step := run.checkpoints.resume()) < max(found, default=0):
                raise SystemExit(f"kill {kill} lost a committed checkpoint")
            found[step] = run.digest()
        unbroken = Run(root, background=False)
        while unbroken.stepper.step_count < max(found):
            if (step := unbroken.step()) in found and found[step] != unbroken.digest():
                raise SystemExit(f"the state at step {step} is not the unbroken run's")
    print(f"{kills} kills, {torn} within a save or a prune, over {max(found)} steps: all exact")


if __name__ == "__main__":
    main()
