"""Where a Lightning run goes on from, and that it then ends as an unbroken one does."""

import os
import shutil
import signal
from functools import partial
from importlib import import_module

import fsspec
import lightning
import pytest
import stores
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning_runs import DATA, KilledError, Net, fit, signal_at, weights
from ranks import launch
from support import assert_same_bits
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import stepwell
from stepwell.integrations.lightning import CheckpointIO, Stepwell

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Noisy(data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + torch.randn(4)


class Stream(data.IterableDataset):
    """It keeps its position only for a loader or a data module that asks for it."""

    at = 0

    def __iter__(self):
        while self.at < len(DATA):
            self.at += 1
            yield Noisy()[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Demanding(Net):
    """Its validation draws numbers, and its rate follows the mean loss of each epoch."""

    def training_step(self, batch):
        self.log("mean", loss := super().training_step(batch), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("loss", torch.rand(()))

    def on_train_epoch_start(self):
        torch.rand(())

    def configure_optimizers(self):
        (optimizer,), schedules = super().configure_optimizers()
        plateau = ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.9)
        return [optimizer], [*schedules, {"scheduler": plateau, "monitor": "mean"}]


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "plain": lambda: data.DataLoader(Noisy(), 4, shuffle=True),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True, generator=seeded()),
    "ours": lambda: stepwell.DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: data.DataLoader(Noisy(), 4, shuffle=True, generator=seeded()),
    "stream": lambda: data.DataLoader(Stream(), 4),
    "stateful stream": lambda: StatefulDataLoader(Stream(), 4),
    "stateful sampler": lambda: StatefulDataLoader(
        DATA, 4, sampler=StatefulDistributedSampler(DATA, 1, 0)
    ),
    "workers": lambda: data.DataLoader(Noisy(), 4, shuffle=True, num_workers=1),
    "persistent": lambda: data.DataLoader(DATA, 4, True, num_workers=1, persistent_workers=True),
}
SLOW = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ("plain", {}),
        ("stateful", {"max_steps": 11}),
        *(SLOW(name, {}) for name in list(LOADERS)[2:]),
        SLOW("plain", {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=str,
)
def test_a_run_goes_on_exactly_from_any_hook_that_saves(tmp_path, loader, options):
    every = partial(ModelCheckpoint, filename="{step}", save_top_k=-1)
    savers = [
        every(tmp_path / "batch", every_n_train_steps=2),
        every(tmp_path / "validation", save_on_train_epoch_end=False, monitor="loss"),
    ]
    run = partial(fit, kind=Demanding, loader=LOADERS[loader], **options)
    saving = {"filename": "{step}", "save_top_k": -1, "save_on_train_epoch_end": True}
    unbroken = run(tmp_path / "epoch", also=savers, saving=saving | {"save_last": False})
    for name in (
        "batch/step=2",
        "batch/step=6",
        "batch/step=8",
        "validation/step=8",
        "epoch/step=8",
    ):
        unsaved = {"save_top_k": 0, "save_last": False}
        with pytest.warns(match="callbacks used to create the checkpoint"):
            resumed = run(tmp_path / "new", start=tmp_path / f"{name}.ckpt", saving=unsaved)
        assert resumed.global_step == unbroken.global_step, name
        assert_same_bits(weights(resumed), weights(unbroken), name)


def test_a_run_that_max_steps_ended_within_an_epoch_can_be_extended(tmp_path):
    fit(tmp_path / "run", max_steps=6, limit_val_batches=0)
    extended = fit(tmp_path / "run", start="last", limit_val_batches=0)
    assert_same_bits(weights(extended), weights(fit(tmp_path / "whole", limit_val_batches=0)))


def test_a_resume_between_epochs_takes_no_batch_twice_or_in_vain(tmp_path):
    fit(tmp_path, max_epochs=1, loader=lambda: iter(DATA.split(4)))
    assert (
        fit(tmp_path, start="last", max_epochs=2, loader=lambda: iter(DATA.split(4))).global_step
        == 8
    )


def test_a_resumed_run_does_not_save_amid_an_accumulation(tmp_path):
    accumulation = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 2})
    run = partial(fit, also=[accumulation], saving={"every_n_train_steps": 1})
    for start in (None, "last"):
        with pytest.raises(KilledError):
            run(tmp_path / "run", start=start, kill=3)
    assert_same_bits(weights(run(tmp_path / "run", start="last")), weights(run(tmp_path / "whole")))


