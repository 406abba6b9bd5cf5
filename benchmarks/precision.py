"""Validation loss of a small language model under AdamW at each precision, beside torch's."""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, table
from benchmarks.quality import BASELINE, COPIES, SEEDS, Run, gap, mean, trainers

BITS = {"8/24": (8, 24), "4/16": (4, 16)}
WAYS = [BASELINE, *BITS, COPIES]
EVALUATIONS = 10


def run_of(way: str, beta2: float, seed: int, steps: int) -> Run:
    optimizer, bits = "AdamW" if way in BITS else way, BITS.get(way, (32, 32))
    return Run(optimizer, steps, seed, beta2=beta2, bits=bits, evaluations=EVALUATIONS)


def plot(panels: dict[str, tuple[int, dict[str, list[float]]]], path: Path) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--long-steps", type=int, default=4000, help="0 leaves the long run out")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    settings = [(beta2, SEEDS, options.steps) for beta2 in (0.95, 0.999)]
    settings += [(0.999, range(1), options.long_steps)] if options.long_steps else []
    with trainers(options.jobs) as train_all:
        results = train_all(
            run_of(way, beta2, seed, steps)
            for beta2, seeds, steps in settings
            for way in WAYS
            for seed in seeds
        )
    rows, panels = [], {}
    for beta2, seeds, steps in settings:
        curves = {w: [results[run_of(w, beta2, seed, steps)] for seed in seeds] for w in WAYS}
        means = {w: list(map(statistics.mean, zip(*curves[w], strict=True))) for w in WAYS}
        panels[f"beta2 {beta2}, {len(seeds)} seed{'s' * (len(seeds) > 1)}"] = steps, means
        baseline, *ends = ([curve[-1] for curve in curves[way]] for way in WAYS)
        rows.append([beta2, steps, len(seeds), mean(baseline), *(gap(e, baseline) for e in ends)])
    table(["beta2", "Updates", "Seeds", *WAYS], rows)
    RESULTS.mkdir(parents=True, exist_ok=True)
    plot(panels, RESULTS / "precision.png")


if __name__ == "__main__":
    main()
