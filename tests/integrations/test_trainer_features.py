"""The options of `Checkpoints` and the sections of a recipe, within the Trainer."""

import gc
import inspect
import json
import signal
import threading

import numpy as np
import pytest
import torch
import transformers
import writers
from safetensors.torch import load_file
from support import assert_same_bits
from trainer_runs import DATA, Signal, logged, signalled, steps_in, trained, trainer, weights

import stepwell
from stepwell.checkpoint.host import CheckpointOptions
from stepwell.checkpoint.writer import Writer
from stepwell.integrations.transformers import Trainer

EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    gc.freeze()  # the Trainer collects garbage several times a run
    yield weights(trained(Trainer, tmp_path_factory.mktemp("unbroken")))
    gc.unfreeze()


pytestmark = pytest.mark.usefixtures("unbroken")


def test_a_host_takes_every_option_of_checkpoints():
    options = set(inspect.signature(stepwell.Checkpoints).parameters) - {"root", "state"}
    assert CheckpointOptions.__annotations__.keys() == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backgrund": True}, "did you mean 'background'"),
        ({"keep_best": {"metrik": "loss"}}, "wrong keep_best"),
        ({"loggers": ["json"]}, "did you mean 'jsonl'"),
        (True, "give a dict"),
    ],
)
def test_a_wrong_option_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(stepwell.CheckpointError, match=message):
        trainer(Trainer, tmp_path, checkpoints=options)


def test_training_goes_on_during_a_background_save(unbroken, tmp_path, monkeypatch):
    publish, has_stepped = Writer.publish, threading.Event()

    class Later(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                has_stepped.set()

    monkeypatch.setattr(Writer, "publish", lambda *a: has_stepped.wait(60) and publish(*a))
    options = {"checkpoints": {"background": True}}
    trained(Trainer, tmp_path / "a", callbacks=[Later()], **options)
    resumed = trained(Trainer, tmp_path / "b", start=tmp_path / "a/checkpoint-3", **options)
    assert_same_bits(weights(resumed), unbroken)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:passing over")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signalled_run_ends_with_the_bits_of_an_unbroken_one(unbroken, tmp_path, number, code):
    for step in (5, 7):
        with writers.process(signalled, tmp_path, number, step) as child:
            child.join(120)
        assert child.exitcode == code
        assert (step in steps_in(tmp_path)) == (number == signal.SIGTERM)
    resumed = trained(Trainer, tmp_path, start=True)
    assert_same_bits(weights(resumed), unbroken)


def test_with_jit_checkpoints_train_returns_after_sigterm(unbroken, tmp_path):
    earlier, arguments = signal.getsignal(signal.SIGTERM), {"enable_jit_checkpoint": True}
    arguments["save_strategy"] = "no"
    run = trained(Trainer, tmp_path, None, arguments, callbacks=[Signal(signal.SIGTERM, 2)])
    assert (run.state.global_step, steps_in(tmp_path)) == (2, [2])
    assert signal.getsignal(signal.SIGTERM) is earlier
    assert_same_bits(weights(trained(Trainer, tmp_path, start=True)), unbroken)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": 2, "keep": 2, "keep_every": 4}, [4, 6, 8]),
        ({"every_epochs": 1, "at_end": True}, [5, 8]),
    ],
)
def test_cadences_and_retention_apply(tmp_path, options, steps):
    trained(Trainer, tmp_path, arguments={"save_strategy": "no"}, checkpoints=options)
    assert steps_in(tmp_path) == steps


def test_keep_best_and_loggers_get_the_trainers_metrics(tmp_path):
    options = {"keep_best": {"metric": "eval_loss", "mode": "max"}, "loggers": ["jsonl"]}
    run = trained(Trainer, tmp_path, arguments=EVALUATED, checkpoints=options)
    losses = logged(run, "eval_loss")
    assert steps_in(tmp_path) == [1 + losses.index(max(losses)), 4]
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["eval_loss"] for row in rows if "loss" in row] == losses


def test_milestones_outlast_the_end_of_a_run_with_a_limit_of_one(tmp_path):
    arguments = EVALUATED | {"save_total_limit": 1, "metric_for_best_model": "loss"}
    trained(Trainer, tmp_path, None, arguments, checkpoints={"keep_every": 2})
    assert {2, 4} <= set(steps_in(tmp_path))


