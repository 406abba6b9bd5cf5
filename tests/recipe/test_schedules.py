import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import TinyModel, train

import stepwell
from stepwell import load_recipe


def curve(count, **schedule):
    recipe = load_recipe({"optimizer": {"lr": 1.0}, "schedule": schedule})
    return [recipe.lr_at(k) for k in range(count)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"warmup_steps": 2}, [0, 4, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0]),
        ({"total_steps": 4, "min_lr_ratio": 0.5}, [8, 7, 6, 5, 4, 4]),
        ({"total_steps": 4, "warmup_steps": 4, "min_lr_ratio": 0.25}, [0, 2, 4, 6, 2, 2]),
        ({"name": "cosine", "total_steps": 4, "warmup_ratio": 0.3}, [0, 8, 6, 2, 0, 0]),
        ({"name": "constant", "total_steps": 4, "warmup_steps": 2}, [0, 4, 8, 8, 8, 8]),
        ({"name": "constant", "total_steps": None, "warmup_steps": 2}, [0, 4, 8, 8]),
    ],
)
def test_curves_match_tables_in_eighths(schedule, expected):
    rates = curve(len(expected), **{"name": "linear", "total_steps": 10, **schedule})
    assert [8 * rate for rate in rates] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "floor"),
    [
        ("constant", "constant_with_warmup", 0),
        ("linear", "linear", 0),
        ("cosine", "cosine", 0),
        ("cosine", "cosine_with_min_lr", 0.1),
    ],
)
def test_curves_match_transformers(ours, theirs, floor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    extra = {"min_lr_rate": floor} if floor else None
    (factor,) = transformers.get_scheduler(theirs, optimizer, 50, 1000, extra).lr_lambdas
    rates = curve(1001, name=ours, total_steps=1000, warmup_steps=50, min_lr_ratio=floor)
    assert rates == pytest.approx([factor(k) for k in range(1001)], abs=1e-12)


@given(
    name=st.sampled_from(["linear", "cosine"]),
    warmup=st.integers(0, 20),
    decay=st.integers(1, 20),
    floor=st.floats(0, 1),
)
def test_a_decay_rises_to_the_peak_falls_to_the_floor_and_holds(name, warmup, decay, floor):
    total = warmup + decay
    rates = curve(total + 3, name=name, total_steps=total, warmup_steps=warmup, min_lr_ratio=floor)
    assert rates[:warmup] == sorted(rates[:warmup])
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert [rates[warmup], *rates[total:]] == pytest.approx([1, floor, floor, floor])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "polynomial", "power": 3, "total_steps": 2}, [8, 1, 0, 0]),
        ({"name": "sqrt", "total_steps": 4}, [8, 4, 8 - 32**0.5, 8 - 48**0.5, 0, 0]),
        ({"name": "inverse_sqrt", "total_steps": None, "warmup_steps": 1}, [0, 8, 32**0.5]),
        ({"name": "cosine", "cycles": 1, "total_steps": 4}, [8, 4, 0, 4, 8, 8]),
        ({"name": "cosine_with_restarts", "cycles": 2, "total_steps": 4}, [8, 4, 8, 4, 0, 0]),
        (
            {"name": "wsd", "warmup_steps": 2, "decay_steps": 8},
            [0, 4, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0],
        ),
        ({"name": "wsd", "decay_steps": 0, "total_steps": 2, "min_lr": 0.5}, [8, 8, 4, 4]),
        ({"name": "warmup_stable_decay", "decay_ratio": 0.2}, [8] * 9 + [4, 0]),
        (
            {"name": "wsd", "stable_steps": 1, "total_steps": 3, "decay_shape": "cosine"},
            [8, 8, 4, 0],
        ),
        ({"decay_steps": 2, "min_lr": 0.25}, [8, 5, 2, 2]),
        ({"total_steps": 4, "min_lr": 0.375, "clamp": True}, [8, 6, 4, 3, 3]),
        ({"warmup_steps": 2, "warmup_start_lr": 0.5}, [4, 6, 8]),
        ({"warmup_steps": 4, "warmup_shape": "log"}, [0, 4, 4 * math.log2(3), 8, 8]),
        ({"warmup_steps": 2, "warmup_shape": "quadratic"}, [0, 2, 8]),
    ],
)
def test_every_phase_and_shape(schedule, expected):
    test_curves_match_tables_in_eighths(schedule, expected)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"name": "wsd", "total_steps": 9}, "needs decay_steps"),
        ({"name": "wsd", "decay_steps": 9}, "give schedule.total_steps"),
        ({"min_lr": 0.1, "min_lr_ratio": 0.1}, "both min_lr and min_lr_ratio"),
        ({"warmup_start_lr": 2}, "above the peak"),
        ({"weight_decay_shape": "linear", "total_steps": 9}, "no final_weight_decay"),
    ],
)
def test_a_schedule_that_does_not_add_up_is_refused(schedule, message):
    with pytest.raises(stepwell.RecipeError, match=message):
        curve(1, **schedule)


