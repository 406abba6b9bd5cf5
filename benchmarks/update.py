"""Clipping and one AdamW update on a 52M-parameter Llama's tensors, beside torch's ways."""

import subprocess
import sys

import torch

import stepwell
from benchmarks.harness import (
    clip_then_step,
    llama_shapes,
    machine,
    master_copies,
    parameters,
    side_by_side,
    table,
    timing_options,
)

# The norm reads the gradient. The update reads it again, and reads and writes all the rest.
BF16_TRAFFIC = 2 + 2 + 2 * (2 + 2 + 4 + 4)

FIRST_STEP = """
import time, torch, stepwell
from benchmarks.harness import clip_then_step, timing_options, llama_shapes, parameters
optimizer = stepwell.AdamW(parameters(llama_shapes(), torch.bfloat16), max_grad_norm=1.0)
start = time.perf_counter()
optimizer.step()
print(time.perf_counter() - start)
"""


def main() -> None:
    options = timing_options(__doc__, rounds=40)
    first_step = float(subprocess.check_output([sys.executable, "-c", FIRST_STEP]))

    shapes = llama_shapes()
    count = sum(torch.Size(shape).numel() for shape in shapes)
    bf16, fp32 = (lambda d=d: parameters(shapes, d) for d in (torch.bfloat16, torch.float32))
    ours = stepwell.AdamW(bf16(), max_grad_norm=1.0)
    source, target = torch.ones(2**27), torch.ones(2**27)
    times = side_by_side(
        {
            "bf16: stepwell": ours.step,
            "bf16: master copies, default AdamW": master_copies(bf16(), None),
            "bf16: master copies, fused AdamW": master_copies(bf16(), True),
            "bf16: the same, fp32 gradients reused": master_copies(bf16(), True, reuse=True),
            "fp32: stepwell": stepwell.AdamW(fp32(), max_grad_norm=1.0).step,
            "fp32: clip_grad_norm_, fused AdamW": clip_then_step(
                torch.optim.AdamW(fp32(), fused=True)
            ),
            "memory: copy 512 MiB": lambda: target.copy_(source),
            "memory: rewrite 512 MiB in place": source.neg_,
        },
        options.rounds,
    )
    ours16, default, fused, reused, ours32, fused32, copy, in_place = (
        t.median for t in times.values()
    )
    memory_rate = 2 * source.nbytes / min(copy, in_place)
    state = sum(tensor.nbytes for state in ours.state.values() for tensor in state.values())

    print(machine("torch", "numba"))
    print(f"{len(shapes)} tensors, {count:,} parameters, {options.rounds} rounds\n")
    table(["Way", "ms, median (quartiles)"], times.items())
    table(
        ["Figure", "Measured", "Target"],
        [
            ["bf16, over master copies and default AdamW", f"{default / ours16:.2f}x", "5x"],
            ["bf16, over master copies and fused AdamW", f"{fused / ours16:.2f}x", "2.5x"],
            ["bf16, over the same with gradients reused", f"{reused / ours16:.2f}x", "2.5x"],
            [
                f"bf16, share of the faster memory rate ({memory_rate / 1e9:.0f} GB/s)",
                f"{BF16_TRAFFIC * count / ours16 / memory_rate:.0%}",
                "80%",
            ],
            ["fp32, over clip_grad_norm_ and fused AdamW", f"{fused32 / ours32:.2f}x", "1.4x"],
            ["State per bf16 parameter", f"{state / count:.2f} bytes", "10"],
            ["First step of a new process", f"{first_step:.1f} s", "5 s"],
        ],
    )


if __name__ == "__main__":
    main()