def test_data_that_begins_elsewhere_is_refused_or_else_not_skipped(tmp_path):
    with pytest.raises(KilledError):
        fit(
            tmp_path,
            kill=2,
            saving={"every_n_train_steps": 2},
            loader=lambda: data.DataLoader(DATA, 4),
        )
    seen = []
    also = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: seen.append(batch)
    )
    rest = partial(data.DataLoader, DATA.roll(8, 0), 4)
    run = partial(fit, tmp_path, start="last", also=[also], max_epochs=1)
    with pytest.raises(stepwell.CheckpointError, match=r'cannot be replayed.*restart=\["data"\]'):
        run(loader=rest)
    with pytest.raises(stepwell.CheckpointError, match="with other ranks or batches"):
        run(loader=partial(data.DataLoader, DATA, 2))
    run(loader=rest, ours={"restart": ["data"]})
    assert_same_bits(torch.cat(seen), DATA[8:])


@pytest.mark.parametrize(("saved_at", "size"), [(2, 2), (2, 8), (4, 2), (5, 3)])
def test_our_loader_goes_on_with_another_batch_size(tmp_path, saved_at, size):
    seen, validated = [], set()
    also = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: seen.append(batch),
        on_validation_end=lambda trainer, module: validated.add(sum(map(len, seen))),
    )
    run = partial(fit, tmp_path, also=[also], max_epochs=2, saving={"every_n_train_steps": 1})
    with pytest.raises(KilledError):
        run(kill=saved_at, loader=partial(stepwell.DataLoader, DATA, 4, True))
    seen.pop()
    run(start="last", loader=partial(stepwell.DataLoader, DATA, size, True))
    unbroken = stepwell.DataLoader(DATA, 16, True)
    assert_same_bits(torch.cat(seen), torch.cat([*unbroken, *unbroken]))
    assert validated == {0, 16, 32}


def test_our_loader_validates_and_predicts_on_all_of_its_data(tmp_path):
    class Echo(Net):
        seen = 0

        def validation_step(self, batch):
            self.seen += len(batch) * (not self.trainer.sanity_checking)

        def predict_step(self, batch):
            return batch

        def predict_dataloader(self):
            return stepwell.DataLoader(DATA, batch_size=5)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, module = lightning.Trainer(max_epochs=2, **quiet), Echo()
    trainer.fit(module, stepwell.DataLoader(DATA, 4, True), stepwell.DataLoader(DATA, 3, True))
    assert module.seen == 32
    for loader in (None, stepwell.DataLoader(DATA, 5)):
        assert_same_bits(torch.cat(trainer.predict(module, loader)), DATA)


def interrupted(folder, step, **options):
    with pytest.raises(SystemExit) as ending:
        fit(folder, also=[signal_at(step)], **options)
    assert ending.value.code == 128 + signal.SIGTERM


@pytest.mark.parametrize("step", [SLOW(1), 6, SLOW(8)])
def test_sigterm_saves_by_default_and_the_job_goes_on_from_there(tmp_path, step):
    handler = signal.getsignal(signal.SIGTERM)
    interrupted(tmp_path / "run", step, start="last")
    assert signal.getsignal(signal.SIGTERM) == handler
    (saved,) = stepwell.inspect_checkpoints(tmp_path / "run/stepwell_run")
    assert saved.step == step
    with pytest.raises(stepwell.CheckpointError, match=r"earlier run; go on .*ckpt_path='last'"):
        fit(tmp_path / "run")
    resumed = fit(tmp_path / "run", start="last")
    assert resumed.ckpt_path == str(tmp_path / "run/stepwell_run")
    assert_same_bits(weights(resumed), weights(fit(tmp_path / "whole", start="last")))
    assert fit(tmp_path / "run", start="last").ckpt_path == str(tmp_path / "run/last.ckpt")


def test_a_branch_goes_on_from_its_own_save_unless_it_overwrites(tmp_path):
    fit(tmp_path / "trunk", max_epochs=1)
    run = partial(fit, tmp_path / "branch", start=tmp_path / "trunk/last.ckpt", max_epochs=2)
    interrupted(*run.args, 6, **run.keywords)
    assert run().ckpt_path == str(tmp_path / "branch/stepwell_run")
    assert run(ours={"checkpoints": {"overwrite": True}}).ckpt_path == tmp_path / "trunk/last.ckpt"
    assert not list(tmp_path.glob("branch/stepwell_run/checkpoint-*"))


def test_a_requeue_passes_over_a_save_that_was_killed(tmp_path, monkeypatch):
    trainer = fit(tmp_path / "run", max_epochs=1)
    trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
    with monkeypatch.context() as killed:
        killed.setattr(os, "fsync", lambda _: os.close(-1))
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(stepwell.CheckpointError):
            trainer.save_checkpoint(tmp_path / "hpc_ckpt_2.ckpt")
    (leftover,) = tmp_path.glob(".hpc*")
    assert "hpc_ckpt_" not in leftover.name  # from which Lightning numbers its next save
    (tmp_path / ".hpc_ckpt_2.ckpt.staging-0123abcd").mkdir()  # as an earlier release left it
    resumed = fit(tmp_path / "run", start="hpc", default_root_dir=tmp_path, max_epochs=2)
    assert resumed.ckpt_path == str(tmp_path / "hpc_ckpt_1.ckpt")


