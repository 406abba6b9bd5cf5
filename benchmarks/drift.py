"""How far low-bit AdamW moves weights over a long run, beside fp64, and which moment is the cause.

Gradients are normal with a mean of 0.1 and a deviation of 1, and do not depend on the weights.
"""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import stepwell
from benchmarks.harness import table
from stepwell.optim.adam import AdamWRule

SIDE, BLOCK = 64, 32
OUTLIERS = 1, 1e2, 1e3, 1e4


@dataclass(frozen=True)
class PartlyPackedRule(AdamWRule):
    whole: str = ""
    """The moment that keeps 32 bits."""

    def state(self) -> Mapping[str, stepwell.State]:
        states = super().state().items()
        return {n: replace(s, min_bits=32) if n == self.whole else s for n, s in states}


class PartlyPacked(stepwell.Optimizer):
    rule = PartlyPackedRule


def distances(steps: int, dtype: torch.dtype, **options: object) -> Tensor:
    """For each size of outlier, one in every block, the mean move of the other weights."""
    weight = nn.Parameter(torch.zeros(len(OUTLIERS), SIDE * SIDE // BLOCK, BLOCK, dtype=dtype))
    optimizer, sizes = PartlyPacked([weight], weight_decay=0, **options), torch.ones_like(weight)
    sizes[..., 0] = torch.tensor(OUTLIERS)[:, None]
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        weight.grad = (0.1 + torch.randn(weight.shape[1:], generator=generator)) * sizes
        optimizer.step()
    return weight.detach()[..., 1:].double().mean((1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps, rows = parser.parse_args().steps, []
    torch.set_num_threads(1)
    ways = {
        "8 bits": {"state_bits": 8},
        "4 bits": {"state_bits": 4},
        "4 bits, first moment only": {"state_bits": 4, "whole": "exp_avg_sq"},
        "4 bits, second moment only": {"state_bits": 4, "whole": "exp_avg"},
    }
    for beta2, names in ((0.999, list(ways)), (0.95, ["4 bits"])):
        exact = distances(steps, torch.float64, betas=(0.9, beta2))
        for name in names:
            ratios = distances(steps, torch.float32, betas=(0.9, beta2), **ways[name]) / exact
            rows.append([name, beta2, *(f"{ratio:.3f}" for ratio in ratios)])
    table(
        ["State", "beta2", "No outlier", *(f"One of {size:,.0f}x" for size in OUTLIERS[1:])], rows
    )


if __name__ == "__main__":
    main()
