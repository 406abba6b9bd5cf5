"""Lightning's checkpoint, which is one dict, as the state of a `Checkpoints`, and back."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn

from stepwell.checkpoint.host import LIGHTNING_ENTRY, NativeRun, is_storable
from stepwell.errors import listing, warn
from stepwell.names import canonical

_HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"
_CLASSES = "hparams_type", "datamodule_hparams_type"
_TAG = "stepwell.type"


class _Weights(nn.Module):
    """A state dict in the guise of a module, so that every tool finds the weights as the model."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(self._tensors)


class _Fixed:
    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)


def to_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in checkpoint.items() if key not in _CLASSES}
    weights = rest.get("state_dict", {})
    tensors = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    if weights:  # each tensor leaves its name behind, which keeps the order and any prefixes
        rest["state_dict"] = {
            key: {_TAG: "weight", "value": canonical(key)} if key in tensors else value
            for key, value in weights.items()
        }
        versions = vars(weights).get("_metadata") if isinstance(weights, OrderedDict) else None
        rest["state_dict_metadata"] = versions
    for key in _HYPERPARAMETERS:
        if key in rest:
            rest[key] = _storable(rest[key])
    return {"model": _Weights(tensors), LIGHTNING_ENTRY: _Fixed(rest)}


def from_saved(saved: NativeRun) -> dict[str, Any]:
    weights = saved.weights("model")
    checkpoint: dict[str, Any] = saved.state(f"state/{LIGHTNING_ENTRY}")
    read = cache(lambda name: weights.tensors[name].read())  # so that tied weights stay tied
    for key, value in checkpoint.get("state_dict", {}).items():
        if type(value) is dict and value.get(_TAG) == "weight":
            checkpoint["state_dict"][key] = read(
                weights.aliases.get(value["value"], value["value"])
            )
    if (versions := checkpoint.pop("state_dict_metadata", None)) is not None:
        checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
        vars(checkpoint["state_dict"])["_metadata"] = versions
    return checkpoint


def _storable(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """A resume does not use the hyperparameters, so an object among them must not stop a save."""
    if is_storable(hyperparameters):
        return hyperparameters
    kept = {name: value for name, value in hyperparameters.items() if is_storable(value)}
    if dropped := [name for name in hyperparameters if name not in kept]:
        warn(
            f"checkpoints hold no pickles, and leave out the hyperparameter {listing(dropped)}; "
            "name it in save_hyperparameters(ignore=...), and pass it to load_from_checkpoint"
        )
    return kept