def test_slurms_signal_saves_between_steps_before_it_requeues(tmp_path, monkeypatch):
    unbroken, requeued = fit(tmp_path / "whole"), []

    def scontrol(command):
        requeued.append(stepwell.inspect_checkpoints(tmp_path / "hpc_ckpt_1.ckpt")[0].step)
        raise KilledError

    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol)
    monkeypatch.setattr(os, "environ", {**os.environ, "SLURM_NTASKS": "1", "SLURM_JOB_ID": "7"})
    os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    ours = {"checkpoints": {"background": True}}
    run = partial(fit, tmp_path / "run", default_root_dir=tmp_path, ours=ours)
    with pytest.raises(KilledError):
        run(also=[signal_at(6, signal.SIGUSR1)], plugins=[SLURMEnvironment()])
    assert requeued == [6]
    assert_same_bits(weights(resumed := run(plugins=[SLURMEnvironment()])), weights(unbroken))
    assert resumed.ckpt_path == str(tmp_path / "hpc_ckpt_1.ckpt")


def test_last_is_found_while_its_link_dangles(tmp_path):
    with pytest.raises(KilledError):
        fit(tmp_path, kill=9, saving={"save_last": "link"})
    (tmp_path / "last.ckpt").unlink()
    (tmp_path / "last.ckpt").symlink_to("epoch=0-step=4.ckpt")
    resumed = fit(tmp_path, start="last", saving={"save_last": "link"})
    assert resumed.ckpt_path == str(tmp_path / "epoch=1-step=8.ckpt")


class Unlisted(fsspec.AbstractFileSystem):
    """Stands for s3fs, which `ModelCheckpoint` asks only whether its names are taken."""

    protocol = "s3"

    def ls(self, path, detail=True, **options):
        raise FileNotFoundError(path)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["callback", "plugin"])
def test_last_is_found_in_a_bucket(tmp_path, monkeypatch, way):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "s3", Unlisted)
    with stores.moto() as port:
        url, options = stores.new_url(), {"storage_options": stores.s3_options(port)}
        given = {"ours": options}
        if way == "plugin":
            given = {"stock": True, "plugins": [CheckpointIO(**options)]}
        with pytest.raises(KilledError):
            fit(url, kill=5, start="last", **given)
        resumed = fit(url, start="last", **given)
    assert resumed.ckpt_path == f"{url}/last.ckpt"
    if way == "callback":
        assert_same_bits(weights(resumed), weights(fit(tmp_path, start="last")))


def test_the_callback_may_come_from_the_module(tmp_path):
    class Equipped(Net):
        def configure_callbacks(self):
            return Stepwell()

    interrupted(tmp_path, 6, kind=Equipped, stock=True)
    resumed = fit(tmp_path, start="last", kind=Equipped, stock=True)
    assert resumed.ckpt_path == str(tmp_path / "stepwell_run")


JOB = """
import os, signal, sys
from functools import partial
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning_runs import fit, signal_at, weights
from support import assert_same_bits

size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
ranks = {"devices": size, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
unbroken = partial(fit, saving={"every_n_train_steps": 2}, max_epochs=3 * size)
unbroken = partial(unbroken, **ranks) if size > 1 else unbroken
run = partial(unbroken, ours={"checkpoints": {"background": True, "every": 3, "keep": 2}})
if sys.argv[1] == "first":
    try:
        run("ended", also=[signal_at(5)] if rank == size - 1 else [])
    except SystemExit as ending:
        assert ending.code == 128 + signal.SIGTERM
        run("killed", also=[signal_at(10, signal.SIGKILL)])
else:
    expected = weights(unbroken("unbroken"))
    for name in ("ended", "killed"):
        resumed = run(name, start="last")
        assert resumed.ckpt_path is not None
        assert_same_bits(weights(resumed), expected, name)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_background_saves_survive_sigterm_and_sigkill(tmp_path, size):
    job = partial(launch, size, "-c", JOB, cwd=tmp_path, env={"GROUP_RANK": "0"})
    first = job("first", check=False)
    assert -signal.SIGKILL in [code for code, _ in first], first
    assert stepwell.inspect_checkpoints(tmp_path / "ended/stepwell_run")[-1].step == 5
    job("again")
