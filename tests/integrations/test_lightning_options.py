"""The options of `Checkpoints`, the log and the EMA, inside a Lightning run."""

import pickle
import threading

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning_runs import DATA, At, Net, fit, weights
from safetensors.torch import load_file
from support import assert_same_bits
from torch.utils.data import DataLoader

import stepwell
from stepwell.checkpoint.stores.disk import DiskStore
from stepwell.integrations.lightning import Stepwell, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def steps_in(folder):
    return [each.step for each in stepwell.inspect_checkpoints(folder)]


def given(**options):
    return {"checkpoints": options}


def test_training_goes_on_while_model_checkpoint_saves(tmp_path, monkeypatch):
    has_trained, commit = threading.Event(), DiskStore.commit

    def held(store, key, manifest, **options):
        assert manifest.step != 8 or has_trained.wait(30)
        commit(store, key, manifest, **options)

    def look():
        assert [path.name for path in tmp_path.glob("run/epoch*")] == ["epoch=0-step=4.ckpt"]
        has_trained.set()

    at_eight = weights(fit(tmp_path / "short", max_epochs=2))
    monkeypatch.setattr(DiskStore, "commit", held)
    run = fit(tmp_path / "run", ours=given(background=True), also=[At(11, look)])
    assert sorted(p.name for p in tmp_path.glob("run/*")) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    saved = run.strategy.load_checkpoint(tmp_path / "run/last.ckpt/checkpoint-8")
    assert_same_bits(dict(saved["state_dict"]), at_eight)


def test_a_background_save_that_fails_deletes_nothing_and_ends_the_run(tmp_path, monkeypatch):
    commit = DiskStore.commit

    def full(store, key, manifest, **options):
        if manifest.step == 12:
            raise OSError(28, "No space left on device")
        commit(store, key, manifest, **options)

    monkeypatch.setattr(DiskStore, "commit", full)
    with pytest.raises(stepwell.CheckpointError, match="No space left"):
        fit(tmp_path, ours=given(background=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert steps_in(tmp_path / "last.ckpt") == [4, 8]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"every": 5}, [5, 10, 12]), ({"every_epochs": 1.5, "at_end": False}, [6, 12])],
)
def test_the_run_saves_at_a_cadence_of_its_own(tmp_path, options, steps):
    run = fit(tmp_path / "run", ours=given(**options), net={"state_bits": 8})
    own = tmp_path / "run/stepwell_run"
    assert steps_in(own) == steps
    resumed = fit(tmp_path / "new", start=own / f"checkpoint-{steps[0]}", net={"state_bits": 8})
    assert_same_bits(weights(resumed), weights(run))
    assert_same_bits(dict(load_from_checkpoint(Net, own).state_dict()), weights(run))


class Odd(Net):
    def validation_step(self, batch):
        self.log("loss", abs(self.global_step - 8.0))
        self.log("nan", float("nan"))
        self.trainer.callback_metrics.update(text="a", row=torch.ones(3), thing=object())


def test_keep_best_follows_a_logged_metric_whatever_else_is_logged(tmp_path):
    callback = Stepwell(checkpoints={"every": 2, "keep_best": {"metric": "loss"}})
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        callbacks=[callback], default_root_dir=tmp_path, max_epochs=3, **quiet
    )
    trainer.fit(Odd(), DataLoader(DATA, 4), DataLoader(DATA, 16))
    assert steps_in(tmp_path / "stepwell_run") == [8, 12]


class Poisoned(Net):
    def training_step(self, batch):
        return super().training_step(batch) * (torch.nan if 4 <= self.global_step < 7 else 1)


