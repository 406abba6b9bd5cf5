"""Clipping and one AdamW update beside torch's ways, with each width of vector that there is."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import stepwell
from benchmarks.harness import (
    Shape,
    Timing,
    fused,
    llama_shapes,
    master_copies,
    parameters,
    side_by_side,
    table,
    timing_options,
)

# The norm reads the gradient. The update reads it again, and reads and writes all the rest.
BF16_TRAFFIC = 2 + 2 + 2 * (2 + 2 + 4 + 4)

SMALL: list[Shape] = [(1024, 1024)]
CASES = {
    "fp32": (torch.float32, 32, 32),
    "bf16": (torch.bfloat16, 32, 32),
    "bf16 at 8/24": (torch.bfloat16, 8, 24),
}
IN_A_ROW = 20
"""Steps of the small case in one turn, so that its tensors stay in the cache."""


def ours(shapes: list[Shape], case: str) -> Callable[[], None]:
    dtype, state_bits, master_bits = CASES[case]
    params = parameters(shapes, dtype)
    return stepwell.AdamW(
        params, max_grad_norm=1.0, state_bits=state_bits, master_bits=master_bits
    ).step


def beside_fused(rounds: int) -> tuple[list[list[str]], list[str]]:
    """The rows of the first table for this process's vectors, and its row of memory rates."""
    vectors, shapes, rows = torch.backends.cpu.get_cpu_capability(), llama_shapes(), []

    def add(case: str, mine: Timing, theirs: Timing) -> None:
        speed = f"{theirs.median / mine.median:.2f}x"
        rows.append([f"{case}, {vectors}", str(mine), str(theirs), speed])

    source, target = torch.ones(2**27), torch.ones(2**27)
    ways = {"torch": fused(shapes), "copy": lambda: target.copy_(source), "rewrite": source.neg_}
    times = side_by_side({case: ours(shapes, case) for case in CASES} | ways, rounds)
    for case in CASES:
        add(f"52M in {case}", times[case], times["torch"])
    memory = 2 * source.nbytes / min(times["copy"].median, times["rewrite"].median)
    step = BF16_TRAFFIC * sum(torch.Size(shape).numel() for shape in shapes) / times["bf16"].median

    torch.set_num_threads(1)
    for case in ("fp32", "bf16"):
        steps = {"ours": ours(SMALL, case), "torch": fused(SMALL)}
        turns = {name: lambda s=s: [s() for _ in range(IN_A_ROW)] for name, s in steps.items()}
        pair = side_by_side(turns, 2 * rounds).values()
        add(f"1M in {case}", *(Timing([s / IN_A_ROW for s in each.seconds]) for each in pair))
    return rows, [vectors, f"{step / 1e9:.0f}", f"{memory / 1e9:.0f}", f"{step / memory:.0%}"]


def first_step(case: str) -> float:
    step, start = ours(SMALL, case), time.perf_counter()
    step()
    return time.perf_counter() - start


def in_a_new_process(call: str, **environment: str) -> object:
    code = f"import json; from benchmarks.update import *; print(json.dumps({call}))"
    environment = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles too
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def first_steps(case: str) -> list[str]:
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            call = f"first_step({case!r})"
            pairs.append([in_a_new_process(call, XDG_CACHE_HOME=cache) for _ in range(2)])
    first, second = map(statistics.median, zip(*pairs, strict=True))
    return [case, f"{first * 1e3:.0f}", f"{second * 1e3:.0f}", f"{second / first:.2f}x"]


def beside_master_copies(rounds: int) -> list[list[object]]:
    shapes = llama_shapes()
    peers = {
        "Default AdamW": (None, False),
        "Fused AdamW": (True, False),
        "Fused AdamW, keeping its fp32 gradients": (True, True),
    }
    ways = {
        name: master_copies(parameters(shapes, torch.bfloat16), *how) for name, how in peers.items()
    }
    mine, *others = side_by_side({"ours": ours(shapes, "bf16")} | ways, rounds).values()
    return [
        [name, mine, theirs, f"{theirs.median / mine.median:.1f}x"]
        for name, theirs in zip(peers, others, strict=True)
    ]


def main() -> None:
    options = timing_options(__doc__, rounds=40)
    native = torch.backends.cpu.get_cpu_capability()
    limits = [{}, {"ATEN_CPU_CAPABILITY": "avx2"}] if native == "AVX512" else [{}]
    call = f"torch.set_num_threads({options.threads}) or beside_fused({options.rounds})"
    rows, rates = zip(*(in_a_new_process(call, **limit) for limit in limits), strict=True)
    table(["Case", "ms", "torch's ms", "Speed"], [row for some in rows for row in some])
    table(["Vectors", "The 52M bf16 step, GB/s", "The memory, GB/s", "Share"], rates)
    table(
        ["bf16 with fp32 master copies and", "stepwell's ms", "Their ms", "Speed"],
        beside_master_copies(options.rounds // 2),
    )
    table(
        ["A first step, 1M in", "ms, with an empty cache", "ms, in the next process", "Ratio"],
        map(first_steps, ("bf16", "bf16 at 8/24")),
    )


if __name__ == "__main__":
    main()
