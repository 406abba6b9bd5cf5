"""Spike skipping, and accumulating in fp32."""

import math

import pytest
import torch
from support import assert_same_bits, snapshot
from torch import nn

import stepwell
from stepwell import Checkpoints, Stepper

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


@pytest.mark.parametrize(("fp32", "expected"), [(True, 1.0), (None, 1.0), (False, 0.25)])
def test_fp32_accumulation_keeps_what_bf16_sums_lose(fp32, expected):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    stepper = Stepper(model, {"accumulation": {"fp32": fp32}})
    for _ in stepper.accumulate(range(1024)):
        stepper.backward(model.weight.sum())
    assert (stepper.step().grad_norm, model.weight.dtype) == (expected, torch.bfloat16)


def test_only_windows_of_more_than_16_are_summed_in_fp32_by_default():
    stepper, dtypes = Stepper(model := nn.Linear(1, 1).bfloat16(), {}), []
    for lengths in ([16], [17], [2], [9, 8], [1]):
        for length in lengths:
            for _ in stepper.accumulate(range(length)):
                stepper.backward(model.weight.sum())
        dtypes.append(model.weight.grad.dtype)
        stepper.step()
    assert dtypes == [torch.bfloat16, torch.float32] * 2 + [torch.bfloat16]


@pytest.mark.parametrize("fp32", [True, None])
@pytest.mark.parametrize("master_bits", [32, 16])
def test_another_librarys_optimizer_gets_fp32_sums_with_or_without_copies(master_bits, fp32):
    model = nn.Linear(1, 1).bfloat16()
    optimizer = stepwell.MasterCopies(torch.optim.Adam(model.parameters()), master_bits=master_bits)
    stepper = Stepper(model, {"accumulation": {"fp32": fp32}}, optimizer=optimizer)
    for _ in range(2):
        for _ in stepper.accumulate(range(1024)):
            stepper.backward(model.weight.sum())
        assert stepper.step().grad_norm == 1


def test_a_run_that_was_saved_with_fp32_sums_off_by_default_resumes_without_a_warning():
    first = Stepper(nn.Linear(1, 1), {"accumulation": {"fp32": False}})
    (second := Stepper(nn.Linear(1, 1), {})).load_state_dict(first.state_dict())
    assert second.recipe.accumulation.fp32 is None
    assert first.recipe.differences(second.recipe.to_dict()) == ["accumulation.fp32: None -> False"]
