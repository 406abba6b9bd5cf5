"""What the norms of each parameter cost, and the manual's picture of a run with a planted spike."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import stepwell
from benchmarks import host, language
from benchmarks.harness import Shape, llama_shapes, parameters, side_by_side, table

Step = Callable[[], object]


def no_squares(*arguments: object, **options: object) -> None:
    """A user cannot turn the gradients' norms off."""


def stepper_step(shapes: list[Shape], dtype: torch.dtype, bits: tuple[int, int]) -> dict[str, Step]:
    """One Stepper's `step` without norms, with the gradients' and with all three."""
    model = nn.ParameterList(parameters(shapes, dtype))
    section = {"state_bits": bits[0], "master_bits": bits[1]}
    stepper = stepwell.Stepper(
        model, {"optimizer": section, "clip": {"norm": 1}, "monitor": {"every": 2}}
    )
    params, monitor = list(model), stepper.optimizer._monitor
    grads, squares = [param.grad for param in params], monitor.squares

    def way(*, on: bool, monitored: bool) -> Step:
        def step() -> None:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            monitor.squares = squares if on else no_squares
            stepper.optimizer.guards.steps = int(monitored)  # so that this step is the second
            stepper.step()

        return step

    return {
        "none": way(on=False, monitored=False),
        "gradients": way(on=True, monitored=False),
        "all": way(on=True, monitored=True),
    }


def whole_loop() -> dict[str, Step]:
    """Forward, backward and update of a model so small that the host is all the cost."""

    def way(*, on: bool, every: int | None) -> Step:
        recipe = {"clip": {"norm": 1}, "monitor": {"every": every}}
        stepper, batch = stepwell.Stepper(host.mlp(5, 64), recipe), torch.randn(32, 64)
        if not on:
            stepper.optimizer._monitor.squares = no_squares

        def step() -> None:
            stepper.backward(stepper.model(batch).square().mean())
            stepper.step()

        return step

    return {
        "none": way(on=False, every=None),
        "gradients": way(on=True, every=None),
        "all": way(on=True, every=1),
    }


def costs(rounds: int) -> None:
    large, rows = llama_shapes(), []
    cases = {
        "52M in fp32, the update alone": (lambda: stepper_step(large, torch.float32, (32, 32)), 1),
        "52M in bf16": (lambda: stepper_step(large, torch.bfloat16, (32, 32)), 1),
        "52M in bf16 at 8/24": (lambda: stepper_step(large, torch.bfloat16, (8, 24)), 1),
        "Five `Linear(64, 64)`, a whole loop": (whole_loop, 30),
    }
    for name, (build, more) in cases.items():
        none, gradients, everything = side_by_side(build(), rounds * more).values()
        shares = 1 - none.median / gradients.median, 1 - gradients.median / everything.median
        rows.append([name, none, gradients, everything, *(f"{each:.1%}" for each in shares)])
    names = "Gradient norms' share", "The others' share"
    table(["Case", "ms, no norms", "With the gradients'", "Monitored", *names], rows)


def job(root: Path, until: int) -> None:
    """The quality benchmark's model. In three steps, one layer's gradient is 30 times too large."""
    torch.manual_seed(0)
    model, (training, held_out) = language.Model(), language.corpus()
    recipe = {
        "optimizer": {"lr": 4e-3, "betas": [0.9, 0.95], "weight_decay": 0.1},
        "schedule": {"name": "cosine", "total_steps": 600, "warmup_steps": 40, "min_lr_ratio": 0.1},
        "clip": {"norm": 1},
        "skip": {"spike_sigmas": 5},
        "monitor": {"every": 5},
    }
    stepper, rows = stepwell.Stepper(model, recipe), training.unfold(0, language.LENGTH + 1, 1)
    state, loggers = {"model": model, "stepper": stepper}, [stepwell.JSONLinesLogger()]
    with stepwell.Checkpoints(root, state, every=100, keep=1, loggers=loggers) as checkpoints:
        for step in range(checkpoints.resume() + 1, until + 1):
            stepper.backward(model(rows[torch.randint(len(rows), (16,))]))
            if step in (231, 418, 443):
                model.blocks[1].mlp[0].weight.grad.mul_(30)
            checkpoints.log(step, stepper.step())
            if step % 50 == 0:
                with torch.no_grad():
                    loss = model(held_out.unfold(0, language.LENGTH + 1, 512))
                checkpoints.log(step, {"eval_loss": loss})
            checkpoints.save_if_due(step)


def picture(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for until in (340, 600):
            job(Path(folder, "small-transformer"), until)
        command = "stepwell", "plot", f"{folder}/small-transformer", "--out", path
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="0 leaves the timings out")
    parser.add_argument("--plot", type=Path, help="also draw the run, as for docs/run.png")
    options = parser.parse_args()
    torch.set_num_threads(2 if options.rounds else 1)
    if options.rounds:
        costs(options.rounds)
    if options.plot:
        picture(options.plot)


if __name__ == "__main__":
    main()
