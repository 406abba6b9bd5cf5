import copy
import math

import pytest
import torch
from support import TinyModel, assert_same_bits, snapshot, train
from torch.testing import assert_close

import stepwell
from stepwell import Stepper, StepwellWarning, TrainingError

RECIPE = {
    "optimizer": {"lr": 0.01, "weight_decay": 0.1},
    "schedule": {"name": "linear", "total_steps": 10, "warmup_steps": 2},
    "clip": {"norm": 0.5},
}
RATES = [0, 0.005, *(0.01 * k / 8 for k in range(8, 0, -1))]


def grouped(model):
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in params if p.dim() < 2], "weight_decay": 0},
    ]


@pytest.mark.parametrize("given", [None, stepwell.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("clip", ["norm", "value"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_run_equals_the_loop_written_by_hand(given, clip, scaled):
    recipe = {**RECIPE, "clip": {clip: 0.1}, "loss_scale": {"enabled": scaled}}
    model = TinyModel(torch.float64)
    stepper = Stepper(model, recipe, optimizer=given and given(grouped(model)))
    reports = []
    while not stepper.done:
        reports += train(stepper, 1)

    plain = TinyModel(torch.float64)
    optimizer = torch.optim.AdamW(grouped(plain))
    for step, (rate, report) in enumerate(zip(RATES, reports, strict=True), 1):
        loss = plain(torch.randint(16, (12,)))
        loss.backward()
        flat = torch.cat([p.grad.flatten() for p in plain.parameters()])
        assert (report.step, report.skipped) == (step, False)
        assert [report.lr, report.loss, report.grad_norm, report.max_grad] == pytest.approx(
            [rate, loss.item(), flat.norm().item(), flat.abs().max().item()]
        )
        vars(torch.nn.utils)[f"clip_grad_{clip}_"](plain.parameters(), 0.1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-12)
    assert all(p.grad is None for p in model.parameters())


def test_several_updates_at_one_rate_and_a_rate_given_by_hand():
    stepper = Stepper(TinyModel(), RECIPE)
    stepper.step()
    rates = [stepper.step(advance=False).lr, stepper.step(lr=0.3).lr, stepper.lr]
    assert (rates, stepper.step_count, stepper.schedule_step) == ([0.005, 0.3, 0.01], 3, 2)
    assert not Stepper(TinyModel(), {}).done


def test_lr_scale_may_be_edited_and_is_saved_but_lr_may_not():
    stepper, used = Stepper(TinyModel(), {"optimizer": {"lr": 0.5}}), []
    stepper.optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[1]["lr"]))
    stepper.optimizer.param_groups[1]["lr_scale"] = 0.25
    train(stepper, 1)
    assert used == [0.125]

    resumed = Stepper(TinyModel(), stepper.recipe)
    resumed.load_state_dict(stepper.state_dict())
    assert [group["lr"] for group in resumed.optimizer.param_groups] == [0.5, 0.125]
    resumed.optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(TrainingError, match=r"group 0 was set to 0.1.*lr_scale"):
        resumed.step()


def test_a_group_added_later_follows_the_schedule():
    model = TinyModel()
    model.embed.requires_grad_(False)
    stepper = Stepper(model, RECIPE)
    train(stepper, 2)
    model.embed.requires_grad_(True)
    stepper.optimizer.add_param_group({"params": [("embed.weight", model.embed.weight)]})
    train(stepper, 1)
    assert stepper.optimizer.param_groups[-1]["lr"] == pytest.approx(RATES[3])
    assert stepper.optimizer.state[model.embed.weight]["step"] == 1


def test_a_given_optimizer_keeps_its_ratios_and_conflicts_are_refused():
    model = TinyModel()

    def two_rates(*rates):
        return torch.optim.SGD([{**g, "lr": r} for g, r in zip(grouped(model), rates, strict=True)])

    stepper = Stepper(model, RECIPE, optimizer=two_rates(0.01, 0.04))
    assert [group["lr_scale"] for group in stepper.optimizer.param_groups] == [1, 4]
    with pytest.raises(TrainingError, match="give each group an lr_scale"):
        Stepper(model, RECIPE, optimizer=two_rates(0.2, 0.3))
    with pytest.raises(TrainingError, match="set it in one place"):
        Stepper(model, RECIPE, optimizer=stepwell.AdamW(model.parameters(), max_grad_norm=2))
    with pytest.raises(stepwell.RecipeError, match="groups cannot apply"):
        Stepper(model, {"groups": [{"match": "*"}]}, optimizer=two_rates(1, 1))


def bad_step(stepper):
    stepper.backward(
        stepper.model.block[0].bias.sum() * math.inf + stepper.model.embed.weight.sum()
    )
    return stepper.step()


@pytest.mark.parametrize("given", [None, torch.optim.AdamW])
def test_skips_are_counted_reported_and_saved_and_too_many_stop_the_run(given):
    def new():
        model = TinyModel()
        optimizer = given and given(model.parameters())
        return Stepper(model, {"skip": {"max_consecutive": 4}}, optimizer=optimizer)

    stepper = new()
    for _ in range(2):
        train(stepper, 1)  # a good step ends the streak
        before = snapshot(stepper.optimizer)
        assert [bad_step(stepper).skipped for _ in range(3)] == [True] * 3
        assert_same_bits(snapshot(stepper.optimizer), before)
    resumed = new()
    resumed.load_state_dict(stepper.state_dict())
    assert (resumed.skipped_steps, resumed.step_count, resumed.schedule_step) == (6, 8, 8)
    with pytest.raises(TrainingError, match=r"4 steps in a row.*block.0.bias was not finite"):
        bad_step(resumed)


def test_twenty_infinite_steps_stop_a_default_run_unless_the_limit_is_off():
    stepper = Stepper(TinyModel(), {})
    with pytest.raises(TrainingError, match="10 steps in a row"):
        [bad_step(stepper) for _ in range(20)]
    stepper = Stepper(TinyModel(), {"skip": {"max_consecutive": None}})
    assert all(bad_step(stepper).skipped for _ in range(20))


def test_fp16_gradients_that_would_underflow_are_kept_by_the_loss_scale():
    norms = []
    for recipe in ({}, {"loss_scale": {"enabled": False}}):
        model = torch.nn.Linear(1, 1, bias=False).half()
        stepper = Stepper(model, recipe)
        stepper.backward(model.weight.float().sum() * 2.0**-30)
        norms.append(stepper.step().grad_norm)
    assert norms == [2.0**-30, 0]


def test_the_loss_scale_moves_as_torchs_does():
    model, scaler = TinyModel(), torch.amp.GradScaler("cpu", growth_interval=3)
    stepper = Stepper(model, {"loss_scale": {"enabled": True, "growth_interval": 3}})
    param = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([param])
    for good in "1101111111001110111":
        report = train(stepper, 1)[0] if good == "1" else bad_step(stepper)
        assert report.loss_scale == scaler.get_scale()
        scaler.scale(param.sum() * (1 if good == "1" else math.inf)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def test_backing_off_does_not_count_until_the_scale_is_at_its_minimum():
    stepper = Stepper(TinyModel(torch.float16), {"skip": {"max_consecutive": 2}})
    assert [bad_step(stepper).loss_scale for _ in range(17)] == [2**k for k in range(16, -1, -1)]
    with pytest.raises(TrainingError, match="2 steps in a row"):
        bad_step(stepper)


def test_unscaled_gradients_are_refused_under_loss_scaling():
    stepper = Stepper(TinyModel(torch.float16), {})
    stepper.model(torch.arange(4)).backward()
    with pytest.raises(TrainingError, match="lack the loss scale"):
        stepper.step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_state_dict_resumes_bit_for_bit(dtype):
    recipe = {**RECIPE, "loss_scale": {"growth_interval": 2}}
    stepper = Stepper(TinyModel(dtype), recipe)
    train(stepper, 5)
    resumed = Stepper(copy.deepcopy(stepper.model), recipe)
    resumed.load_state_dict(stepper.state_dict())
    results = []
    for each in (stepper, resumed):
        torch.manual_seed(1)
        reports = [report.to_dict() for report in train(each, 5)]
        results.append([reports, each.state_dict(), each.model.state_dict()])
    assert_same_bits(*results)


def test_a_changed_recipe_is_listed_and_applies_in_full_and_the_moments_stay():
    stepper = Stepper(TinyModel(), RECIPE)
    train(stepper, 10)
    changes = [
        "optimizer.lr=1e-4",
        "optimizer.betas=[0.5, 0.6]",
        "clip.norm=0",
        "groups=[{match: embed*, lr_scale: 3}]",
    ]
    recipe = stepwell.load_recipe(RECIPE, total_steps=18, overrides=changes)
    resumed = Stepper(stepper.model, recipe)
    with pytest.warns(StepwellWarning, match=r"lr: 0.01 -> 0.0001.*total_steps: 10 -> 18"):
        resumed.load_state_dict(stepper.state_dict())
    groups = resumed.optimizer.param_groups
    assert [group["lr"] for group in groups] == pytest.approx([1.5e-4, 0.5e-4, 0.5e-4])
    assert {(group["betas"], group["max_grad_norm"]) for group in groups} == {((0.5, 0.6), None)}
    assert [group["weight_decay"] for group in groups] == [0.1, 0.1, 0]
    for param in stepper.model.parameters():
        assert_same_bits(resumed.optimizer.state[param], stepper.optimizer.state[param])
    assert not resumed.done


def test_a_report_keeps_its_values():
    stepper = Stepper(TinyModel(), RECIPE)
    unread = train(stepper, 3)
    stepper = Stepper(TinyModel(), RECIPE)
    assert [repr(train(stepper, 1)[0]) for _ in range(3)] == list(map(repr, unread))
