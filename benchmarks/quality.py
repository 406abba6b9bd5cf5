"""Validation loss of a small language model with 8-bit state, and with bad batches.

Runs of one seed share their initial weights and their batches, so only the optimizer differs.
"""

import argparse
import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

import stepwell
from benchmarks.harness import table
from benchmarks.language import LENGTH, WIDTH, Model, corpus, loss_of

BASELINE, COPIES = "fp32 (torch)", "bf16 with master copies (torch)"
BATCH, PEAK_RATE = 16, 2e-3
SEEDS, BAD_EVERY, HIGH_RATE = range(3), 40, 1.6e-2

_LIKE_ADAMW = {"matrices": "all", "adjust_lr_fn": "match_rms_adamw"}
SECTIONS: dict[str, dict[str, Any]] = {
    "AdamW": {"name": "adamw"},
    "Muon": {"name": "muon", **_LIKE_ADAMW},
    "NorMuon": {"name": "normuon", **_LIKE_ADAMW},
    "Prodigy": {"name": "prodigy", "lr": 1, "use_bias_correction": True, "safeguard_warmup": True},
    "Adafactor": {"name": "stepwell.Adafactor", "beta1": 0.9},  # else it has no moment to pack
    "AdEMAMix": {"name": "stepwell.AdEMAMix"},
    "ScheduleFreeAdamW": {"name": "schedule_free_adamw"},
}
GUARDS: dict[str, dict[str, Any]] = {
    "A global clip": {},
    "Release, `adaptive_clip=1.05`": {"gradient_release": True, "adaptive_clip": 1.05},
    "Release, no clip": {"gradient_release": True},
}


@dataclass(frozen=True)
class Run:
    optimizer: str
    """One of `SECTIONS`, or `BASELINE` or `COPIES` for torch's AdamW."""
    steps: int
    seed: int = 0
    lr: float = PEAK_RATE
    beta2: float = 0.95
    """AdamW's. The other rules keep their defaults."""
    bits: tuple[int, int] = (32, 32)
    guard: str = "A global clip"
    bad_batches: bool = False
    evaluations: int = 1

    def recipe(self) -> dict[str, Any]:
        own = SECTIONS.get(self.optimizer, SECTIONS["AdamW"]) | GUARDS[self.guard]
        section = {"lr": self.lr, "weight_decay": 0.1, "seed": self.seed, **own}
        section["state_bits"], section["master_bits"] = self.bits
        schedule = {"name": "cosine", "min_lr_ratio": 0.1}
        groups = []
        if section["name"] == "adamw":
            section["betas"] = 0.9, self.beta2
        elif section["name"] == "schedule_free_adamw":
            schedule = {"name": "constant"}
        elif section["name"] == "stepwell.AdEMAMix":
            section["t_alpha"] = section["t_beta3"] = self.steps
        elif "matrices" in section:
            section["adamw_lr"] = self.lr
            groups.append({"match": "*qkv.weight", "split": [WIDTH] * 3})
        return {
            "optimizer": section,
            "groups": groups,
            "schedule": {**schedule, "total_steps": self.steps, "warmup_ratio": 0.05},
            "clip": {"norm": None if "gradient_release" in own else 1},
        }


Train = Callable[[Iterable[Run]], dict[Run, list[float]]]


