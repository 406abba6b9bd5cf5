import argparse
import os
from functools import partial
from pathlib import Path

import lightning
import pytest
import stores
import torch
from lightning_runs import DATA, KilledError, Net, fit, weights
from lightning_utilities.core import rank_zero
from omegaconf import OmegaConf
from ranks import ENVIRONMENT, launch
from safetensors.torch import load_file
from support import assert_same_bits, python
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell
from stepwell.integrations.lightning import CheckpointIO, Stepwell, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_clip_is_folded_in_and_gives_the_stock_run(tmp_path, algorithm):
    options = {"gradient_clip_algorithm": algorithm, "max_epochs": 2}
    stock, ours = fit(tmp_path / "a", stock=True, **options), fit(tmp_path / "b", **options)
    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=1e-6)
    assert ours.optimizers[0].param_groups[0][f"max_grad_{algorithm}"] == 0.5
    assert ours.gradient_clip_val == 0.5
    if algorithm == "norm":  # the optimizer met gradients that Lightning had not clipped
        assert ours.optimizers[0].last_step.grad_norm > 0.6


def stateful():
    return StatefulDataLoader(DATA, 4, shuffle=True)


@pytest.mark.parametrize(
    ("kill", "options"),
    [
        (5, {}),
        (9, {"net": {"state_bits": 8}, "accumulate_grad_batches": 1}),
        (6, {"saving": {"every_n_train_steps": 1}, "loader": stateful}),
        (8, {"loader": stateful}),
        (8, {"saving": {"every_n_train_steps": 4}}),
        (8, {"saving": {"every_n_train_steps": 4}, "limit_val_batches": 0}),
        (9, {"saving": {"save_on_train_epoch_end": False}}),
    ],
)
def test_a_killed_run_resumes_exactly(tmp_path, kill, options):
    unbroken = fit(tmp_path / "unbroken", **options)
    with pytest.raises(KilledError):
        fit(tmp_path / "run", kill=kill, **options)
    assert_same_bits(weights(fit(tmp_path / "run", start="last", **options)), weights(unbroken))


def test_damage_is_found_and_the_version_before_is_used(tmp_path):
    unbroken = fit(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert {p.suffix for p in tmp_path.glob("*/*/**/*.*")} == {".json", ".safetensors"}
    file = tmp_path / "last.ckpt/checkpoint-12/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.warns(stepwell.StepwellWarning, match="resuming from checkpoint-8|set-aside"):
        assert_same_bits(weights(fit(tmp_path, start="last")), weights(unbroken))


def test_a_save_that_fails_leaves_the_path_as_it_was(tmp_path):
    plugin, good = CheckpointIO(), {"global_step": 1, "state_dict": {"w": torch.ones(2)}}
    bad = {**good, "global_step": 2, "mine": object()}
    with pytest.raises(stepwell.CheckpointError, match=r"\['mine'\].*no pickles"):
        plugin.save_checkpoint(bad, tmp_path / "last.ckpt")
    assert not list(tmp_path.iterdir())
    plugin.save_checkpoint(good, tmp_path / "last.ckpt")
    with pytest.raises(stepwell.CheckpointError, match="no pickles"):
        plugin.save_checkpoint(bad, tmp_path / "last.ckpt")
    assert_same_bits(plugin.load_checkpoint(tmp_path / "last.ckpt"), good)


def test_the_best_checkpoint_opens_in_lightning_and_in_our_tools(tmp_path):
    run = fit(tmp_path / "run", saving={"monitor": "loss", "save_top_k": 2, "save_last": "link"})
    saver = run.checkpoint_callback
    assert len(list((tmp_path / "run").glob("epoch*"))) == 2
    batches = torch.utils.data.DataLoader(DATA[:4], 2)
    (metrics,) = run.validate(dataloaders=batches, ckpt_path="best", verbose=False)
    assert metrics["loss"] == saver.best_model_score
    loaded = load_from_checkpoint(Net, saver.best_model_path)
    assert loaded.hparams.folder == Path("data")
    assert_same_bits(dict(loaded.state_dict()), weights(run))
    fresh = Net()
    stepwell.Checkpoints(tmp_path / "new", {"model": fresh}).resume(
        saver.best_model_path, weights_only=True
    )
    assert_same_bits(dict(fresh.state_dict()), weights(run))


def test_a_run_goes_on_from_lightnings_own_file_and_replaces_it(tmp_path):
    fit(tmp_path, stock=True, max_epochs=1)
    assert (tmp_path / "last.ckpt").is_file()
    with torch.serialization.safe_globals([type(Path())]):
        run = fit(tmp_path, start="last", max_epochs=2, gradient_clip_val=0.25)
    assert run.optimizers[0].param_groups[0]["max_grad_norm"] == 0.25
    assert [each.step for each in stepwell.inspect_checkpoints(tmp_path / "last.ckpt")] == [8]
    with pytest.warns(stepwell.StepwellWarning, match=r"max_grad_norm: 0\.25 -> None"):
        run = fit(tmp_path, start="last", gradient_clip_val=None)
    assert not run.optimizers[0].param_groups[0]["max_grad_norm"]


def test_the_plugin_writes_and_removes_in_a_bucket():
    with stores.moto() as port:
        url, options = f"{stores.new_url()}/last.ckpt", stores.s3_options(port)
        plugin = CheckpointIO(keep=1, storage_options=options)
        for step in (1, 2):
            checkpoint = {"global_step": step, "state_dict": {"w": torch.ones(2) * step}}
            plugin.save_checkpoint(checkpoint, url)
        assert_same_bits(plugin.load_checkpoint(url), checkpoint)
        plugin.remove_checkpoint(url)
        with pytest.raises(stepwell.CheckpointError, match=r"last\.ckpt"):
            plugin.load_checkpoint(url)


def test_hyperparameters_of_common_classes_come_back(tmp_path):
    kept = {"a": argparse.Namespace(b=Path("c")), "d": OmegaConf.create({"e": [1], "f": "${e}"})}
    checkpoint = {"hyper_parameters": {**kept, "net": torch.nn.ReLU()}, "state_dict": {}}
    with pytest.warns(stepwell.StepwellWarning, match="leave out the hyperparameter net"):
        CheckpointIO().save_checkpoint(checkpoint, tmp_path / "a.ckpt")
    assert CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")["hyper_parameters"] == kept


class Activated(lightning.LightningModule):
    def __init__(self, kind=torch.nn.ReLU, function=torch.relu):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 4)


