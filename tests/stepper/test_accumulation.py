import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TinyModel, assert_same_bits
from torch.testing import assert_close

from stepwell import Stepper, TrainingError


def micro_batch(counted):
    """Three more tokens that do not count."""
    labels = torch.cat([torch.randint(16, (counted,)), torch.full((3,), -100)])
    return torch.randint(16, (counted + 3,)), labels


def counted(batch):
    return (batch[1] != -100).sum()


@given(
    counts=st.lists(st.sampled_from([0, 1, 7, 50]), min_size=1, max_size=5).filter(any),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_a_window_gives_the_gradients_of_the_joined_batch(counts, reduction):
    model, joined = TinyModel(torch.float64), TinyModel(torch.float64)
    batches = [micro_batch(count) for count in counts]
    loss = joined(*map(torch.cat, zip(*batches, strict=True)))
    loss.backward()

    stepper = Stepper(model, {})
    for batch in stepper.accumulate(iter(batches), weight=counted):
        stepper.backward(model(*batch, reduction), reduction=reduction)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in joined.parameters()])
    report = stepper.step()
    assert (report.loss, report.tokens_seen) == (pytest.approx(loss.item()), sum(counts))


def test_a_short_last_window_is_averaged_over_its_own_length():
    model = torch.nn.Linear(1, 1, bias=False)
    stepper = Stepper(model, {}, batches_per_epoch=5)
    reports, syncing = [], []
    for window in ([1.0, 2.0, 6.0], [3.0, 5.0], [7.0]):
        for value in stepper.accumulate(window, tokens=lambda value: 10):
            syncing.append(stepper.syncing)
            stepper.backward(model.weight * value)
        reports.append(stepper.step())
    assert [report.grad_norm for report in reports] == pytest.approx([3, 4, 7])
    assert [(r.epoch, r.tokens_seen) for r in reports] == [(0.6, 30), (1, 50), (1.2, 60)]
    assert syncing == [False, False, True, False, True, True]


def test_outside_a_window_losses_add_unweighted():
    model = torch.nn.Linear(1, 1, bias=False)
    stepper = Stepper(model, {})
    for value in (1.0, 2.0):
        stepper.backward(model.weight * value)
    assert (stepper.syncing, stepper.epoch, stepper.step().grad_norm) == (True, None, 3)


def test_a_window_without_weight_changes_nothing():
    stepper = Stepper(TinyModel(), {})
    for batch in stepper.accumulate([micro_batch(0)] * 2, counted):
        stepper.backward(stepper.model(*batch))
    report = stepper.step()
    assert_same_bits(stepper.model.state_dict(), TinyModel().state_dict())
    assert (report.step, report.grad_norm, report.skipped) == (1, 0, False)
    assert math.isnan(report.loss)


def test_an_abandoned_window_can_be_tried_again():
    model = torch.nn.Linear(1, 1, bias=False)
    stepper = Stepper(model, {})
    for value in stepper.accumulate([1.0, 3.0], float):
        stepper.backward(model.weight * value)
        break
    stepper.zero_grad()
    for value in stepper.accumulate([5.0], float):
        stepper.backward(model.weight * value)
    assert (stepper.step().grad_norm, stepper.tokens_seen) == (5, 5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: list(s.accumulate([])), "no batches"),
        (lambda s: list(s.accumulate([1, -1], float)), "gave -1.0 for micro-batch 1"),
        (lambda s: list(s.accumulate([math.nan], float)), "gave nan"),
        (lambda s: [s.step() for _ in s.accumulate([1, 2])], "inside accumulate"),
        (lambda s: [list(s.accumulate([1])) for _ in s.accumulate([1])], "already running"),
        (lambda s: s.backward(s.model.embed.weight), r"shape \[16, 8\]"),
        (lambda s: s.backward(None), "loss is None"),
        (lambda s: s.backward(torch.ones(1), reduction="none"), "'mean' or 'sum'"),
        (lambda s: (s.backward(s.model.embed.weight.sum()), s.state_dict()), "save after step"),
    ],
)
def test_a_loop_that_would_go_wrong_raises(mistake, message):
    with pytest.raises(TrainingError, match=message):
        mistake(Stepper(TinyModel(), {}))
