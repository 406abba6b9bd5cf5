"""How far low-bit AdamW moves weights over a long run, as a share of the distance in fp64.

Gradients do not depend on the weights. Unless a row says otherwise, they are normal with a mean of
0.1 and a deviation of 1. An outlier is one element in every block of 32 whose gradients are larger.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import stepwell
from benchmarks.harness import table

BLOCKS, BLOCK = 128, 32
OUTLIERS = 1, 1e2, 1e3, 1e4
BETA2S = 0.95, 0.98, 0.99, 0.999, 0.9999
BITS = 8, 4


def normal() -> Tensor:
    return 0.1 + torch.randn(BLOCKS, BLOCK)


GRADIENTS: dict[str, Callable[[], Tensor]] = {
    "Normal": normal,
    "Heavy-tailed: times a log-normal": lambda: normal() * torch.randn(BLOCKS, BLOCK).exp(),
    "Sparse: 1% of steps": lambda: normal() * (torch.rand(BLOCKS, BLOCK) < 0.01),
    "Constant": lambda: torch.linspace(0.5, 1.5, BLOCKS * BLOCK).view(BLOCK, BLOCKS).T,
}


def shares(steps: int, beta2: float, draw: Callable[[], Tensor]) -> list[Tensor]:
    """For each of `BITS` and each size of outlier, the mean move of the other weights."""
    sizes = torch.ones(len(OUTLIERS), BLOCKS, BLOCK)
    sizes[..., 0] = torch.tensor(OUTLIERS)[:, None]
    options = {"betas": (0.9, beta2), "weight_decay": 0}
    exact = nn.Parameter(torch.zeros_like(sizes, dtype=torch.float64))
    weights = [nn.Parameter(torch.zeros_like(sizes)) for _ in BITS]
    groups = [{"params": [w], "state_bits": bits} for w, bits in zip(weights, BITS, strict=True)]
    ours, reference = stepwell.AdamW(groups, **options), torch.optim.AdamW([exact], **options)
    torch.manual_seed(0)
    for _ in range(steps):
        grad = draw() * sizes
        for weight in (exact, *weights):
            weight.grad = grad.to(weight.dtype)
        ours.step()
        reference.step()
    wanted, *moves = (w.detach()[..., 1:].double().mean((1, 2)) for w in (exact, *weights))
    return [move / wanted for move in moves]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps, rows = parser.parse_args().steps, []
    torch.set_num_threads(1)
    for name, draw in GRADIENTS.items():
        for beta2 in BETA2S if draw is normal else (0.999,):
            for bits, ratios in zip(BITS, shares(steps, beta2, draw), strict=True):
                rows.append([bits, name, beta2, *(f"{ratio:.3f}" for ratio in ratios)])
    outliers = (f"One of {size:,.0f}x" for size in OUTLIERS[1:])
    rows.sort(key=lambda row: row[0])
    table(["`state_bits`", "Gradients", "beta2", "No outlier", *outliers], rows)


if __name__ == "__main__":
    main()
