"""Clipping and one update of each optimizer, beside its original, on the same fp32 tensors."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

import stepwell
from benchmarks.harness import (
    clip_then_step,
    llama_shapes,
    machine,
    parameters,
    side_by_side,
    table,
    timing_options,
)

Build = Callable[[list[Tensor]], torch.optim.Optimizer]


def contests() -> list[tuple[str, Build, str, Build, str]]:
    """Our optimizer, its peer, and the target for the ratio of their times."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks for kernels on the Hub as it loads
    import apollo_torch
    import bitsandbytes
    import came_pytorch
    import optimi

    def ours(kind: Callable[..., torch.optim.Optimizer], **options: object) -> Build:
        return lambda params: kind(params, lr=1e-4, max_grad_norm=1.0, **options)

    def peer(kind: Callable[..., torch.optim.Optimizer], **options: object) -> Build:
        return lambda params: kind(params, lr=1e-4, **options)

    def apollo(build: Build, **keys: object) -> Build:
        keys = {"proj": "random", "update_proj_gap": 200, "proj_type": "std", **keys}
        return lambda params: build(
            [
                {"params": [p for p in params if p.dim() == 2], **keys},
                {"params": [p for p in params if p.dim() != 2]},
            ]
        )

    def apollos(name: str, **keys: object) -> tuple[str, Build, str, Build, str]:
        pair = ours(stepwell.Apollo), peer(apollo_torch.APOLLOAdamW)
        return name, apollo(pair[0], **keys), "apollo-torch", apollo(pair[1], **keys), "1.5x"

    bnb = bitsandbytes.optim
    return [
        (
            "AdamW, 8-bit",
            ours(stepwell.AdamW, state_bits=8),
            "bitsandbytes",
            peer(bnb.AdamW8bit),
            "10x",
        ),
        (
            "Lion, 8-bit",
            ours(stepwell.Lion, state_bits=8),
            "bitsandbytes",
            peer(bnb.Lion8bit),
            "8x",
        ),
        (
            "StableAdamW",
            ours(stepwell.StableAdamW),
            "optimi",
            peer(optimi.StableAdamW, triton=False),
            "3x",
        ),
        ("CAME", ours(stepwell.CAME), "came-pytorch", peer(came_pytorch.CAME), "3x"),
        apollos("Apollo, rank 256", rank=256, scale_type="channel", scale=1),
        apollos("APOLLO-Mini", rank=1, scale_type="tensor", scale=128),
    ]


def main() -> None:
    options, shapes = timing_options(__doc__, rounds=12), llama_shapes()
    rows = []
    for name, ours, peer_name, peer, target in contests():
        ways = {
            "ours": ours(parameters(shapes, torch.float32)).step,
            "peer": clip_then_step(peer(parameters(shapes, torch.float32))),
        }
        mine, theirs = side_by_side(ways, options.rounds).values()
        rows.append([name, mine, peer_name, theirs, f"{theirs.median / mine.median:.1f}x", target])
    print(machine("torch", "bitsandbytes", "torch-optimi", "came-pytorch", "apollo-torch"), "\n")
    table(["Optimizer", "ms", "Peer", "Its ms", "Ratio", "Target"], rows)

    ways = {
        f"{state}/{master}": stepwell.AdamW(
            parameters(shapes, torch.bfloat16),
            max_grad_norm=1.0,
            state_bits=state,
            master_bits=master,
        ).step
        for state, master in [(32, 32), (16, 32), (8, 24), (4, 16)]
    }
    table(["AdamW on bf16 weights", "ms"], side_by_side(ways, options.rounds).items())


if __name__ == "__main__":
    main()
