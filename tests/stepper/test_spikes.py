"""Spike skipping, and accumulating in fp32."""

import math

import pytest
import torch
from support import assert_same_bits, snapshot
from torch import nn

import stepwell
from stepwell import Checkpoints, Stepper, TrainingError

GUARDED = {"skip": {"spike_sigmas": 6}}
CALM = [1 + 0.2 * math.sin(k) for k in range(60)]


def feed(stepper, norms):
    reports = []
    for norm in norms:
        stepper.backward(stepper.model.weight.sum() * norm)
        reports.append(stepper.step())
    return reports


def new(recipe=GUARDED, optimizer=None):
    model = nn.Linear(1, 1, bias=False)
    return Stepper(model, recipe, optimizer=optimizer and optimizer(model.parameters()))


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW])
def test_a_spike_changes_nothing_and_is_reported(optimizer):
    stepper = new(optimizer=optimizer)
    assert not any(report.skipped for report in feed(stepper, [*CALM, 0.5, 0, 1.8]))
    before = snapshot(stepper.optimizer)
    (report,) = feed(stepper, [20])
    assert (report.skipped, report.spike, report.grad_norm) == (True, True, 20)
    assert_same_bits(snapshot(stepper.optimizer), before)
    assert [r.skipped for r in feed(stepper, [1, 30, 1])] == [False, True, False]
    assert stepper.skipped_steps == 2


def test_it_is_off_by_default_and_waits_for_some_history():
    assert not feed(new({}), [*CALM, 1e6])[-1].skipped
    assert not feed(new(), [1, 1, 1, 1e6])[-1].skipped


def test_a_norm_that_stays_high_is_soon_accepted():
    reports = feed(new(), [*CALM * 3, *[1e4] * 30])[-30:]
    assert [report.spike for report in reports] == [True] * 4 + [False] * 26


def test_non_finite_steps_stay_out_of_the_history_and_spikes_keep_the_loss_scale():
    stepper = new({**GUARDED, "loss_scale": {"enabled": True}})
    overflow, spike, after = feed(stepper, [*CALM, math.inf, 20, 1])[-3:]
    assert [(r.skipped, r.spike) for r in (overflow, spike)] == [(True, False), (True, True)]
    assert spike.loss_scale == after.loss_scale == overflow.loss_scale / 2


def test_the_history_is_saved(tmp_path):
    first, second = new(), new()
    feed(first, CALM)
    Checkpoints(tmp_path, {"model": first.model, "stepper": first}).save(60)
    Checkpoints(tmp_path, {"model": second.model, "stepper": second}).resume()
    for stepper in (first, second):
        assert [report.spike for report in feed(stepper, [20, 1])] == [True, False]
    assert_same_bits(second.state_dict(), first.state_dict())


@pytest.mark.parametrize(("fp32", "expected"), [(True, 1.0), (False, 0.25)])
def test_fp32_accumulation_keeps_what_bf16_sums_lose(fp32, expected):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    stepper = Stepper(model, {"accumulation": {"fp32": fp32}})
    for _ in stepper.accumulate(range(1024)):
        stepper.backward(model.weight.sum())
    assert (stepper.step().grad_norm, model.weight.dtype) == (expected, torch.bfloat16)


def test_fp32_accumulation_needs_an_optimizer_that_can_take_it():
    model = nn.Linear(1, 1).bfloat16()
    foreign = type("Foreign", (torch.optim.SGD,), {})(model.parameters())
    bare = stepwell.MasterCopies(foreign, master_bits=16)
    with pytest.raises(TrainingError, match="Foreign cannot take fp32 gradients"):
        Stepper(model, {"accumulation": {"fp32": True}}, optimizer=bare)
    stepper = Stepper(model, {"accumulation": {"fp32": True}}, optimizer=foreign)
    for _ in stepper.accumulate(range(1024)):
        stepper.backward(model.weight.sum())
    assert stepper.step().grad_norm == 1
