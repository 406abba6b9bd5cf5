"""Steps whose time is the host's: small tensors, experts, a whole loop, and gradient release."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import stepwell
from benchmarks.harness import (
    clip_then_step,
    parameters,
    side_by_side,
    table,
    timing_options,
)

Step = Callable[[], object]
SMALL = [(64, 64), (64,)] * 5
EXPERTS = [(32, 64), (32, 64), (64, 32)] * 200


def ours(params: list[Tensor]) -> Step:
    return stepwell.AdamW(params, max_grad_norm=1.0).step


def fused(params: list[Tensor]) -> Step:
    return clip_then_step(torch.optim.AdamW(params, fused=True))


def with_gradients(build: Callable[[list[Tensor]], Step], shapes: list, missing: float) -> Step:
    """Before each step, gradients are attached afresh, and another share of them is left out."""
    params, generator = parameters(shapes, torch.float32), torch.Generator().manual_seed(0)
    step, grads = build(params), [param.grad for param in params]
    if not missing:
        return step
    draws = (torch.randperm(len(params), generator=generator).tolist() for _ in range(64))
    patterns = itertools.cycle(
        [
            [g if i >= missing * len(grads) else None for g, i in zip(grads, d, strict=True)]
            for d in draws
        ]
    )

    def routed() -> None:
        for param, grad in zip(params, next(patterns), strict=True):
            param.grad = grad
        step()

    for _ in range(8):  # until every expert has had a gradient, and so has its state
        routed()
    return routed


def mlp(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    blocks = ([nn.Linear(width, width), nn.Tanh()] for _ in range(layers))
    return nn.Sequential(*itertools.chain(*blocks))


def stepper_loop() -> Step:
    recipe = {
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "schedule": {"name": "cosine", "total_steps": 10**6},
        "clip": {"norm": 1.0},
    }
    stepper, batches = stepwell.Stepper(mlp(5, 64), recipe), [torch.randn(32, 64)]

    def step() -> None:
        for batch in stepper.accumulate(batches):
            stepper.backward(stepper.model(batch).square().mean())
        stepper.step()

    return step


def plain_loop() -> Step:
    model, batch = mlp(5, 64), torch.randn(32, 64)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    update = clip_then_step(optimizer)

    def step() -> None:
        model(batch).square().mean().backward()
        update()
        scheduler.step()
        optimizer.zero_grad()

    return step


def training(*, release: bool) -> Step:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(150)))
    for layer in model:  # or the gradients would vanish into denormals
        nn.init.orthogonal_(layer.weight)
    optimizer = stepwell.AdamW(model.parameters(), 1e-5, gradient_release=release)
    batch = torch.randn(16, 128)

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    rounds, rows = timing_options(__doc__, rounds=400).rounds, []
    small, experts = (
        [with_gradients(build, shapes, missing) for build in (ours, fused)]
        for shapes, missing in ((SMALL, 0), (EXPERTS, 0.2))
    )
    released, kept = training(release=True), training(release=False)
    contests = [
        ("Ten tensors of 64x64 and 64", *small, "Fused AdamW", 1),
        ("600 tensors of 2,048, another fifth idle at each step", *experts, "Fused AdamW", 4),
        ("A whole `Stepper` loop", stepper_loop(), plain_loop(), "A plain loop", 1),
        ("A whole loop with gradient release", released, kept, "stepwell without release", 4),
    ]
    for name, own, other, peer, fewer in contests:
        mine, theirs = side_by_side({"ours": own, "peer": other}, rounds // fewer).values()
        rows.append([name, mine, peer, theirs, f"{theirs.median / mine.median:.2f}x"])
    table(["Case", "ms", "Peer", "Its ms", "Speed"], rows)


if __name__ == "__main__":
    main()
