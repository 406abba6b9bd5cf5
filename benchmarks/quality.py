"""Validation loss of a small language model under each optimizer and precision.

Runs of one seed share their initial weights and their batches, so only the optimizer differs.
"""

import argparse
import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import stepwell
from benchmarks.harness import machine, table
from benchmarks.language import LENGTH, WIDTH, Model, corpus, loss_of

BASELINE, PLAIN = "fp32 (torch)", "plain bf16 (torch)"
BITS = {"8/24": (8, 24), "4/16": (4, 16)}
TARGETS = {"8/24": "0.5%", "4/16": "1%"}
WAYS = [BASELINE, *BITS, PLAIN]
BATCH, PEAK_RATE, EVALUATIONS = 16, 2e-3, 10
SEEDS, TUNING_SEED, RATES = range(3), 3, (2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)
BAD_EVERY = 40
TUNED_MUON_RATE = 1.6e-2
"""The best of `RATES` in the `muon` study."""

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
    "Release, adaptive_clip=1.05": {"gradient_release": True, "adaptive_clip": 1.05},
    "Release, no clip": {"gradient_release": True},
}


@dataclass(frozen=True)
class Run:
    optimizer: str
    """One of `SECTIONS`, or `BASELINE` or `PLAIN` for torch's AdamW."""
    steps: int
    seed: int = 0
    lr: float = PEAK_RATE
    beta2: float = 0.95
    """AdamW's. The other rules keep their defaults."""
    bits: tuple[int, int] = (32, 32)
    experts: bool = False
    guard: str = "A global clip"
    bad_batches: bool = False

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
            groups.append({"match": "*router*", "use_muon": False, "optional": True})
        return {
            "optimizer": section,
            "groups": groups,
            "schedule": {**schedule, "total_steps": self.steps, "warmup_ratio": 0.05},
            "clip": {"norm": None if "gradient_release" in own else 1},
        }


Train = Callable[[Iterable[Run]], dict[Run, list[float]]]


