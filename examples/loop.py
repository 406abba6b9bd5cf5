"""The loop that every engine runs. By itself: python examples/loop.py"""

from typing import Any

import torch
from torch import Tensor, nn

import stepwell

RECIPE = {
    "optimizer": {"name": "adamw", "lr": 3e-2, "state_bits": 8},
    "schedule": {"name": "cosine", "total_steps": 30, "warmup_steps": 3},
    "clip": {"norm": 1.0},
}


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))


def micro_batches(step: int, rank: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return [torch.randn(size, 8, generator=generator) for size in (24, 8)]


def train(model: nn.Module, rank: int = 0, **options: Any) -> None:
    stepper = stepwell.Stepper(model, RECIPE, **options)
    device = next(stepper.model.parameters()).device
    state = {"model": model, "stepper": stepper}
    with stepper, stepwell.Checkpoints("runs/example", state, every=10, keep=2) as checkpoints:
        checkpoints.resume()
        while not stepper.done:
            for batch in stepper.accumulate(micro_batches(stepper.step_count, rank), weight=len):
                inputs = batch.to(device)
                stepper.backward((stepper.model(inputs) - inputs[:, :1]).square().mean())
            report = stepper.step()
            if checkpoints.save_if_due(stepper.step_count) and rank == 0:
                print(f"{stepper.engine}: step {report.step}, loss {report.loss:.4f}")


if __name__ == "__main__":
    train(build_model().to("cuda" if torch.cuda.is_available() else "cpu"))
