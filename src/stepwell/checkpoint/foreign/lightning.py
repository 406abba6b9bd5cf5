"""Lightning's `.ckpt` files: one archive with the weights, the optimizers and the progress."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import PureWindowsPath
from typing import Any, Self

from stepwell.checkpoint.foreign.states import Progress, TrainingState
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.pickles import ANY_CLASS, check_archive, load_archive, mentions
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.saved import HIDDEN, State, Trained
from stepwell.checkpoint.stores.paths import DamagedError, Location, matching
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.errors import CheckpointError
from stepwell.names import canonical
from stepwell.runtime.state_dicts import unpack

ENTRY = "lightning"
"""In a checkpoint that stepwell's plugin saved, the entry with the rest of Lightning's dict."""
NAMES = "stepwell_parameter_names"
"""The key in that dict for each optimizer's parameters, by the model's names."""
AVERAGES = "stepwell_buffer_averages"
"""The key in that dict for the EMA of the model's float buffers."""
_MARK = "pytorch-lightning_version"
_LIKE_WEIGHTS = *HIDDEN, "ema", "z"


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
            return cls(path) if mentions(path, _MARK) else None
        except DamagedError:
            return cls(path) if path.suffix == ".ckpt" else None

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

    def weights(self, entry: str | None = None) -> Weights:
        state = self._content.get("state_dict")
        items = state.items() if isinstance(state, dict) else ()
        if not (
            tensors := {
                name: value
                for name, value in items
                if isinstance(value, LazyTensor) and type(name) is str
            }
        ):
            raise CheckpointError(f"{self.path} holds no weights; name a model's checkpoint")
        return Weights(tensors)

    def optimizers(self, entry: str | None = None, *, tensors: bool = True) -> Iterator[Trained]:
        return optimizers_in(self._content, self.weights(), self.path, named=tensors)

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
        with untrusted(self.path):
            return dict(load_archive(self.path, allowed=ANY_CLASS))


def weights_key(content: State) -> str | None:
    """Where the dict has the model's weights. In Fabric's, the user chooses the keys."""
    return next(
        (key for key in ("state_dict", "model") if isinstance(content.get(key), dict)), None
    )


def optimizer_states(content: State) -> list[State]:
    """Fabric's dict has them at its top."""
    if "optimizer_states" in content:
        return list(content["optimizer_states"] or ())
    dicts = (each for each in content.values() if isinstance(each, dict))
    return [each for each in dicts if each.keys() >= {"state", "param_groups"}]


def optimizers_in(
    content: State, weights: Weights, path: Location, *, named: bool
) -> Iterator[Trained]:
    """Those in Lightning's dict that hold masters or averages. Lightning saves them by position."""
    for index, saved in enumerate(optimizer_states(content)):
        state, groups = saved["state"], unpack(saved)["param_groups"]
        if not any(key in each for each in state.values() for key in _LIKE_WEIGHTS):
            continue
        keys = [key for group in groups for key in group["params"]]
        if NAMES in content or not named:
            given = content[NAMES][index] if named else keys
        else:
            order = [
                canonical(key) if key not in weights.tensors else key
                for key in content.get(weights_key(content) or "", ())
            ]
            given = [
                n
                for g in groups
                for n in g.get("param_names") or _by_shape(g, state, order, weights, path)
            ]
        names = dict(zip(keys, given, strict=True))
        groups = [{**group, "params": [names[key] for key in group["params"]]} for group in groups]
        yield Trained(None, {"state": {names[k]: state[k] for k in state}, "param_groups": groups})
    if named and AVERAGES in content:  # as if an optimizer had kept them
        state = {name: {"ema": each} for name, each in content[AVERAGES]["values"].items()}
        yield Trained(None, {"state": state, "param_groups": [{"params": list(state)}]})


def _by_shape(
    group: State, states: State, order: list[str], weights: Weights, path: Location
) -> list[str]:
    """The names of a group's parameters, if their shapes fit the model's order in only one way."""
    shapes = {
        name: tensor.shape
        for name in order
        if (tensor := weights.tensors.get(name)) and tensor.dtype.is_floating_point
        if not name.endswith(("running_mean", "running_var"))
    }
    own = (states.get(key, {}) for key in group["params"])
    wanted = [next((s[key].shape for key in _LIKE_WEIGHTS if key in s), None) for s in own]

    def matched(step: int) -> list[str]:
        names = iter(list(shapes)[::step])
        found = (next((n for n in names if w in (None, shapes[n])), "") for w in wanted[::step])
        return list(found)[::step]

    if "" in (first := matched(1)) or first != matched(-1):
        raise CheckpointError(
            f"{path} does not say which weights its optimizer's masters and averages belong to; "
            "resume it with the Stepwell callback and save again, or export the weights as they are"
        )
    return first


def _age(saved: Lightning) -> tuple[float, bool]:
    """A damaged file counts as the newest, so that a resume says why it passes over it."""
    try:
        return saved.step or 0, saved.path.name.startswith("last")
    except DamagedError:
        return float("inf"), True
