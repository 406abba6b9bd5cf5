"""torch's ZeroRedundancyOptimizer, around stepwell's optimizers and around torch's own."""

from itertools import product
from pathlib import Path

import pytest
import torch
from common import RECIPE, Net, step, window
from matrix import small_weights
from ranks import scenario
from support import assert_same_bits, set_gradients
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrappers import RANK

import stepwell
from stepwell import Checkpoints, OptimizerError, Stepper, StepwellWarning


@scenario("AdamW", "Prodigy")
def the_clip_the_skip_and_the_sums_are_those_of_the_whole_model(name):
    kind, options = vars(stepwell)[name], {"max_grad_norm": 0.5, "eps": 1.0, "backend": "reference"}
    ours, theirs = (small_weights(torch.float64, [(9, 7), (5,), (4, 3)]) for _ in range(2))
    wrapper = ZeroRedundancyOptimizer(ours[:1], kind, **options)  # which leaves a rank nothing
    alone = kind(theirs[:1], **options)
    for k in range(4):
        for optimizer, params in ((wrapper, ours), (alone, theirs)):
            if k == 1:
                optimizer.add_param_group({"params": params[1:]})
            set_gradients(k, params)
            optimizer.step()
        assert_close(wrapper.optim.last_step.grad_norm, alone.last_step.grad_norm)
    assert_close(ours, theirs, rtol=1e-12, atol=0)
    before = [param.detach().clone() for param in ours]
    ours[1].grad[0] = torch.inf
    with pytest.warns(StepwellWarning, match="skipped"):
        wrapper.step()
    assert_same_bits([param.detach() for param in ours], before)


class Run:
    """A loop of one's own with a scheduler, or a Stepper."""

    def __init__(self, library, driver, *, wrapped=True, seed=0):
        ours = library == "stepwell"
        self.model = DistributedDataParallel(
            Net(torch.bfloat16 if ours else torch.float32, seed=seed)
        )
        params = list(self.model.parameters())
        groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}]
        kind = stepwell.AdamW if ours else torch.optim.AdamW
        options = {"lr": 1e-2} | ({"state_bits": 8, "backend": "reference"} if ours else {})
        optimizer = (
            ZeroRedundancyOptimizer(groups, kind, **options) if wrapped else kind(groups, **options)
        )
        self.inner = optimizer.optim if wrapped else optimizer
        if driver == "stepper":
            recipe = {key: RECIPE[key] for key in ("schedule", "clip")}
            self.state = {"stepper": Stepper(self.model, recipe, optimizer=optimizer)}
        else:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            self.state = {"optimizer": optimizer, "scheduler": scheduler}

    def train(self, steps):
        for k in steps:
            if "stepper" in self.state:
                step(self.state["stepper"], window(k, RANK))
                continue
            self.model(window(4 * k, RANK)[1]).backward()
            for each in self.state.values():
                each.step()
            self.model.zero_grad()
        return dict(self.model.named_parameters())

    def checkpoints(self, root):
        return Checkpoints(root, {"model": self.model, **self.state}, background=True)

    def moments(self):
        states = ((name, self.inner.state.get(p)) for name, p in self.model.named_parameters())
        return {name: dict(state) for name, state in states if state}


@scenario(*product(["torch", "stepwell"], ["loop", "stepper"]))
def its_checkpoints_are_ordinary_ones_and_resume_bit_for_bit(library, driver):
    first, root = Run(library, driver), f"redundancy-{library}-{driver}"
    first.train(range(3))
    with first.checkpoints(root) as checkpoints:
        checkpoints.save(3)
    assert not Path(root, "checkpoint-3/ranks/1/differences.json").exists()
    plain, again = Run(library, driver, wrapped=False, seed=1), Run(library, driver, seed=2)
    with plain.checkpoints(f"{root}-plain") as checkpoints:
        checkpoints.resume(root)
        checkpoints.save(3)
    own, every = first.moments(), plain.moments()
    assert own.keys() < every.keys()
    assert_same_bits({name: every[name] for name in own}, own)
    with again.checkpoints(f"{root}-plain") as checkpoints:
        assert checkpoints.resume() == 3
    assert_same_bits(again.moments(), own)
    assert_same_bits(again.train(range(3, 6)), first.train(range(3, 6)))


@scenario()
def overlap_with_ddp_cannot_be_saved():
    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, overlap_with_ddp=True
    )
    with pytest.raises(OptimizerError, match="shard_state=True"):
        Checkpoints("overlapped", {"model": model, "optimizer": optimizer}).save(1)