def train(run: Run) -> list[float]:
    """The validation loss after each tenth of the run."""
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    dtype = torch.float32 if run.optimizer == BASELINE else torch.bfloat16
    model, recipe, optimizer = Model(run.experts).bfloat16().to(dtype), run.recipe(), None
    if run.optimizer in (BASELINE, PLAIN):
        matrices, rest = (
            [p for p in model.parameters() if (p.dim() > 1) == m] for m in (True, False)
        )
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, run.lr, (0.9, run.beta2), weight_decay=0.1)
    with warnings.catch_warnings(action="ignore", category=stepwell.StepwellWarning):  # plain bf16
        stepper = stepwell.Stepper(model, recipe, optimizer=optimizer)

    training, losses = corpus()[0].unfold(0, LENGTH + 1, 1), []
    for step in range(1, run.steps + 1):
        rows = training[torch.randint(len(training), (BATCH,))]
        if run.bad_batches and step % BAD_EVERY == BAD_EVERY // 2:
            rows = torch.full_like(rows, 128 + step % 127)  # a byte that the text hardly has
        stepper.backward(loss_of(model, rows))
        stepper.step()
        if step % (run.steps // EVALUATIONS) == 0:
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


def plot(panels: dict[str, tuple[int, dict[str, list[float]]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(panels), 3.2), layout="constrained")
    for axes, (title, (steps, curves)) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        at = [steps * (index + 1) // EVALUATIONS for index in range(EVALUATIONS)]
        axes.axhline(0, color="grey", linewidth=0.8)
        for way in WAYS[1:]:
            pairs = zip(curves[way], curves[BASELINE], strict=True)
            axes.plot(at, [100 * (ours / base - 1) for ours, base in pairs], ".-", label=way)
        axes.set(title=title, xlabel="update")
    figure.axes[0].set_ylabel("validation loss over fp32 AdamW's, %")
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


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


def precision(train_all: Train, options: argparse.Namespace) -> None:
    """AdamW at each precision, beside torch's."""

    def run_of(way: str, beta2: float, seed: int, steps: int) -> Run:
        optimizer = "AdamW" if way in BITS else way
        return Run(optimizer, steps, seed, beta2=beta2, bits=BITS.get(way, (32, 32)))

    settings = [(beta2, SEEDS, options.steps) for beta2 in (0.95, 0.999)]
    settings += [(0.999, range(1), options.long_steps)] if options.long_steps else []
    results = train_all(
        run_of(w, b, seed, steps) for b, seeds, steps in settings for w in WAYS for seed in seeds
    )
    rows, panels = [], {}
    for beta2, seeds, steps in settings:
        curves = {w: [results[run_of(w, beta2, seed, steps)] for seed in seeds] for w in WAYS}
        means = {w: list(map(statistics.mean, zip(*curves[w], strict=True))) for w in WAYS}
        panels[f"beta2 {beta2}, {len(seeds)} seed{'s' * (len(seeds) > 1)}"] = steps, means
        baseline, *ends = ([curve[-1] for curve in curves[way]] for way in WAYS)
        rows.append([beta2, steps, len(seeds), mean(baseline), *(gap(e, baseline) for e in ends)])
    names = [f"{way} (target {TARGETS[way]})" if way in TARGETS else way for way in WAYS]
    table(["beta2", "Updates", "Seeds", *names], rows)
    plot(panels, options.plot)


def muon(train_all: Train, options: argparse.Namespace) -> None:
    """Muon and NorMuon beside AdamW, each at the rate that was best with another seed."""
    names = "AdamW", "Muon", "NorMuon"
    runs = [Run(name, options.short_steps, experts=moe) for moe in (False, True) for name in names]
    trials = {run: [replace(run, seed=TUNING_SEED, lr=lr) for lr in RATES] for run in runs}
    curves = train_all(trial for each in trials.values() for trial in each)
    best = [min(each, key=lambda trial: curves[trial][-1]) for each in trials.values()]
    losses, rows = final_losses(train_all, best), []
    for run in best:
        adamw = next(each for each in best if each.experts == run.experts)
        rate = f"{run.lr:g}" + ", the grid's edge" * (run.lr in (RATES[0], RATES[-1]))
        over = "" if run is adamw else gap(losses[run], losses[adamw])
        model = "Experts" if run.experts else "Dense"
        rows.append([model, run.optimizer, rate, mean(losses[run]), over])
    table(["Model", "Optimizer", "Rate", "Loss", "Over AdamW's"], rows)


def rules(train_all: Train, options: argparse.Namespace) -> None:
    """Each rule with 8-bit state, beside itself with 32."""
    wide = [Run(name, options.short_steps) for name in SECTIONS if name != "AdamW"]
    wide += [Run(name, options.short_steps, lr=TUNED_MUON_RATE) for name in ("Muon", "NorMuon")]
    pairs = {run: replace(run, bits=(8, 32)) for run in wide}
    losses = final_losses(train_all, [*pairs, *pairs.values()])
    rows = [
        [a.optimizer, a.recipe()["optimizer"]["lr"], mean(losses[a]), gap(losses[b], losses[a])]
        for a, b in pairs.items()
    ]
    table(["Optimizer", "Rate", "Loss at 32 bits", "At 8 bits (target 0.5%)"], rows)


def spikes(train_all: Train, options: argparse.Namespace) -> None:
    """AdamW with bad batches planted, under each guard against spikes."""
    clean = [Run("AdamW", options.short_steps, guard=guard) for guard in GUARDS]
    pairs = {replace(run, bad_batches=True): run for run in clean}
    losses, clipped = final_losses(train_all, [*pairs, *clean]), next(iter(pairs))
    rows = [
        [bad.guard, mean(losses[bad]), gap(losses[bad], losses[clipped]), mean(losses[good])]
        for bad, good in pairs.items()
    ]
    over = "Over a global clip's (target 1% with adaptive_clip)"
    table(["Guard", "Loss", over, "Loss without bad batches"], rows)


STUDIES = {study.__name__: study for study in (precision, muon, rules, spikes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--steps", type=int, default=800, help="for the precision study")
    parser.add_argument("--short-steps", type=int, default=400, help="for the other studies")
    parser.add_argument("--long-steps", type=int, default=4000, help="0 leaves the long run out")
    parser.add_argument("--jobs", "--processes", type=int, default=2, help="runs at once")
    parser.add_argument("--plot", type=Path, default=Path("docs/precision.png"))
    options = parser.parse_args()
    dense, experts = (sum(map(torch.numel, Model(moe).parameters())) for moe in (False, True))
    print(machine("torch"))
    print(f"{dense:,} parameters, or {experts:,} with experts")
    print(f"{len(corpus()[0]):,} bytes of text, {len(corpus()[1]):,} held out\n")
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:

        def train_all(runs: Iterable[Run]) -> dict[Run, list[float]]:
            listed = list(runs)
            return dict(zip(listed, pool.map(train, listed, chunksize=1), strict=True))

        for name in options.only:
            STUDIES[name](train_all, options)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
