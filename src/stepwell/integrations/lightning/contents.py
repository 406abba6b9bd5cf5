"""Lightning's checkpoint, which is one dict, as the state of a `Checkpoints`, and back."""

import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from lightning.pytorch.utilities import AttributeDict
from torch import Tensor, nn

from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.native import NativeReader
from stepwell.errors import CheckpointError, listing, warn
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
            rest[key] = _storable(_tagged(rest[key]))
    return {"model": _Weights(tensors), "lightning": _Fixed(_tagged(rest))}


def from_reader(saved: NativeReader) -> dict[str, Any]:
    weights, read = saved.weights("model"), dict[str, Tensor]()

    def untagged(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(untagged, value))
        if type(value) not in (dict, OrderedDict):
            return value
        match value.get(_TAG):
            case "weight":
                name = weights.aliases.get(value["value"], value["value"])
                if name not in read:
                    read[name] = weights.tensors[name].read()
                return read[name]
            case "path":
                return Path(value["value"])
            case "namespace":
                return Namespace(**untagged(value["value"]))
            case "attributes":
                return AttributeDict(untagged(value["value"]))
            case "omegaconf":
                from omegaconf import OmegaConf

                return OmegaConf.create(value["value"])
        return type(value)({key: untagged(item) for key, item in value.items()})

    checkpoint: dict[str, Any] = untagged(saved.state("state/lightning"))
    if (versions := checkpoint.pop("state_dict_metadata", None)) is not None:
        checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
        vars(checkpoint["state_dict"])["_metadata"] = versions
    return checkpoint


def _tagged(value: Any) -> Any:
    """With plain data for the classes that hyperparameters and callbacks commonly hold."""
    if type(value) in (list, tuple):
        return type(value)(map(_tagged, value))
    if type(value) in (dict, OrderedDict):
        return type(value)({key: _tagged(item) for key, item in value.items()})
    if isinstance(value, PurePath):
        return {_TAG: "path", "value": str(value)}
    if type(value) is Namespace:
        return {_TAG: "namespace", "value": _tagged(vars(value))}
    if isinstance(value, AttributeDict):
        return {_TAG: "attributes", "value": _tagged(dict(value))}
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.Container):
        return {_TAG: "omegaconf", "value": omegaconf.OmegaConf.to_container(value, resolve=True)}
    return value


def _storable(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """A resume does not use the hyperparameters, so an object among them must not stop a save."""
    kept = {}
    for name, value in hyperparameters.items():
        try:
            encode(value, name)
        except CheckpointError:
            continue
        kept[name] = value
    if dropped := [name for name in hyperparameters if name not in kept]:
        warn(
            f"checkpoints hold no pickles, and leave out the hyperparameter {listing(dropped)}; "
            "name it in save_hyperparameters(ignore=...), and pass it to load_from_checkpoint"
        )
    return kept
