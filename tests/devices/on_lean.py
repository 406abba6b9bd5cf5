"""Whole runs on the device of `lean.py`. `test_devices.py` gives them a process of their own."""

import math

import pytest
import torch
from devices.lean import DEVICE
from matrix import RULES, build, masters, small_weights
from support import TinyModel, assert_same_bits, run, set_gradients, snapshot
from torch import nn

import stepwell
from stepwell.distributed.checksums import fingerprints

pytestmark = pytest.mark.filterwarnings("ignore:.*using the slower reference backend")

SHAPES = [(64, 70), (5,), (), (0, 4)]


def weights(dtype=torch.float32, device=DEVICE):
    return small_weights(dtype, SHAPES, device)


def on_host(params):
    return torch.cat([param.detach().cpu().double().flatten() for param in params])


def exact(params):
    return [nn.Parameter(param.detach().cpu().double()) for param in params]


def test_the_device_has_the_faults_that_it_stands_for():
    ones = torch.ones(3, device=DEVICE)
    for wrong in (ones.double, lambda: ones.to("cpu", torch.float64)):
        with pytest.raises(TypeError, match="no float64"):
            wrong()
    with pytest.raises(RuntimeError, match="two devices"):
        ones + torch.ones(3)
    assert torch.ones(3).to(DEVICE, non_blocking=True).tolist() != ones.tolist() == [1, 1, 1]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_updates_as_on_the_cpu(rule, monkeypatch):
    monkeypatch.setattr("stepwell.optim.muon.has_fast_bf16", lambda device: False)
    monkeypatch.setattr("stepwell.runtime.update.batch.has_fast_bf16", lambda device: False)
    options = {"backend": "reference", "adaptive_clip": 1.05, "monitor_every": 2}
    ours, expected = (
        run(build(rule, weights(device=device), **options), range(2)) for device in (DEVICE, "cpu")
    )
    torch.testing.assert_close(masters(ours), masters(expected), rtol=0, atol=1e-6)
    for name, norms in expected.last_step.parameters.items():
        found = ours.last_step.parameters[name]
        assert found.update_norm == pytest.approx(norms.update_norm, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30, 5e37])
def test_huge_and_tiny_gradients_are_measured_and_clipped(scale):
    twins = exact(params := weights())
    ours = stepwell.SGD(params, 0.1, max_grad_norm=1.0)
    set_gradients(0, params, twins, scale=scale)
    norm = nn.utils.clip_grad_norm_(twins, 1.0)
    ours.step(), torch.optim.SGD(twins, 0.1).step()
    assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-6, abs=0)
    torch.testing.assert_close(on_host(params), on_host(twins), rtol=0, atol=1e-7)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_skips_the_step(value):
    optimizer = run(stepwell.AdamW(params := weights()), [0])
    before = snapshot(optimizer)
    params[1].grad[2] = value
    with pytest.warns(stepwell.StepwellWarning, match="skipped a step"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [{}, {"state_device": "cpu"}, {"capturable": True}, {"gradient_release": True}],
    ids=str,
)
def test_bias_corrections_hold_for_betas_that_fp32_rounds_to_one(options):
    twins, betas = exact(params := weights()), (0.9, 1 - 1e-8)
    rate = torch.tensor(2**-7, device=DEVICE)
    ours = stepwell.AdamW(params, rate, betas, weight_decay=0.1, **options)
    theirs = torch.optim.AdamW(twins, 2**-7, betas, weight_decay=0.1)
    for step in range(3):
        set_gradients(step, params, twins)
        ours.step(), theirs.step()
    torch.testing.assert_close(on_host(params), on_host(twins), rtol=0, atol=1e-7)


def test_clipping_in_place_gives_the_norm_on_the_device():
    twins = exact(params := weights())
    set_gradients(0, params, twins, scale=1e25)
    norm = stepwell.clip_grad_norm_(params, 2.0)
    assert norm.device == DEVICE
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(twins, 2.0).item())
    grads = (on_host(param.grad for param in each) for each in (params, twins))
    torch.testing.assert_close(*grads, rtol=1e-6, atol=0)


