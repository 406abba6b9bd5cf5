"""Multi-step and plateau schedules, and lengths in epochs."""

import copy
import pickle
import random

import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR, ReduceLROnPlateau

from stepwell import RecipeError, Scheduler, Stepper, TrainingError, load_recipe


def sgd():
    return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.5)


def recipe_of(**schedule):
    return load_recipe({"optimizer": {"lr": 0.5}, "schedule": schedule})


def test_multistep_is_torchs():
    recipe, optimizer = recipe_of(name="multistep", milestones=[7, 3, 3], factor=0.3), sgd()
    theirs = MultiStepLR(optimizer, [7, 3, 3], 0.3)
    for k in range(10):
        assert recipe.lr_at(k) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    floored = recipe_of(name="multistep", milestones=[3], warmup_steps=2, min_lr=0.1)
    assert list(map(floored.lr_at, range(4))) == [0, 0.25, 0.5, 0.1]


@pytest.mark.parametrize("seed", range(8))
def test_plateau_is_torchs_through_any_restart(seed):
    rng = random.Random(seed)
    options = {
        "mode": ("min", "max")[seed % 2],
        "threshold_mode": ("rel", "abs")[seed // 2 % 2],
        "threshold": 0.05,
        "factor": 0.7,
        "patience": rng.randint(0, 2),
        "cooldown": rng.randint(0, 2),
        "min_lr": 0.05,
    }
    recipe, theirs = recipe_of(name="plateau", **options), ReduceLROnPlateau(sgd(), **options)
    stepper, scheduler = Stepper(torch.nn.Linear(1, 1), recipe), Scheduler(sgd(), recipe)
    for _ in range(40):
        metric = rng.choice([rng.uniform(-1, 2)] * 9 + [float("nan")])
        theirs.step(metric)
        stepper.observe(torch.tensor(metric, dtype=torch.float64))
        scheduler.observe(metric)
        rates = stepper.step().lr, scheduler.optimizer.param_groups[0]["lr"]
        assert rates == pytest.approx(theirs.get_last_lr() * 2)
        states = copy.deepcopy((stepper.state_dict(), scheduler.state_dict()))
        stepper, scheduler = Stepper(stepper.model, recipe), Scheduler(sgd(), recipe)
        stepper.load_state_dict(states[0])
        scheduler.load_state_dict(states[1])
        scheduler = pickle.loads(pickle.dumps(scheduler))
    assert stepper.lr < 0.5


def test_only_a_plateau_observes():
    with pytest.raises(TrainingError, match="only a plateau"):
        Stepper(torch.nn.Linear(1, 1), {}).observe(1.0)
    assert recipe_of(patience=3).notes == (
        "schedule.patience has no effect on a constant schedule",
    )


@pytest.mark.parametrize(
    ("name", "epochs", "steps"),
    [
        (
            "cosine",
            {"total_epochs": 3, "warmup_epochs": 0.07},
            {"total_steps": 300, "warmup_steps": 7},
        ),
        (
            "linear",
            {"total_epochs": 0.555, "warmup_ratio": 0.1},
            {"total_steps": 56, "warmup_steps": 5},
        ),
        ("wsd", {"stable_epochs": 1, "decay_epochs": 2}, {"stable_steps": 100, "decay_steps": 200}),
        ("multistep", {"milestone_epochs": [1, 2.5]}, {"milestones": [100, 250]}),
    ],
)
def test_lengths_in_epochs_are_lengths_in_steps(name, epochs, steps):
    expected, pending = recipe_of(name=name, **steps), recipe_of(name=name, **epochs)
    stated = recipe_of(name=name, steps_per_epoch=100, **epochs)
    assert Stepper(torch.nn.Linear(1, 1), pending, steps_per_epoch=100).recipe == stated
    assert list(map(stated.lr_at, range(310))) == list(map(expected.lr_at, range(310)))
    assert [load_recipe(each.to_dict()) for each in (stated, pending)] == [stated, pending]


def test_lengths_in_epochs_that_cannot_be_right_are_refused():
    model, pending = torch.nn.Linear(1, 1), recipe_of(total_epochs=1, warmup_steps=20)
    with pytest.raises(RecipeError, match=r"total_epochs needs.*steps_per_epoch"):
        Stepper(model, pending, batches_per_epoch=10)
    with pytest.raises(RecipeError, match="at 10 steps an epoch, the schedule has warmup_steps=20"):
        Stepper(model, pending, steps_per_epoch=10)
    with pytest.raises(TrainingError, match="in one place"):
        Stepper(model, recipe_of(steps_per_epoch=5), steps_per_epoch=10)
    with pytest.raises(RecipeError, match="both total_steps and total_epochs"):
        recipe_of(total_steps=5, total_epochs=1)
    with pytest.raises(RecipeError, match="needs milestones"):
        recipe_of(name="multistep")
    assert load_recipe(pending, total_steps=30).schedule.total_steps == 30