def test_a_model_never_loads_with_another_hyperparameter(tmp_path):
    trainer = lightning.Trainer(plugins=[CheckpointIO()], logger=False)
    trainer.strategy.connect(Activated(torch.nn.Tanh))
    with pytest.warns(stepwell.StepwellWarning, match="hyperparameter function;"):
        trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(stepwell.CheckpointError, match=r"function; pass .*function=\.\.\."):
        load_from_checkpoint(Activated, path)
    loaded = load_from_checkpoint(Activated, path, function=torch.sin)
    assert dict(loaded.hparams) == {"kind": torch.nn.Tanh, "function": torch.sin}


class Configured(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.layer = torch.nn.Linear(config.width, 4)


def test_a_config_comes_back_in_its_own_class(tmp_path):
    trainer = lightning.Trainer(callbacks=[Stepwell()], logger=False)
    trainer.strategy.connect(Configured(OmegaConf.create({"width": 3})))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").is_dir()  # although the trainer has never run
    assert load_from_checkpoint(Configured, tmp_path / "a.ckpt").layer.in_features == 3


@pytest.mark.parametrize("way", ["callback", "plugin"])
def test_the_other_package_saves_and_resumes(tmp_path, way):
    package = pytest.importorskip("pytorch_lightning")

    class Other(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return stepwell.AdamW(self.parameters())

    def run(folder, epochs):
        torch.manual_seed(0)
        saver = package.callbacks.ModelCheckpoint(tmp_path / folder, save_last=True)
        trainer = package.Trainer(
            callbacks=[saver, Stepwell()] if way == "callback" else [saver],
            plugins=[CheckpointIO()] if way == "plugin" else [],
            max_epochs=epochs,
            gradient_clip_val=0.5,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(Other(), torch.utils.data.DataLoader(DATA, 8), ckpt_path="last")
        return trainer

    run("run", 1)
    resumed = run("run", 2)
    assert resumed.ckpt_path == str(tmp_path / "run/last.ckpt")
    assert_same_bits(weights(resumed), weights(run("unbroken", 2)))
    assert bool(resumed.optimizers[0].param_groups[0]["max_grad_norm"]) == (way == "callback")
    assert isinstance(load_from_checkpoint(Other, resumed.ckpt_path), Other)


ONE_PACKAGE = """
import os, sys
sys.modules["lightning"] = None
os.chdir(sys.argv[1])
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from stepwell.integrations.lightning import Stepwell, load_from_checkpoint

trainer = Trainer(callbacks=[Stepwell()], max_steps=2, devices=2, strategy="ddp_fork", logger=False)
trainer.fit(model := BoringModel())
loaded = load_from_checkpoint(BoringModel, trainer.checkpoint_callback.best_model_path)
assert loaded.layer.weight.equal(model.layer.weight)
"""


@pytest.mark.slow
def test_the_other_package_is_enough_and_its_own_ranks_hand_the_weights_back(tmp_path):
    pytest.importorskip("pytorch_lightning")
    python(ONE_PACKAGE, tmp_path, env=ENVIRONMENT)


def test_lightnings_messages_keep_their_logger():
    assert rank_zero.log.name.startswith("lightning.")


@pytest.mark.parametrize("name", ["lightning.fabric", "lightning_fabric"])
def test_fabric_saves_and_loads_through_the_plugin(tmp_path, name):
    fabric = pytest.importorskip(name).Fabric(accelerator="cpu", plugins=[CheckpointIO()])

    def state():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model, optimizer = fabric.setup(model, stepwell.AdamW(model.parameters(), ema_decay=0.9))
        return {"model": model, "optimizer": optimizer, "iteration": 0}

    run, fresh, path = state(), state(), tmp_path / "last.ckpt"
    for run["iteration"] in range(3):
        fabric.backward(run["model"](DATA).sin().sum())
        run["optimizer"].step()
        fabric.save(path, run)
    assert fabric.load(path, fresh) == {}
    assert fresh["iteration"] == 2
    for key in ("model", "optimizer"):
        assert_same_bits(dict(fresh[key].state_dict()), dict(run[key].state_dict()))
    assert [each.step for each in stepwell.inspect_checkpoints(path)] == [1, 2]
    (file,) = stepwell.export_checkpoint(path, tmp_path / "out", ema=True)
    average = run["optimizer"].optimizer.average(next(run["model"].parameters()))
    assert_same_bits(load_file(file)["0.weight"], average)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(stepwell.TrainingError, match=r"max_grad_norm=2.*sets 0\.5"):
        fit(tmp_path, net={"max_grad_norm": 2})
    with pytest.raises(stepwell.TrainingError, match="has the plugin AsyncCheckpointIO"):
        fit(tmp_path, plugins=[lightning.pytorch.plugins.AsyncCheckpointIO()])
    sharded = argparse.Namespace(strategy=lightning.pytorch.strategies.ModelParallelStrategy())
    with pytest.raises(stepwell.TrainingError, match="writes checkpoints without any plugin"):
        Stepwell().setup(sharded, Net(), "fit")


ON_RANKS = """
import os, signal, sys, torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning_runs import KilledError, fit, weights
from support import assert_same_bits

def run(out, **options):
    ranks = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    return weights(fit(out, **ranks, **options))

if sys.argv[1] == "kill":
    try:
        run("run", kill=3)
    except KilledError:
        os.kill(os.getpid(), signal.SIGKILL)
resumed, unbroken = run("run", start="last"), run("unbroken")
assert_same_bits(resumed, unbroken)
torch.testing.assert_close(run("stock", stock=True), unbroken, rtol=0, atol=1e-6)
os._exit(0)
"""


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_give_the_stock_run(tmp_path):
    env = {"GROUP_RANK": "0"}
    killed = launch(2, "-c", ON_RANKS, "kill", cwd=tmp_path, env=env, check=False)
    assert -9 in [code for code, _ in killed], killed
    launch(2, "-c", ON_RANKS, "resume", cwd=tmp_path, env=env)
    assert sorted(os.listdir(tmp_path / "run/last.ckpt")) == ["checkpoint-4", "checkpoint-6"]  # noqa: PTH208


class Averaged(lightning.LightningModule):
    def __init__(self, *, frozen):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        self.layers[1].requires_grad_(not frozen)

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return stepwell.AdamW([p for p in self.parameters() if p.requires_grad], ema_decay=0.9)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("way", ["callback", "plugin", "stock"])
def test_an_export_has_the_masters_and_the_ema_or_is_refused(tmp_path, way, frozen):
    options = {"callback": {"callbacks": [Stepwell()]}, "plugin": {"plugins": [CheckpointIO()]}}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        max_epochs=1, precision="bf16-true", **quiet, **options.get(way, {})
    )
    trainer.fit(module := Averaged(frozen=frozen), torch.utils.data.DataLoader(DATA, 4))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert stepwell.inspect_checkpoints(path)[0].has_masters
    for ema, value in enumerate([trainer.optimizers[0].master, trainer.optimizers[0].average]):
        export = partial(stepwell.export_checkpoint, path, tmp_path / str(ema), dtype=torch.float32)
        if frozen and way != "callback":  # two of three layers of one shape, by position
            with pytest.raises(stepwell.CheckpointError, match="does not say which weights"):
                export(ema=bool(ema))
            continue
        found = load_file(export(ema=bool(ema))[0])
        for name, param in module.named_parameters():
            assert_same_bits(found[name], value(param) if param.requires_grad else param.float())
