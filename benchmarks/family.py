"""Clipping and one update of each optimizer, beside its original, on the same fp32 tensors."""

import argparse
import os
from collections.abc import Callable

import torch
from torch import Tensor

import stepwell
from benchmarks.harness import (
    clip_then_step,
    llama_shapes,
    parameters,
    side_by_side,
    table,
)

Build = Callable[[list[Tensor]], torch.optim.Optimizer]


def contests() -> list[tuple[str, Build, str, Build]]:
    """Our optimizer and its peer, each after its name."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks for kernels on the Hub as it loads
    import apollo_torch
    import bitsandbytes
    import came_pytorch
    import optimi
    import prodigyopt
    import pytorch_optimizer
    import schedulefree
    import transformers.optimization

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

    def apollos(name: str, **keys: object) -> tuple[str, Build, str, Build]:
        pair = ours(stepwell.Apollo), peer(apollo_torch.APOLLOAdamW)
        return name, apollo(pair[0], **keys), "apollo-torch", apollo(pair[1], **keys)

    def hidden_layers(build: Build) -> Build:
        """All that torch's Muon is meant for: the matrices, without the embedding."""
        return lambda params: build(
            [{"params": [p for p in params[1:] if p.dim() == 2], "use_muon": True}]
        )

    def schedule_free(params: list[Tensor]) -> torch.optim.Optimizer:
        optimizer = peer(schedulefree.AdamWScheduleFree)(params)
        optimizer.train()
        return optimizer

    def then_lerp(params: list[Tensor]) -> torch.optim.Optimizer:
        optimizer, averages = ours(stepwell.AdamW)(params), [p.detach().clone() for p in params]
        weights = [param.detach() for param in params]
        optimizer.register_step_post_hook(lambda *_: torch._foreach_lerp_(averages, weights, 1e-3))
        return optimizer

    bnb, fixed = bitsandbytes.optim, {"relative_step": False, "scale_parameter": False}
    return [
        ("AdamW, 8-bit", ours(stepwell.AdamW, state_bits=8), "bitsandbytes", peer(bnb.AdamW8bit)),
        ("Lion, 8-bit", ours(stepwell.Lion, state_bits=8), "bitsandbytes", peer(bnb.Lion8bit)),
        (
            "StableAdamW",
            ours(stepwell.StableAdamW),
            "optimi",
            peer(optimi.StableAdamW, triton=False),
        ),
        ("CAME", ours(stepwell.CAME), "came-pytorch", peer(came_pytorch.CAME)),
        apollos("Apollo, rank 256", rank=256, scale_type="channel", scale=1),
        apollos("APOLLO-Mini", rank=1, scale_type="tensor", scale=128),
        ("Prodigy", ours(stepwell.Prodigy), "prodigyopt", peer(prodigyopt.Prodigy)),
        (
            "Adafactor",
            ours(stepwell.Adafactor, **fixed),
            "transformers",
            peer(transformers.optimization.Adafactor, **fixed),
        ),
        ("AdEMAMix", ours(stepwell.AdEMAMix), "bitsandbytes", peer(bnb.AdEMAMix)),
        ("Schedule-free", ours(stepwell.ScheduleFreeAdamW), "schedulefree", schedule_free),
        (
            "AdamW with `ema_decay`",
            ours(stepwell.AdamW, ema_decay=0.999),
            "stepwell, then `_foreach_lerp_`",
            then_lerp,
        ),
        (
            "Muon",
            hidden_layers(ours(stepwell.Muon)),
            "torch",
            hidden_layers(peer(torch.optim.Muon)),
        ),
        (
            "NorMuon",
            hidden_layers(ours(stepwell.NorMuon)),
            "pytorch-optimizer",
            hidden_layers(peer(pytorch_optimizer.NorMuon)),
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the rows to measure")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    shapes, rows, every = llama_shapes(options.layers), [], contests()
    if unknown := set(options.only or ()) - {name for name, *_ in every}:
        parser.error(f"no row is called {min(unknown)!r}")
    for name, ours, peer_name, peer in every:
        if options.only and name not in options.only:
            continue
        rival = peer(parameters(shapes, torch.float32))
        ways = {
            "ours": ours(parameters(shapes, torch.float32)).step,
            "peer": rival.step if isinstance(rival, stepwell.Optimizer) else clip_then_step(rival),
        }
        # Without bf16 instructions, one step of a peer's Muon can take minutes.
        rounds = min(options.rounds, 3) if name.endswith("Muon") else options.rounds
        mine, theirs = side_by_side(ways, rounds).values()
        rows.append([name, mine, peer_name, theirs, f"{theirs.median / mine.median:.1f}x"])
    table(["Optimizer", "ms", "Peer", "Its ms", "Speed"], rows)
    if options.only:
        return

    ways = {
        f"{state}/{master}": stepwell.AdamW(
            parameters(shapes, torch.bfloat16),
            max_grad_norm=1.0,
            state_bits=state,
            master_bits=master,
        ).step
        for state, master in [(32, 32), (16, 32), (8, 24), (4, 16)]
    }
    table(
        ["AdamW on bf16 weights, state/master bits", "ms"],
        side_by_side(ways, options.rounds).items(),
    )


if __name__ == "__main__":
    main()
