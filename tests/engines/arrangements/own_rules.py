"""A user's rule, and what wraps any rule, under FSDP2 beside one process."""

import tempfile

import pytest
import torch
from custom_rules import RMSprop
from ranks import on_all_ranks, scenario
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwell

stepwell.register_optimizer("my_rmsprop")(RMSprop)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 129), nn.Tanh(), nn.Linear(129, 1))


def sharded():
    return fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))


def loss(model, step):
    """Both ranks get the same batch, and one batch has a spike."""
    batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
    return model(batch).square().mean() * (100 if step == 3 else 1)


@scenario(32, 8)
def a_registered_rule_with_every_wrapping_follows_one_process_and_resumes(bits):
    extras = {
        "ema_decay": 0.9,
        "adaptive_clip": 1.05,
        "cautious_decay": True,
        "state_device": "cpu",
    }
    options = {"name": "my_rmsprop", "lr": 1e-3, "weight_decay": 0.1, "state_bits": bits, **extras}

    def job(model, until, root=None):
        stepper = stepwell.Stepper(model, {"optimizer": options})
        saves = root and stepwell.Checkpoints(root, {"model": model, "stepper": stepper})
        for step in range(saves.resume() if saves else 0, until):
            stepper.backward(loss(model, step))
            stepper.step()
        if saves:
            saves.save(until)
            saves.close()
        return stepper, [(p.detach(), stepper.optimizer.average(p)) for p in model.parameters()]

    def whole(pairs):
        return [[tensor.full_tensor() for tensor in pair] for pair in pairs]

    root = on_all_ranks(tempfile.mkdtemp(dir="."))[0]
    job(sharded(), 3, root)
    (stepper, resumed), (_, unbroken) = job(sharded(), 6, root), job(sharded(), 6)
    torch.testing.assert_close(whole(resumed), whole(unbroken), rtol=0, atol=0)
    if bits == 32:
        optimizer = stepwell.build_optimizer(alone := network(), stepper.recipe)
        for step in range(6):
            loss(alone, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        expected = [[p.detach(), optimizer.average(p)] for p in alone.parameters()]
        torch.testing.assert_close(whole(unbroken), expected, rtol=1e-4, atol=1e-6)

    with torch.no_grad():  # FSDP2's root keeps its gathered weights after such a pass
        trained = loss(stepper.model, 0).item()
        with stepper.optimizer.averaged():
            assert loss(stepper.model, 0).item() != pytest.approx(trained, rel=1e-3)
        assert loss(stepper.model, 0).item() == trained


@scenario()
def a_bare_optimizer_releases_sharded_gradients_with_the_same_bits():
    ends = []
    for release in (True, False):
        optimizer = stepwell.AdamW((model := sharded()).parameters(), gradient_release=release)
        for step in range(3):
            loss(model, step).backward()
            assert all((param.grad is None) == release for param in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        ends.append([optimizer.last_step.grad_norm, *(p.full_tensor() for p in model.parameters())])
    assert ends[0][0] == pytest.approx(ends[1][0])
    torch.testing.assert_close(ends[0][1:], ends[1][1:], rtol=0, atol=0)