def test_norms_by_layer_reach_the_log(tmp_path):
    arguments = {"max_steps": 4, "save_strategy": "no"}
    run = trained(Trainer, tmp_path, arguments=arguments, recipe={"monitor": {"every": 2}})
    rows = stepwell.read_log(tmp_path).rows
    assert [row["loss"] for row in rows] == logged(run, "loss")
    assert ["grad_norm/lm_head.weight" in row for row in rows] == [False, True] * 2
    assert rows[-1]["weight_norm/lm_head.weight"] == pytest.approx(
        run.model.lm_head.weight.norm().item()
    )


@pytest.mark.filterwarnings("ignore:skipped a step")
def test_a_roll_back_undoes_updates_and_is_resumed(tmp_path):
    seen = {}

    class Poison(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            seen[state.global_step] = model.lm_head.weight.detach().clone()

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step in (4, 5):
                model.lm_head.weight.grad.fill_(torch.nan)

    options = {"checkpoints": {"roll_back": {"after": 2}}, "callbacks": [Poison()]}
    with pytest.warns(stepwell.StepwellWarning, match="5, 6 were skipped.*back to checkpoint-3"):
        run = trained(Trainer, tmp_path / "a", **options)
    assert seen[6].equal(seen[3])
    assert not seen[4].equal(seen[3])
    assert logged(run, "learning_rate")[6] == pytest.approx(1e-2 * 2 / 6)
    resumed = trained(Trainer, tmp_path / "b", start=tmp_path / "a/checkpoint-6", **options)
    assert_same_bits(weights(resumed), weights(run))
    assert logged(resumed, "roll_backs") == [1]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({"loss_scale": {"initial": 8}}, {}, "scales the loss itself"),
        ({"accumulation": {"sharded": False}}, {}, "sums the gradients itself"),
        (
            {"optimizer": {}},
            {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})},
            "optimizer cannot",
        ),
        ({"monitor": {"every": 1}}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, "monitor"),
    ],
)
def test_a_section_that_cannot_apply_is_refused(tmp_path, recipe, options, message):
    with pytest.raises(stepwell.TrainingError, match=message):
        trained(Trainer, tmp_path, recipe=recipe, **options)


def test_a_recipes_guards_reach_an_optimizer_of_ours_that_the_user_gives(tmp_path):
    options = {"optimizer_cls_and_kwargs": (stepwell.SGD, {"lr": 1.0})}
    recipe = {"clip": {"norm": 0.01}, "skip": {"spike_sigmas": 6}}
    group = trained(Trainer, tmp_path, None, {"max_steps": 1}, recipe=recipe, **options).optimizer
    assert [group.param_groups[0][key] for key in ("max_grad_norm", "spike_sigmas")] == [0.01, 6]


class Normed(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(7, 2), torch.nn.BatchNorm1d(2))

    def forward(self, input_ids, labels):
        return {"loss": (super().forward(input_ids.float()) - 1).square().mean()}


def test_an_ema_is_evaluated_exported_and_resumed(tmp_path):
    def run(name, start=None):
        recipe = {"optimizer": {"lr": 0.1, "ema_decay": 0.5}}
        return trained(Trainer, tmp_path / name, Normed(), EVALUATED, recipe=recipe, start=start)

    first, second = run("a"), run("b", tmp_path / "a/checkpoint-2")
    assert logged(first, "eval_ema_loss") == logged(second, "eval_ema_loss")
    assert logged(first, "eval_ema_loss")[-1] != logged(first, "eval_loss")[-1]
    with first.averaged():
        assert first.evaluate()["eval_loss"] == logged(second, "eval_ema_loss")[-1]
        averages = {name: value.clone() for name, value in weights(first).items()}
    assert not averages["1.running_mean"].equal(weights(first)["1.running_mean"])
    (file,) = stepwell.export_checkpoint(tmp_path / "a", tmp_path / "ema", ema=True)
    assert_same_bits(load_file(file), dict(sorted(averages.items())))


def test_a_schedule_free_run_warms_up_as_the_stock_one_and_saves_its_average(tmp_path):
    pytest.importorskip("schedulefree")
    arguments = {"optim": "schedule_free_adamw", "warmup_steps": 4, "save_strategy": "no"}
    stock, run = (trained(k, tmp_path, None, arguments) for k in (transformers.Trainer, Trainer))
    run.save_model()
    torch.testing.assert_close(weights(run), weights(stock), rtol=0, atol=1e-5)
    stock.optimizer.eval()
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, weights(stock), rtol=0, atol=1e-5)