def train(run: Run) -> list[float]:
    """The validation loss at even intervals, the last at the run's end."""
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    dtype = torch.float32 if run.optimizer == BASELINE else torch.bfloat16
    model, recipe, optimizer = Model().bfloat16().to(dtype), run.recipe(), None
    if run.optimizer in (BASELINE, COPIES):
        matrices, rest = (
            [p for p in model.parameters() if (p.dim() > 1) == m] for m in (True, False)
        )
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, run.lr, (0.9, run.beta2), weight_decay=0.1)
    with warnings.catch_warnings(action="ignore", category=stepwell.StepwellWarning):  # of copies
        stepper = stepwell.Stepper(model, recipe, optimizer=optimizer)

    training, losses = corpus()[0].unfold(0, LENGTH + 1, 1), []
    for step in range(1, run.steps + 1):
        rows = training[torch.randint(len(training), (BATCH,))]
        if run.bad_batches and step % BAD_EVERY == BAD_EVERY // 2:
            rows = torch.full_like(rows, 128 + step % 127)  # a byte that the text hardly has
        stepper.backward(loss_of(model, rows))
        stepper.step()
        if step % (run.steps // run.evaluations) == 0:
            is_averaged = isinstance(stepper.optimizer, stepwell.ScheduleFreeAdamW)
            with stepper.optimizer.averaged() if is_averaged else nullcontext():
                losses.append(validation_loss(model))
    print(f"{run}: {losses[-1]:.4f}", file=sys.stderr)
    return losses


@torch.no_grad()
def validation_loss(model: Model) -> float:
    batches = corpus()[1].unfold(0, LENGTH + 1, 2 * LENGTH).split(64)
    total = sum(loss_of(model, rows).item() * len(rows) for rows in batches)
    return total / sum(map(len, batches))


@contextmanager
def trainers(jobs: int) -> Iterator[Train]:
    """Trains in processes of one thread, the longest runs first."""
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:

        def train_all(runs: Iterable[Run]) -> dict[Run, list[float]]:
            ordered = sorted(runs, key=lambda run: -run.steps)
            return dict(zip(ordered, pool.map(train, ordered, chunksize=1), strict=True))

        yield train_all


def final_losses(train_all: Train, runs: Sequence[Run]) -> dict[Run, list[float]]:
    """For each run, its last validation loss with each seed."""
    curves = train_all(replace(run, seed=seed) for run in runs for seed in SEEDS)
    return {run: [curves[replace(run, seed=seed)][-1] for seed in SEEDS] for run in runs}


def gap(losses: Sequence[float], baseline: Sequence[float]) -> str:
    """The mean over the baseline's, and the range of that ratio over the seeds."""
    gaps = [a / b - 1 for a, b in zip(losses, baseline, strict=True)]
    spread = f" ({min(gaps):+.2%} to {max(gaps):+.2%})" if len(gaps) > 1 else ""
    return f"{sum(losses) / sum(baseline) - 1:+.2%}{spread}"


def mean(losses: Sequence[float]) -> str:
    return f"{statistics.mean(losses):.4f}"


def rules(train_all: Train, steps: int) -> None:
    """Each rule with 8-bit state, beside itself with 32."""
    wide = [Run(name, steps) for name in SECTIONS if name != "AdamW"]
    wide.append(Run("NorMuon", steps, lr=HIGH_RATE))
    pairs = {run: replace(run, bits=(8, 32)) for run in wide}
    losses = final_losses(train_all, [*pairs, *pairs.values()])
    rows = [
        [a.optimizer, a.recipe()["optimizer"]["lr"], mean(losses[a]), gap(losses[b], losses[a])]
        for a, b in pairs.items()
    ]
    table(["Optimizer", "Rate", "Loss at 32 bits", "At 8 bits, over that"], rows)


def spikes(train_all: Train, steps: int) -> None:
    """AdamW with bad batches planted, under each guard against spikes."""
    clean = [Run("AdamW", steps, guard=guard) for guard in GUARDS]
    pairs = {replace(run, bad_batches=True): run for run in clean}
    losses, clipped = final_losses(train_all, [*pairs, *clean]), next(iter(pairs))
    rows = [
        [bad.guard, mean(losses[bad]), gap(losses[bad], losses[clipped]), mean(losses[good])]
        for bad, good in pairs.items()
    ]
    over = "Over a global clip's"
    table(["Guard", "Loss with bad batches", over, "Loss without them"], rows)


STUDIES = {study.__name__: study for study in (rules, spikes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    with trainers(options.jobs) as train_all:
        for name in options.only:
            STUDIES[name](train_all, options.steps)


if __name__ == "__main__":
    main()
