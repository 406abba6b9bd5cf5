"""From the stock Trainer and back in mid-run, and runs that change their settings."""

import gc
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import assert_same_bits, llama
from trainer_runs import logged, steps_in, trained, weights

import stepwell
from stepwell.integrations.transformers import Trainer

STOCK = transformers.Trainer
EXACT = "adafactor sgd rmsprop adagrad schedule_free_adamw ademamix lion_32bit paged_adamw_32bit"
EXACT += " adamw_bnb_8bit rmsprop_bnb_8bit paged_lion_8bit"
QUICK = "adafactor", "adamw_8bit"


@pytest.fixture(scope="module", autouse=True)
def _frozen():
    gc.freeze()  # the Trainer collects garbage several times a run
    yield
    gc.unfreeze()


def run(kind, folder, optim, start=None):
    arguments = {"optim": optim, "max_steps": 6, "learning_rate": 1e-3}
    return weights(trained(kind, folder, llama(hidden_size=64), arguments, start=start))


def distance(a, b):
    return sum((a[name] - b[name]).square().sum() for name in a).sqrt()


@pytest.mark.parametrize(
    "optim",
    [
        pytest.param(optim, marks=() if optim in QUICK else pytest.mark.slow)
        for optim in [
            *EXACT.split(),
            "adamw_8bit",
            "ademamix_8bit",
            "lion_8bit",
            "adamw_torch_4bit",
        ]
    ],
)
def test_a_run_is_taken_over_and_handed_back(tmp_path, optim):
    for library in () if optim == "adafactor" else ("bitsandbytes", "schedulefree", "torchao"):
        pytest.importorskip(library)
    stock, ours = run(STOCK, tmp_path / "stock", optim), run(Trainer, tmp_path / "ours", optim)
    taken = run(Trainer, tmp_path / "taken", optim, tmp_path / "stock/checkpoint-3")
    stepwell.export_checkpoint(
        tmp_path / "ours/checkpoint-3", out := tmp_path / "out", to="trainer"
    )
    back = run(STOCK, tmp_path / "back", optim, out)
    moved = distance(stock, load_file(tmp_path / "stock/checkpoint-3/model.safetensors"))
    share = 1e-3 if optim in EXACT.split() else 0.2
    assert distance(taken, stock) < share * moved
    assert distance(back, ours) < share * moved


@pytest.mark.parametrize(
    ("saved", "now"), [("adafactor", "adamw_torch"), ("adamw_torch", "rmsprop")]
)
def test_another_rules_moments_are_refused(tmp_path, saved, now):
    trained(STOCK, tmp_path, None, {"optim": saved, "max_steps": 1})
    with pytest.raises(stepwell.CheckpointError, match="use the same optimizer"):
        trained(Trainer, tmp_path, None, {"optim": now}, start=True)


def test_the_stock_trainer_fails_on_our_checkpoint_and_shows_the_way(tmp_path):
    trained(Trainer, tmp_path, None, {"max_steps": 1})
    with pytest.raises(pickle.UnpicklingError, match="stepwell_export"):
        trained(STOCK, tmp_path, start=True)


def test_the_stock_trainer_fails_on_a_loops_checkpoint(tmp_path):
    stepper = stepwell.Stepper(model := llama(), {})
    stepwell.Checkpoints(tmp_path, {"model": model, "stepper": stepper}).save(1)
    with pytest.raises(TypeError):
        trained(STOCK, tmp_path, start=True)


@pytest.mark.filterwarnings("ignore:the optimizer's options differ")
def test_a_changed_clip_applies_as_in_the_stock_trainer(tmp_path):
    ends = []
    for kind in (STOCK, Trainer):
        trained(kind, folder := tmp_path / kind.__module__, None, {"max_steps": 3})
        ends.append(weights(trained(kind, folder, None, {"max_grad_norm": 1e-3}, start=True)))
    torch.testing.assert_close(*ends, rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:the optimizer's options differ")
def test_a_recipe_may_be_dropped_or_added_at_a_resume(tmp_path):
    recipe = {"optimizer": {"lr": 1e-2}}
    trained(Trainer, tmp_path, None, {"max_steps": 2}, recipe=recipe)
    trained(Trainer, tmp_path, None, {"max_steps": 6}, start=True)
    rates = logged(trained(Trainer, tmp_path, recipe=recipe, start=True), "learning_rate")
    assert rates[3:6] == pytest.approx([0.0075, 0.005, 0.0025])
    assert rates[-1] == 1e-2


def test_a_requeued_branch_goes_on_from_its_own_checkpoint(tmp_path):
    whole, start = trained(Trainer, tmp_path / "trunk"), tmp_path / "trunk/checkpoint-3"
    trained(Trainer, tmp_path / "branch", start=start)
    shutil.rmtree(tmp_path / "branch/checkpoint-8")
    with pytest.raises(stepwell.CheckpointError, match=r"did not begin from.*=True"):
        trained(Trainer, tmp_path / "branch", start=tmp_path / "trunk/checkpoint-6")
    shutil.rmtree(start)
    assert_same_bits(weights(trained(Trainer, tmp_path / "branch", start=start)), weights(whole))


def test_a_step_that_is_evaluated_after_its_save_can_be_the_best(tmp_path):
    arguments = {"eval_strategy": "epoch", "save_steps": 1, "save_total_limit": 2}
    arguments |= {"metric_for_best_model": "loss", "greater_is_better": True}
    state = trained(Trainer, tmp_path, None, arguments).state
    assert (state.best_model_checkpoint, steps_in(tmp_path)) == (f"{tmp_path}/checkpoint-5", [5, 8])


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_save_total_limit_leaves_what_the_stock_trainer_leaves(tmp_path, limit):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 5}
    arguments |= {"metric_for_best_model": "loss", "greater_is_better": True}
    arguments |= {"save_total_limit": limit}
    trained(STOCK, tmp_path / "stock", None, arguments)
    trained(STOCK, tmp_path / "taken", None, arguments | {"max_steps": 3, "save_total_limit": 3})
    trained(Trainer, tmp_path / "taken", None, arguments, start=True)
    assert steps_in(tmp_path / "taken") == steps_in(tmp_path / "stock")
