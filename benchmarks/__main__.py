"""Runs benchmarks in turn, and gathers their tables and a plot of their speed ratios."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

NAMES = (
    "update",
    "host",
    "many",
    "monitoring",
    "family",
    "scale",
    "sharded",
    "replicas",
    "accumulation",
    "owners",
    "memory",
    "data",
    "loader",
    "instructions",
    "checkpoints",
    "pause",
    "trainer",
    "ranks",
    "signals",
    "buckets",
    "kills",
    "drift",
    "quality",
    "finetune",
)
_RATIO_AND_TARGET = re.compile(r"^\| ([^|]+) \|.* ([\d.]+)x \| ([\d.]+)x \|$", re.MULTILINE)


def ratios(outputs: dict[str, str]) -> Iterator[tuple[str, float, float]]:
    for name, output in outputs.items():
        for label, ratio, target in _RATIO_AND_TARGET.findall(output):
            yield f"{name}: {label}", float(ratio), float(target)


def plot(rows: list[tuple[str, float, float]], path: Path) -> None:
    labels, measured, targets = zip(*reversed(rows), strict=True)
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if m >= t else "tab:red" for m, t in zip(measured, targets, strict=True)]
    axes.barh(labels, measured, color=colours)
    axes.scatter(targets, labels, marker="|", color="black", s=200, label="target")
    axes.set(xscale="log", xlim=(0.5, None), xlabel="stepwell's speed over its peer's")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    options, outputs = parser.parse_args(), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or NAMES:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        outputs[name] = f"## {name}\n\n{subprocess.check_output(command, text=True)}"
        print(outputs[name], flush=True)
        (options.out / "tables.md").write_text("\n".join(outputs.values()))
    if rows := list(ratios(outputs)):
        plot(rows, options.out / "speed.png")


main()