@pytest.mark.filterwarnings("ignore:skipped a step")
def test_a_roll_back_restores_the_weights_while_the_steps_go_on(tmp_path):
    ours = given(every=7, roll_back={"after": 3, "limit": 1})
    with pytest.warns(stepwell.StepwellWarning, match="rolled back to checkpoint-1"):
        run = fit(tmp_path / "run", kind=Poisoned, ours=ours, net={"ema_decay": 0.9})
    assert run.global_step == 12
    own = tmp_path / "run/stepwell_run"
    assert_same_bits(*(load_file(own / f"checkpoint-{n}/model.safetensors") for n in (1, 7)))
    resumed = fit(
        tmp_path / "new", kind=Poisoned, start=own / "checkpoint-7", net={"ema_decay": 0.9}
    )
    assert_same_bits(weights(resumed), weights(run))


def test_norms_by_layer_reach_the_log_once_for_each_step(tmp_path):
    fit(tmp_path, net={"monitor_every": 2}, max_epochs=2)
    fit(tmp_path, net={"monitor_every": 2}, start=tmp_path / "last.ckpt/checkpoint-4")
    rows = stepwell.read_log(tmp_path / "stepwell_run").rows
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "grad_norm/head.bias" in row] == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in rows if "loss" in row] == [4, 8, 12]


def copy_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_the_ema_is_evaluated_and_loaded_and_leaves_training_alone(tmp_path):
    seen = []
    look = LambdaCallback(on_validation_batch_start=lambda _, m, *__: seen.append(copy_of(m)))
    options = {"net": {"ema_decay": 0.9}, "max_epochs": 2}
    run = fit(tmp_path / "run", ours={"averaged": True}, also=[look], **options)
    assert_same_bits(weights(run), weights(fit(tmp_path / "plain", **options)))
    module, last = run.lightning_module, tmp_path / "run/last.ckpt"
    averages, trained = seen[-1], copy_of(module)
    assert_same_bits(averages["head.bias"], run.optimizers[0].average(module.head.bias))
    assert not averages["layers.1.running_mean"].equal(trained["layers.1.running_mean"])
    for path in (None, last):
        run.validate(module, DataLoader(DATA, 16), ckpt_path=path, verbose=False)
        assert_same_bits(seen[-1], averages)
    assert_same_bits(copy_of(load_from_checkpoint(Net, last, averaged=True)), averages)
    exported = load_file(stepwell.export_checkpoint(last, tmp_path / "out", ema=True)[0])
    assert_same_bits(exported, {name: averages[name] for name in exported})
    fit(
        tmp_path / "new",
        start=last / "checkpoint-4",
        ours={"averaged": True},
        also=[look],
        **options,
    )
    assert_same_bits(seen[-1], averages)


def test_a_trainer_can_be_pickled_after_a_fit(tmp_path):
    run = fit(tmp_path, ours=given(background=True, every=2), max_epochs=1)
    assert pickle.loads(pickle.dumps(run)).global_step == 4


def test_options_that_have_no_meaning_are_refused(tmp_path):
    with pytest.raises(stepwell.CheckpointError, match="no option 'evry'"):
        Stepwell(checkpoints={"evry": 2})
    with pytest.raises(stepwell.CheckpointError, match="trainable_only has no meaning"):
        Stepwell(checkpoints={"trainable_only": True})
    with pytest.raises(stepwell.CheckpointError, match="save_last=True, or turn background off"):
        fit(tmp_path, ours=given(background=True), saving={"save_last": "link"})
    with pytest.raises(stepwell.CheckpointError, match="only stepwell's optimizers"):
        fit(tmp_path, stock=True, also=[Stepwell(checkpoints={"roll_back": {}})])
    with pytest.raises(stepwell.TrainingError, match="optimizers with ema_decay"):
        fit(tmp_path, ours={"averaged": True})
    with pytest.raises(stepwell.TrainingError, match="two Stepwell callbacks"):
        fit(tmp_path, also=[Stepwell()])
    uploader = CSVLogger(tmp_path)
    uploader._log_model = True  # as WandbLogger and MLFlowLogger keep it
    with pytest.raises(stepwell.CheckpointError, match="log_model uploads only files"):
        fit(tmp_path, logger=uploader)
