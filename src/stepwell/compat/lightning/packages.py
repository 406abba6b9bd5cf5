"""Lightning's two packages, `lightning.pytorch` and `pytorch_lightning`, which share no class."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING, Any

_OLDEST = 2, 6


def _is_usable(package: str) -> bool:
    if find_spec(top := package.partition(".")[0]) is None:
        return False
    return tuple(map(int, version(top).split(".")[:2])) >= _OLDEST


PACKAGES = list(filter(_is_usable, ["lightning.pytorch", "pytorch_lightning"]))
if not PACKAGES:
    raise ModuleNotFoundError(
        "stepwell needs lightning or pytorch-lightning, from 2.6 up; run: pip install "
        "'stepwell[lightning]'",
        name="lightning",
    )


def _import_all() -> None:
    """Each package makes its own logger the one for both. That of the program's package stays."""
    shared = vars(import_module("lightning_utilities.core.rank_zero"))
    own = {"log": shared["log"]} if any(map(sys.modules.__contains__, PACKAGES)) else {}
    for package in reversed(PACKAGES):
        import_module(package)
    shared.update(own)


_import_all()


def in_each(module: str, *names: str) -> tuple[Any, ...]:
    """The classes or functions of these names, from each package that is installed."""
    modules = [import_module(f"{package}.{module}") for package in PACKAGES]
    return tuple(attrgetter(name)(each) for each in modules for name in names)


def beside(trainer: object, module: str, name: str) -> Any:
    """The class or function of this name, from the trainer's own package."""
    pairs = zip(in_each("trainer", "Trainer"), in_each(module, name), strict=True)
    return next(found for kind, found in pairs if isinstance(trainer, kind))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningDataModule as LightningDataModule
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint as ModelCheckpoint
    from lightning.pytorch.plugins import CheckpointIO as CheckpointIO
else:

    class Callback(*in_each("callbacks", "Callback")):
        """A callback to either package."""

    class CheckpointIO(*in_each("plugins", "CheckpointIO")):
        """A plugin to either package, and to its Fabric."""

    # These only annotate.
    LightningDataModule, LightningModule, *_ = in_each(
        "core", "LightningDataModule", "LightningModule"
    )
    ModelCheckpoint, *_ = in_each("callbacks", "ModelCheckpoint")
    Trainer, *_ = in_each("trainer", "Trainer")


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    kinds = in_each("callbacks", "ModelCheckpoint")
    return [each for each in trainer.callbacks if isinstance(each, kinds)]  # type: ignore[attr-defined]
