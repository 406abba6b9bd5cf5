"""Lightning's `.ckpt` files, as its own Trainer writes them."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same_bits
from torch import nn

import stepwell
from stepwell import Checkpoints

BATCH = torch.linspace(-1, 1, 8).view(2, 4)


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))


def optimizers(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Twelve steps, with Hydra's kind of hyperparameters. The loss is lowest at step 8."""
    import lightning
    from omegaconf import OmegaConf

    class Task(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters(settings)
            self.net = network()

        def training_step(self, batch):
            self.log("score", abs(self.global_step - 7) + 0.25)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer, schedule = optimizers(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    folder = tmp_path_factory.mktemp("lightning")
    saves = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / "checkpoints", "{step}", "score", save_top_k=-1, every_n_train_steps=4
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    task = Task(OmegaConf.create({"sizes": [4, 3], "optimizer": {"lr": 0.1}}))
    trainer = lightning.Trainer(accelerator="cpu", max_steps=12, callbacks=[saves], **quiet)
    trainer.fit(task, torch.utils.data.DataLoader([BATCH] * 12, batch_size=None))
    return folder, task


def test_inspect_shows_the_kind_the_step_the_metric_and_the_best(run):
    found = stepwell.inspect_checkpoints(run[0])
    assert [(each.kind, each.step, each.metrics, each.best) for each in found] == [
        ("lightning", 4, {"score": 4.25}, False),
        ("lightning", 8, {"score": 0.25}, True),
        ("lightning", 12, {"score": 4.25}, False),
    ]
    assert found[0].resumable == ["weights", "step", "moments", "schedule"]
    assert found[0].bytes == found[0].path.stat().st_size
    assert not any(stepwell.verify_checkpoints(run[0], finite=True).values())


def test_the_weights_go_into_the_task_or_the_network_within_it(run, tmp_path):
    folder, task = run
    for model, expected in [(network(), task.net), (nn.ModuleDict({"net": network()}), task)]:
        Checkpoints(tmp_path / "new", {"model": model}).resume(folder, weights_only=True)
        assert_same_bits(dict(model.state_dict()), dict(expected.state_dict()))
    (file,) = stepwell.export_checkpoint(folder, tmp_path / "out", best=True)
    best = torch.load(folder / "checkpoints/step=8.ckpt", weights_only=False)["state_dict"]
    assert_same_bits(load_file(file), dict(best))


def test_a_run_goes_on_with_lightnings_moments_and_schedule(run, tmp_path):
    optimizer, schedule = optimizers(model := network())
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with pytest.warns(stepwell.StepwellWarning, match="does not hold this rank's generators"):
        assert Checkpoints(tmp_path, state).resume(run[0] / "checkpoints/step=8.ckpt") == 8
    for _ in range(4):
        model(BATCH).square().mean().backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert_same_bits(dict(model.state_dict()), dict(run[1].net.state_dict()))


def test_damage_is_found_and_the_newest_whole_file_is_taken(run, tmp_path):
    folder = shutil.copytree(run[0] / "checkpoints", tmp_path / "copy")
    os.truncate(folder / "step=12.ckpt", 900)
    problems = stepwell.verify_checkpoints(folder)
    assert [path.name for path in problems if problems[path]] == ["step=12.ckpt"]
    with pytest.warns(stepwell.StepwellWarning, match="step=12.ckpt is damaged"):
        step = Checkpoints(tmp_path / "new", {"model": network()}).resume(folder, weights_only=True)
    assert step == 8
    assert all(stepwell.prune_checkpoints(folder, 1, foreign=True).values())
    assert Checkpoints(folder, {"model": network()}).resume() == 0  # only a named one is taken


def test_no_object_in_the_file_is_built(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = {"weight": torch.randn(6, 4).bfloat16()[2:].T, "empty": torch.ones(0, 2)}
    content = {"state_dict": weights, "global_step": 3, "pytorch-lightning_version": "2.6.6"}
    torch.save(content | {"hyper_parameters": {"marker": Marker()}}, tmp_path / "last.ckpt")
    (info,) = stepwell.inspect_checkpoints(tmp_path / "last.ckpt")
    assert (info.kind, info.step, info.resumable) == ("lightning", 3, ["weights"])
    (file,) = stepwell.export_checkpoint(tmp_path / "last.ckpt", tmp_path / "out")
    assert_same_bits(load_file(file), weights)
    assert not (tmp_path / "ran").exists()