def moved(model, device):
    """torch gives this device new parameters, which unties the head."""
    model.to(device)
    model.head.weight = model.embed.weight
    return model


def stepper_on(device, dtype, **optimizer):
    model = TinyModel(dtype, width=64)
    model.block[2] = nn.BatchNorm1d(64, dtype=dtype)
    recipe = {
        "optimizer": {"lr": 0.01, "ema_decay": 0.9, "backend": "reference", **optimizer},
        "clip": {"norm": 1.0},
        "skip": {"spike_sigmas": 6},
        "monitor": {"every": 2},
    }
    return stepwell.Stepper(moved(model, device), recipe)


def train(stepper, steps):
    device = next(stepper.model.parameters()).device
    for step in steps:
        window = torch.randint(16, (2, 12), generator=torch.Generator().manual_seed(step))
        for batch in stepper.accumulate(window.to(device)):
            stepper.backward(stepper.model(batch))
        report = stepper.step()
    return report


@pytest.mark.parametrize(
    ("dtype", "options", "background"),
    [
        (torch.bfloat16, {"state_bits": 8, "master_bits": 24, "capturable": True}, True),
        (torch.float16, {"state_bits": 4, "state_device": "cpu"}, False),
        (torch.float32, {"name": "prodigy", "lr": 1.0}, False),
    ],
    ids=str,
)
def test_a_stepper_trains_as_on_the_cpu_and_resumes_exactly(dtype, options, background, tmp_path):
    first, second = (stepper_on(DEVICE, dtype, **options) for _ in range(2))
    train(first, range(2))
    state = {"model": first.model, "stepper": first}
    with stepwell.Checkpoints(tmp_path, state, background=background) as checkpoints:
        checkpoints.save(2)
    with stepwell.Checkpoints(tmp_path, {"model": second.model, "stepper": second}) as checkpoints:
        checkpoints.resume()
    report = train(first, range(2, 4))
    assert train(second, range(2, 4)).to_dict() == report.to_dict()
    assert_same_bits(snapshot(second.optimizer), snapshot(first.optimizer))
    expected = train(stepper_on("cpu", dtype, **options), range(4))
    assert (report.loss, report.grad_norm) == pytest.approx(
        (expected.loss, expected.grad_norm), rel=1e-4
    )


def test_one_of_torchs_optimizers_is_guarded():
    model, twin = moved(TinyModel(seed=1), DEVICE), TinyModel(seed=1)
    optimizer, theirs = (torch.optim.Adam(m.parameters(), foreach=False) for m in (model, twin))
    stepper = stepwell.Stepper(model, {"clip": {"norm": 0.1}}, optimizer=optimizer)
    stepper.backward(model(torch.arange(8).to(DEVICE)))
    twin(torch.arange(8)).backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
    theirs.step()
    assert stepper.step().grad_norm == pytest.approx(norm.item())
    results = (on_host(each.parameters()) for each in (model, twin))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_a_model_that_is_partly_on_the_host_has_one_norm():
    params = [*weights()[:1], *weights(device="cpu")[1:]]
    spread = run(build("Prodigy", params, backend="reference"), range(3))
    together = run(build("Prodigy", weights(device="cpu"), backend="reference"), range(3))
    torch.testing.assert_close(masters(spread), masters(together), rtol=0, atol=1e-6)


def test_it_may_be_torchs_default_device():
    optimizer = build("Prodigy", params := weights(), ema_decay=0.9)
    set_gradients(0, params)
    with DEVICE:
        optimizer.step()
        optimizer.move_state("cpu")
        optimizer.step()
    expected = run(build("Prodigy", weights(device="cpu"), backend="reference"), [0, 0])
    torch.testing.assert_close(masters(optimizer), masters(expected), rtol=0, atol=1e-6)


def test_a_frozen_weight_has_the_fingerprint_that_it_has_on_the_cpu():
    ours, expected = ({"base": weights(torch.bfloat16, each)[0]} for each in (DEVICE, "cpu"))
    assert fingerprints(ours) == fingerprints(expected)
