"""Lightning's `.ckpt` files: one archive with the weights, the optimizers and the progress."""

import zipfile
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import PureWindowsPath
from typing import Any, Self

import torch

from stepwell.checkpoint.foreign.trainer import Progress, TrainingState
from stepwell.checkpoint.format import limits
from stepwell.checkpoint.format.lazy import LazyTensor, OnDisk
from stepwell.checkpoint.format.pickles import check_archive, parsing
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.saved import Check, Weights
from stepwell.checkpoint.stores.manifest import DamagedError
from stepwell.checkpoint.stores.paths import Location, matching
from stepwell.compat.archives import index_of, load_inertly
from stepwell.errors import CheckpointError

_MARK = "pytorch-lightning_version"


class Lightning(TrainingState):
    """Hyperparameters may be objects of any class, such as Hydra's. None of them is built."""

    kind = "lightning"

    def __init__(self, path: Location) -> None:
        super().__init__(path.parent)
        self.path = path

    @classmethod
    def at(cls, path: Location) -> Self | None:
        """A `.ckpt` file that is cut short counts too, so that it is reported as damaged."""
        if path.suffix in (".json", ".safetensors"):
            return None
        try:
            with parsing(path) as file:
                is_zip = file.read(2) == b"PK"
                if is_zip and not zipfile.is_zipfile(file):
                    raise zipfile.BadZipFile
                index = index_of(file, limits.INDEX_BYTES) or b""
        except DamagedError:
            return cls(path) if path.suffix == ".ckpt" else None
        return cls(path) if _MARK.encode() in index else None

    @classmethod
    def listed(cls, folder: Location) -> list[Location]:
        """The files in a `ModelCheckpoint`'s folder, or in the logger's above it, oldest first."""
        paths = matching(folder, "*.ckpt") or matching(folder, "checkpoints/*.ckpt")
        found = [each for path in paths if path.is_file() and (each := cls.at(path))]
        return [each.path for each in sorted(found, key=_age)]

    @property
    def step(self) -> int | None:
        return step if isinstance(step := self._content.get("global_step"), int) else None

    @property
    def progress(self) -> Progress:
        epoch = self._content.get("epoch")
        return Progress(epoch=epoch if isinstance(epoch, int) else None)

    @property
    def metrics(self) -> dict[str, float | None]:
        scores = ((each["monitor"], each.get("current_score")) for each in self._monitors())
        return {name: float(read_all(v)) for name, v in scores if isinstance(v, LazyTensor | float)}

    @property
    def best(self) -> Location | None:
        """The file that was best when this one was written. The folder may have moved since."""
        paths = (each.get("best_model_path") for each in self._monitors())
        return next(
            (self.folder / PureWindowsPath(p).name for p in paths if p and type(p) is str), None
        )

    def weights(self) -> Weights:
        state = self._content.get("state_dict")
        items = state.items() if isinstance(state, dict) else ()
        if not (tensors := {name: value for name, value in items if isinstance(value, LazyTensor)}):
            raise CheckpointError(f"{self.path} holds no weights; name a model's checkpoint")
        return Weights(tensors)

    def checks(self) -> Sequence[Check]:
        return [partial(check_archive, self.path), self.check_placeholders]

    def files(self) -> list[Location]:
        return [self.path]

    def holds(self) -> list[str]:
        if self.why_weights_only():
            return ["weights"]
        optional = {"schedule": self.schedule(), "loss scale": self.scaler()}
        return ["weights", "step", "moments", *(name for name, state in optional.items() if state)]

    def why_weights_only(self) -> str | None:
        count = len(self._content.get("optimizer_states") or ())
        if count == 1:
            return None
        return f"{self.path} has {count or 'no'} optimizer states, and stepwell resumes from one"

    @property
    def optimizer(self) -> Mapping[str, Any]:
        return next(iter(self._content.get("optimizer_states") or ()), {})

    def schedule(self) -> Any:
        schedules = self._content.get("lr_schedulers") or []
        return schedules[0] if len(schedules) == 1 else None

    def scaler(self) -> Any:
        return self._content.get("MixedPrecision") or self._content.get("MixedPrecisionPlugin")

    def _monitors(self) -> list[Mapping[str, Any]]:
        callbacks = self._content.get("callbacks")
        states = callbacks.values() if isinstance(callbacks, dict) else ()
        return [each for each in states if isinstance(each, dict) and each.get("monitor")]

    @cached_property
    def _content(self) -> dict[str, Any]:
        with parsing(self.path) as file:
            if (index := index_of(file, limits.INDEX_BYTES)) is None:
                raise ValueError("it is no whole archive")
            return dict(load_inertly(file, index, self._tensor))

    def _tensor(
        self, offset: int, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
    ) -> LazyTensor:
        is_contiguous = torch.empty_strided(shape, stride, device="meta").is_contiguous()
        strides = None if is_contiguous else tuple(stride)
        return OnDisk(torch.Size(shape), dtype, self.path, offset, strides)


def _age(saved: Lightning) -> tuple[float, bool]:
    """A damaged file counts as the newest, so that a resume says why it passes over it."""
    try:
        return saved.step or 0, saved.path.name.startswith("last")
    except DamagedError:
        return float("inf"), True
