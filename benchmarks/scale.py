"""AdamW with clipping at the edges: beside DeepSpeed, on tiny tensors, and at 500M."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import stepwell
from benchmarks.harness import (
    Shape,
    clip_then_step,
    fused,
    llama_shapes,
    parameters,
    side_by_side,
    table,
    timing_options,
)

LORA: list[Shape] = [(8, 1024), (1024, 8)] * 1000
LARGE = llama_shapes(layers=16, hidden=1536, mlp=4224, vocabulary=26_000)


def ours(shapes: list[Shape], dtype: torch.dtype = torch.float32) -> Callable[[], None]:
    return stepwell.AdamW(parameters(shapes, dtype), max_grad_norm=1.0).step


def deepspeeds() -> Callable[[], None]:
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # it compiles with ninja
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return clip_then_step(
        DeepSpeedCPUAdam(parameters(llama_shapes(), torch.float32), weight_decay=0.01)
    )


def denormal() -> Callable[[], None]:
    """Gradients so small that the second moment is fed denormals at every step."""
    optimizer = stepwell.AdamW(
        params := parameters(llama_shapes(), torch.float32), max_grad_norm=1.0
    )
    for param in params:
        param.grad.mul_(1e-17)
    optimizer.step()
    for state in optimizer.state.values():
        state["exp_avg"].fill_(1e-40), state["exp_avg_sq"].fill_(1e-40)
    return optimizer.step


def main() -> None:
    rounds, usual, rows = timing_options(__doc__, rounds=30).rounds, llama_shapes(), []
    sizes = [sum(torch.Size(shape).numel() for shape in shapes) for shapes in (usual, LARGE)]
    contests = [
        ("fp32", lambda: ours(usual), "DeepSpeedCPUAdam", deepspeeds, 1),
        ("2,000 of 8,192", lambda: ours(LORA), "fused AdamW", lambda: fused(LORA), 1),
        (
            f"{sizes[1] / 1e6:.0f}M in bf16, by parameter",
            lambda: ours(LARGE, torch.bfloat16),
            *("stepwell, 52M", lambda: ours(usual, torch.bfloat16), sizes[1] / sizes[0]),
        ),
        ("Denormal moments", denormal, "stepwell, normal ones", lambda: ours(usual), 1),
    ]
    for name, build, peer, build_peer, work in contests:
        mine, theirs = side_by_side({"ours": build(), "peer": build_peer()}, rounds).values()
        rows.append([name, mine, peer, theirs, f"{work * theirs.median / mine.median:.2f}x"])
    table(["Case", "ms", "Peer", "Its ms", "Speed"], rows)


if __name__ == "__main__":
    main()
