"""A checkpoint of format 1, which every later version must open. Never write it again."""

from pathlib import Path

import torch
from torch import nn

import stepwell

FIXTURE = Path(__file__).parent / "format-1"
RECIPE = {
    "optimizer": {"lr": 1e-2},
    "schedule": {"name": "cosine", "total_steps": 10, "warmup_steps": 2},
    "skip": {"spike_sigmas": 6},
    "groups": [
        {"match": "0.weight", "state_bits": 8, "master_bits": 24},
        {"match": "1.weight", "state_bits": 4, "master_bits": 16},
    ],
}


class Meaning:
    """A sample of the values that the stored bits stood for when they were written."""

    def __init__(self, stepper):
        self.stepper = stepper

    def state_dict(self):
        optimizer = self.stepper.optimizer
        groups = [{"params": group["params"]} for group in optimizer.param_groups]
        wide = stepwell.AdamW(groups, spike_sigmas=6)
        wide.load_state_dict(optimizer.state_dict())
        return [
            [value.flatten()[::41] for value in (wide.master(p), s["exp_avg"], s["exp_avg_sq"])]
            for p, s in wide.state.items()
        ]

    def load_state_dict(self, saved):
        self.saved = saved


def build():
    model = nn.Sequential(nn.Linear(65, 64), nn.Linear(64, 65)).bfloat16()
    stepper = stepwell.Stepper(model, RECIPE)
    return {"model": model, "stepper": stepper, "meaning": Meaning(stepper)}


def test_it_opens_whole_and_trains_on(tmp_path):
    model, stepper, meaning = (state := build()).values()
    assert stepwell.Checkpoints(tmp_path, state).resume(FIXTURE) == 3
    # Exactly, but for the sign of a zero, which a change of precision does not keep.
    torch.testing.assert_close(meaning.state_dict(), meaning.saved, rtol=0, atol=0)
    stepper.backward(model(torch.ones(65, dtype=torch.bfloat16)).sum())
    report = stepper.step()
    assert (report.step, report.lr, report.skipped) == (4, stepper.recipe.lr_at(3), False)
