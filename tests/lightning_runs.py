"""A tiny Lightning run with dropout and shuffled data, for one process and for several ranks."""

import os
import signal
from functools import partial
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import stepwell
from stepwell.integrations.lightning import Stepwell

DATA = torch.sin(torch.arange(16 * 4.0)).view(16, 4)


class KilledError(Exception):
    pass


class Net(lightning.LightningModule):
    def __init__(self, library="stepwell", folder=Path("data"), **options):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.layers[0].bias = None  # before a norm, its gradient is only rounding error
        self.head = nn.Linear(4, 4)
        self.head.weight = self.layers[0].weight

    def training_step(self, batch):
        return (self.head(self.layers(batch)) - batch).square().sum()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        options = {key: self.hparams[key] for key in self.hparams.keys() - {"library", "folder"}}
        kind = stepwell.AdamW if self.hparams.library == "stepwell" else torch.optim.AdamW
        optimizer = kind(self.parameters(), lr=1e-2, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Kill(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.step:
            raise KilledError


class At(lightning.Callback):
    """Does something in the middle of the update that makes `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            self.action()


def signal_at(step, number=signal.SIGTERM):
    return At(step, lambda: signal.raise_signal(number))


def fit(
    out,
    *,
    start=None,
    kill=None,
    stock=False,
    saving=(),
    loader=None,
    net=(),
    kind=Net,
    ours=(),
    also=(),
    **options,
):
    torch.manual_seed(0)
    module = kind("torch" if stock else "stepwell", **dict(net))
    torch.manual_seed(int(os.environ.get("RANK", 0)) + (1 if start is None else 9))
    saver = ModelCheckpoint(
        out, **{"save_last": True, "enable_version_counter": False, **dict(saving)}
    )
    settings = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"max_epochs": 3, "accelerator": "cpu", "gradient_clip_val": 0.5, **options}
    callbacks = [saver, Kill(kill), *also, *([] if stock else [Stepwell(**dict(ours))])]
    trainer = lightning.Trainer(callbacks=callbacks, **settings)
    train = DataLoader(DATA, 4, shuffle=True) if loader is None else loader()
    trainer.fit(module, train, DataLoader(DATA[:4], 2), ckpt_path=start)
    return trainer


def weights(trainer):
    return dict(trainer.lightning_module.state_dict())


SEEN = []


class Recording(Net):
    def training_step(self, batch):
        SEEN.extend([batch] if self.training else [])
        return self.head(batch).square().mean()

    def predict_step(self, batch):
        return batch


def leg(batch_size, **options):
    """Of a run on stepwell's loader, whose batches `SEEN` then has."""
    saving, SEEN[:] = {"every_n_train_steps": 1}, []
    loader = partial(stepwell.DataLoader, DATA[:13], batch_size, True)
    return fit("lightning", kind=Recording, loader=loader, saving=saving, max_epochs=2, **options)