RISING_DECAY = {
    "optimizer": {"lr": 0.1, "weight_decay": 0},
    "schedule": {"name": "linear", "total_steps": 4, "warmup_steps": 2}
    | {"weight_decay_shape": "cosine", "final_weight_decay": 0.4},
    "groups": [{"match": "embed*", "weight_decay": 0.7, "lr_scale": 2}],
}


def settings(optimizer):
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


def test_the_stepper_and_torchs_scheduler_set_the_same_rates_and_decays():
    recipe = load_recipe(RISING_DECAY)
    assert [recipe.weight_decay_at(k) for k in (0, 2, 4, 9)] == pytest.approx([0, 0.2, 0.4, 0.4])
    stepper = stepwell.Stepper(TinyModel(), recipe)
    optimizer = stepwell.build_optimizer(TinyModel(), recipe)
    scheduler = stepwell.Scheduler(optimizer, recipe)
    for k in range(6):
        rate, decay = recipe.lr_at(k), recipe.weight_decay_at(k)
        assert settings(stepper.optimizer) == [(2 * rate, 0.7), (rate, decay), (rate, 0)]
        torch.testing.assert_close(settings(optimizer), settings(stepper.optimizer))
        train(stepper, 1)
        optimizer.step()
        scheduler.step()


def test_the_scheduler_resumes_on_any_optimizer(tmp_path):
    def run(steps):
        model = TinyModel()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0)
        scheduler = stepwell.Scheduler(optimizer, RISING_DECAY)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        checkpoints = stepwell.Checkpoints(tmp_path, state)
        for _ in range(checkpoints.resume(), steps):
            optimizer.step()
            scheduler.step()
        checkpoints.save(steps)
        return settings(optimizer)[0]

    assert [*run(2), *run(3)] == pytest.approx([0.5, 0.2, 0.25, 0.2 + 0.02**0.5])


def test_dropping_the_decay_schedule_on_a_resume_restores_the_plain_decay():
    before = stepwell.Stepper(TinyModel(), RISING_DECAY)
    train(before, 2)
    after = stepwell.Stepper(TinyModel(), {**RISING_DECAY, "schedule": {}})
    with pytest.warns(stepwell.StepwellWarning, match="weight_decay_shape: cosine -> constant"):
        after.load_state_dict(before.state_dict())
    assert settings(after.optimizer) == [(0.2, 0.7), (0.1, 0), (0.1, 0)]


def test_keep_saved_keeps_the_checkpoints_curve():
    before = stepwell.Stepper(TinyModel(), RISING_DECAY)
    train(before, 3)
    changed = {**RISING_DECAY, "optimizer": {"lr": 9}, "schedule": {"keep_saved": True}}
    after = stepwell.Stepper(TinyModel(), changed)
    after.load_state_dict(before.state_dict())
    assert settings(after.optimizer) == settings(before.optimizer)
    assert after.recipe.schedule.total_steps == 4