def test_an_odd_metric_costs_no_checkpoint(tmp_path):
    metrics = {"f1": np.array([0.5, 0.25]), "by": {(1, 2): torch.ones(())}, "thing": object}
    arguments = EVALUATED | {"max_steps": 1}
    trained(Trainer, tmp_path, None, arguments, compute_metrics=lambda _: dict(metrics))
    resumed = trained(Trainer, tmp_path, arguments={"max_steps": 2}, start=True)
    assert logged(resumed, "eval_f1") == [[0.5, 0.25]]
    assert logged(resumed, "eval_by") == [{"(1, 2)": 1.0}]


def test_the_arguments_are_saved_without_secrets(tmp_path):
    arguments = {"max_steps": 1, "run_name": "mine", "hub_token": "hf_secret"}
    run = trainer(Trainer, tmp_path, arguments=arguments)
    run.args.fsdp_config = {"store": {"api_key": "hf_secret"}}
    run.train()
    run.save_model()
    assert (
        json.loads((tmp_path / "checkpoint-1/training_args.json").read_text())["run_name"] == "mine"
    )
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hf_secret" in p.read_bytes()]


def masking(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": ids.where(torch.rand(ids.shape) < 0.7, 0), "labels": ids}


def streamed():
    import datasets

    return datasets.Dataset.from_list(DATA[:12]).to_iterable_dataset(3).shuffle(0, buffer_size=3)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"gradient_accumulation_steps": 2}, lambda: {"data_collator": masking}),
        ({}, lambda: {"data_collator": masking}),
        ({"gradient_accumulation_steps": 2}, lambda: {"train_dataset": streamed()}),
        ({}, lambda: {"train_dataset": streamed()}),
        ({"eval_strategy": "epoch"}, dict),
    ],
    ids=["masks accumulated", "masks", "stream accumulated", "stream", "evaluated by epochs"],
)
def test_a_resume_from_any_step_is_exact(tmp_path, arguments, options):
    if "data_collator" in options() and not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        pytest.skip("this transformers skips the used batches by itself")
    arguments = {"max_steps": 6, **arguments}
    whole = trained(Trainer, tmp_path, None, arguments | {"save_steps": 1}, **options())
    for step in (1, 3, 4, 5):
        start, quiet = tmp_path / f"checkpoint-{step}", arguments | {"save_strategy": "no"}
        resumed = trained(Trainer, tmp_path / "b", None, quiet, start=start, **options())
        assert_same_bits(weights(resumed), weights(whole))
        assert logged(resumed, "eval_loss") == logged(whole, "eval_loss")


def test_a_run_that_starts_over_with_a_smaller_batch_saves_again(tmp_path):
    class Crowded(Trainer):
        def training_step(self, model, inputs, *args):
            if self.state.global_step == 2 and len(inputs["labels"]) == 4:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    arguments = {"auto_find_batch_size": True, "save_steps": 1, "max_steps": 3}
    with pytest.warns(stepwell.StepwellWarning, match="set-aside"):
        trained(Crowded, tmp_path, None, arguments)
    assert [each.step for each in stepwell.inspect_checkpoints(tmp_path)] == [1, 2, 3]


def test_the_trainers_own_state_has_the_callbacks_latest(tmp_path):
    arguments = EVALUATED | {"metric_for_best_model": "loss", "greater_is_better": True}
    callback = transformers.EarlyStoppingCallback(9, early_stopping_threshold=9)
    state = trained(Trainer, tmp_path, None, arguments, callbacks=[callback]).state
    attributes = state.stateful_callbacks["EarlyStoppingCallback"]["attributes"]
    assert attributes["early_stopping_patience_counter"] == 3


def test_a_resume_with_another_global_batch_goes_on_with_the_next_sample(tmp_path):
    class Recording(Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.extend(inputs["input_ids"][:, 0].tolist())
            return super().compute_loss(model, inputs, **options)

    def leg(folder, steps, size, accumulated=1):
        arguments = {"per_device_train_batch_size": size, "max_steps": steps, "save_steps": 1}
        arguments["gradient_accumulation_steps"] = accumulated
        trained(Recording, tmp_path / folder, start=True, arguments=arguments)

    seen = []
    leg("whole", 10, 4)
    expected, seen = seen, []
    for arguments in ((2, 4), (4, 2), (5, 2), (7, 1, 2), (8, 2), (10, 10)):
        leg("legs", *arguments)
    assert seen == expected
