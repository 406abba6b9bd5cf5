"""Gradient release."""

import copy
import math

import pytest
import torch
from support import TinyModel, assert_same_bits, snapshot, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwell
from stepwell import OptimizerError, Stepper, TrainingError
from stepwell.runtime import release as buckets


def recipe(name="adamw", release=True, **sections):
    bits = {"state_bits": 8, "master_bits": 24}
    schedule = {"name": "linear", "total_steps": 8, "warmup_steps": 2}
    optimizer = {"name": name, "lr": 0.01, "gradient_release": release, **bits}
    return {"optimizer": optimizer, "schedule": schedule, "clip": {"value": 0.1}, **sections}


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "stableadamw", "came", "apollo", "muon"])
def test_a_run_has_the_same_bits_and_norms_as_without(name):
    results, norms = [], []
    for release in (True, False):
        stepper = Stepper(TinyModel(torch.bfloat16, width=64), recipe(name, release))
        norms.append([report.grad_norm for report in train(stepper, 6)])
        results.append(snapshot(stepper.optimizer))
    assert_same_bits(*results)
    assert norms[0] == pytest.approx(norms[1])


@pytest.mark.parametrize(("width", "most"), [(4, 5), (2000, 2), (3000, 1)])
def test_gradients_wait_in_buckets_of_32_mb_and_none_outlives_backward(width, most):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(5)))
    alive, before = [], copy.deepcopy(model)
    for layer in model:
        layer.weight.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    optimizer = stepwell.SGD(model.parameters(), lr=1, gradient_release=True)
    model(torch.ones(width)).sum().backward()
    assert (len(alive), max(alive)) == (5, most)
    for layer, old in zip(model, before, strict=True):
        assert layer.weight.grad is None
        assert not torch.equal(layer.weight, old.weight)
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 1


def test_a_non_finite_gradient_skips_that_parameter_alone():
    good, bad = (nn.Parameter(torch.ones(3)) for _ in range(2))
    optimizer = stepwell.SGD([("good", good), ("bad", bad)], lr=1, gradient_release=True)
    (good.sum() + bad.sum() * math.nan).backward()
    with pytest.warns(stepwell.StepwellWarning, match="parameter's update: the gradient of bad"):
        optimizer.step()
    assert (good.tolist(), bad.tolist(), bad.grad) == ([0] * 3, [1] * 3, None)
    assert (optimizer.skipped_steps, optimizer.last_step.skipped) == (1, True)


def test_a_checkpoint_and_a_copy_go_on_releasing(tmp_path):
    first, second = (Stepper(TinyModel(torch.bfloat16, seed=s), recipe()) for s in (0, 1))
    train(first, 3)
    stepwell.Checkpoints(tmp_path, {"model": first.model, "stepper": first}).save(3)
    third = copy.deepcopy(first)
    train(first, 3)
    for stepper in (second, third):
        stepwell.Checkpoints(tmp_path, {"model": stepper.model, "stepper": stepper}).resume()
        train(stepper, 3)
        assert_same_bits(snapshot(stepper.optimizer), snapshot(first.optimizer))


def test_hooks_follow_unfreezing_and_end_with_their_optimizer():
    param = nn.Parameter(torch.zeros(1), requires_grad=False)
    optimizer = stepwell.SGD([param], lr=1, gradient_release=True)
    param.requires_grad_(True)
    for _ in range(2):
        param.sum().backward()
        optimizer.step()
    del optimizer
    param.sum().backward()
    assert (param.item(), param.grad.item()) == (-2, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda m: stepwell.AdamW(m.parameters(), gradient_release=True, max_grad_norm=1),
            "clip by value",
        ),
        (lambda m: Stepper(m, recipe(clip={"norm": 1})), "clip.norm needs.*use clip.value"),
        (lambda m: Stepper(m, recipe(skip={"spike_sigmas": 6})), "spike_sigmas"),
        (lambda m: Stepper(m, recipe(accumulation={"fp32": True})), "accumulation.fp32"),
        (lambda m: Stepper(m.half(), recipe()), "use bf16"),
        (
            lambda m: Stepper(
                m,
                {"clip": {"norm": 1}},
                optimizer=stepwell.SGD(m.parameters(), gradient_release=True),
            ),
            "clip by value",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_at_construction(build, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        build(TinyModel())


def test_accumulating_is_refused_before_it_changes_anything():
    stepper = Stepper(TinyModel(), recipe())
    with pytest.raises(TrainingError, match="cannot accumulate"):
        next(stepper.accumulate([1, 2]))
    stepper.backward(stepper.model(torch.arange(4)))
    before = snapshot(stepper.optimizer)
    with pytest.raises(TrainingError, match="cannot accumulate"):
        stepper.backward(stepper.model(torch.arange(4)))
    with pytest.raises(TrainingError, match="edit lr_scale"):
        stepper.step(lr=0.1)
    assert_same_bits(snapshot(stepper.optimizer), before)


def test_a_bare_optimizer_reports_accumulation_at_its_step():
    model = TinyModel()
    optimizer = stepwell.AdamW(model.named_parameters(), gradient_release=True)
    for _ in range(2):
        model(torch.arange(4)).backward()
    with pytest.raises(OptimizerError, match="updated more than once"):
        optimizer.step()


@pytest.mark.parametrize("bucket_bytes", [2**20, 100])
def test_a_failed_backward_is_harmless_unless_it_has_updated_something(monkeypatch, bucket_bytes):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket_bytes)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    optimizer = stepwell.SGD(model.parameters(), gradient_release=True)
    with pytest.raises(MemoryError), model[0].weight.register_hook(fail):
        model(torch.ones(4)).sum().backward()
    optimizer.zero_grad()
    model[:2](torch.ones(4)).sum().backward()
    if bucket_bytes == 100:
        with pytest.raises(OptimizerError, match="a step was interrupted"):
            optimizer.state_dict()
        optimizer.accept_interrupted_step()
    optimizer.step()
    assert len(optimizer.state_dict()["state"]) == (4 if bucket_bytes == 100 else 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_experts_and_checkpointed_blocks_get_the_same_bits_in_small_buckets(monkeypatch, reentrant):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 600)
    results = []
    for releases in (True, False):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(9))
        optimizer = stepwell.AdamW(layers.parameters(), gradient_release=releases)
        for _ in range(8):
            x = layers[0](torch.randn(2, 8))
            for index in torch.randperm(8)[:5]:
                x = checkpoint(layers[1 + index], x, use_reentrant=reentrant)
            x.sum().backward()
            assert not releases or all(param.grad is None for param in layers.parameters())
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("name", ["schedule_free_adamw", "adamw", "muon"])
def test_a_layer_that_is_unfrozen_trains_as_it_does_without_release(name):
    ends = []
    for release in (True, False):
        model = TinyModel()
        model.block[2].requires_grad_(False)
        stepper = Stepper(model, {"optimizer": {"name": name, "gradient_release": release}})
        train(stepper, 2)
        model.requires_grad_(True)
        train(stepper, 3)
        ends.append(snapshot(stepper.optimizer))
    assert_same_bits(*ends)
