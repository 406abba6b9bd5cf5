"""Runs benchmarks in turn and saves their tables, or publishes the saved ones in the manual."""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, machine

PAGE = Path("docs/benchmarks.md")
TIMED = (
    *("update", "scale", "sharded", "host", "monitoring", "family", "owners", "replicas"),
    *("loader", "signals", "checkpoints", "pause", "ranks", "buckets", "trainer", "finetune"),
)
UNTIMED = "instructions", "memory", "accumulation", "drift", "data", "precision", "kills", "quality"
"""They run last, since other work on the machine does not change their figures."""
PACKAGES = (
    *("torch", "llvmlite", "triton", "transformers", "accelerate", "deepspeed", "torchdata"),
    *("bitsandbytes", "torch-optimi", "came-pytorch", "apollo-torch", "prodigyopt"),
    *("schedulefree", "pytorch-optimizer"),
)
_TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def result_of(name: str) -> Path:
    return RESULTS / f"{name}.md"


def run(name: str) -> bool:
    """Save the tables that it prints. Peers print their logs between them."""
    result_of(name).unlink(missing_ok=True)
    print(f"## {name}\n", flush=True)
    command, start = [sys.executable, "-m", f"benchmarks.{name}"], time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if passed := not done.returncode:
        result_of(name).write_text("\n".join(_TABLE.findall(done.stdout)))
    verb = "took" if passed else "FAILED after"
    print(f"{done.stdout}{name} {verb} {time.monotonic() - start:.0f} s\n", flush=True)
    return passed


def speeds(name: str) -> Iterator[tuple[str, float]]:
    """The rows of its tables that have a ratio in a column called Speed."""
    for block in result_of(name).read_text().split("\n\n"):
        rows = [line.strip("| ").split(" | ") for line in block.splitlines()]
        for row in rows[2:]:
            if speed := dict(zip(rows[0], row, strict=False)).get("Speed"):
                yield f"{name}: {row[0]}", float(speed.partition("x")[0])


def plot(rows: Sequence[tuple[str, float]], path: Path) -> None:
    labels, ratios = zip(*reversed(rows), strict=True)
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(rows)), ratios, tick_label=labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, None), xlabel="stepwell's speed over its peer's")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    figure.savefig(path, dpi=100)


def publish(names: Sequence[str]) -> None:
    """Put each saved result between `<!-- name -->` and `<!-- /name -->` in the page."""
    if missing := [name for name in names if not result_of(name).exists()]:
        sys.exit(f"{RESULTS} has no result of {', '.join(missing)}; run those first")
    page = PAGE.read_text()
    for name in names:
        opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
        if opening not in page or closing not in page:
            sys.exit(f"{PAGE} needs the lines {opening.strip()} and {closing.strip()}")
        result = result_of(name).read_text()
        page = f"{page.partition(opening)[0]}{opening}\n{result}\n{page[page.index(closing) :]}"
    PAGE.write_text(page)


def main() -> None:
    every = *TIMED, *UNTIMED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(every)}")
    parser.add_argument("--publish", action="store_true", help=f"run nothing, and fill in {PAGE}")
    options = parser.parse_args()
    if unknown := set(options.names) - set(every):
        parser.error(f"no benchmark is called {min(unknown)!r}; choose from {', '.join(every)}")
    names = options.names or every
    if options.publish:
        publish(["machine", *names])
        return
    RESULTS.mkdir(parents=True, exist_ok=True)
    result_of("machine").write_text(description := f"{machine(*PACKAGES)}.\n")
    print(description)
    failed = [name for name in names if not run(name)]
    if rows := [row for name in TIMED if result_of(name).exists() for row in speeds(name)]:
        plot(rows, RESULTS / "speed.png")
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
