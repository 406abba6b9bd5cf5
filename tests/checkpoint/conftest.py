import pytest
import torch
from support import TinyModel, train

import stepwell


class Run:
    """A model and its stepper, with checkpoints."""

    def __init__(self, root, seed=0, dtype=torch.bfloat16, **options):
        self.model = TinyModel(dtype, dropout=0.2, seed=seed)
        self.stepper = stepwell.Stepper(self.model, {"optimizer": {"lr": 1e-5}})
        state = {"model": self.model, "stepper": self.stepper}
        self.checkpoints = stepwell.Checkpoints(root, state, **options)

    def save_at(self, *steps, metrics=None):
        for step in steps:
            train(self.stepper, step - self.stepper.step_count)
            self.checkpoints.save(step, metrics)
        return self

    def state(self):
        return [self.model.state_dict(), self.stepper.state_dict()]


@pytest.fixture
def new_run(tmp_path):
    return lambda root=tmp_path, **options: Run(root, **options)


@pytest.fixture
def on_disk(tmp_path):
    return lambda root=tmp_path: sorted(
        path.name for path in root.iterdir() if path.name != ".lock"
    )
