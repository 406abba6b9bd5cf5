"""Lightning's checkpoint, which is one dict, as the state of a `Checkpoints`, and back.

The weights become the entry "model", and leave their names behind in the dict. That keeps their
order and any prefixes. The rest of the dict is one entry.
"""

import time
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoint.host import LIGHTNING_ENTRY, NativeRun, lightning_weights_key
from stepwell.integrations.lightning import hyperparameters
from stepwell.names import canonical

SAVED_AT = "stepwell_saved_at"
"""The key for the time of the save. A bucket's folders have none, so the dict carries it."""
_TAG, _VERSIONS = "stepwell.type", "state_dict_metadata"


class Rest:
    """All of the dict that no other entry holds."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = dict(state)


class _Weights(nn.Module):
    """A state dict in the guise of a module, so that every tool finds the weights as the model."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(self._tensors)


def to_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    tensors = _plain_weights(checkpoint)
    return {"model": _Weights(tensors), LIGHTNING_ENTRY: Rest(_without(checkpoint, tensors))}


def rest_beside(
    checkpoint: Mapping[str, Any], model: nn.Module, optimizers: Mapping[int, str]
) -> dict[str, Any]:
    """For a state that has the live `model`, and the `optimizers` at these places by these names.

    A weight that a hook has put in place of the model's stays in the dict.
    """
    live = _plain_weights({"state_dict": model.state_dict()})
    tensors = {
        name: tensor
        for name, tensor in _plain_weights(checkpoint).items()
        if name in live and _memory(tensor) == _memory(live[name])
    }
    rest = _without(checkpoint, tensors)
    if "optimizer_states" in rest:
        rest["optimizer_states"] = [
            {_TAG: "optimizer", "value": optimizers[place], "state": {}, "param_groups": []}
            if place in optimizers
            else state
            for place, state in enumerate(rest["optimizer_states"])
        ]
    return rest


def from_saved(saved: NativeRun) -> dict[str, Any]:
    weights = saved.weights("model")
    checkpoint: dict[str, Any] = saved.state(f"state/{LIGHTNING_ENTRY}")
    checkpoint.pop(SAVED_AT, None)
    read = cache(lambda name: weights.tensors[name].read())  # so that tied weights stay tied
    if key := lightning_weights_key(checkpoint):
        for name, value in checkpoint[key].items():
            if _is_reference(value, "weight"):
                checkpoint[key][name] = read(weights.aliases.get(value["value"], value["value"]))
    if (versions := checkpoint.pop(_VERSIONS, None)) is not None and key:
        checkpoint[key] = OrderedDict(checkpoint[key])
        vars(checkpoint[key])["_metadata"] = versions
    if isinstance(states := checkpoint.get("optimizer_states"), list):
        states[:] = [
            saved.state(f"state/{each['value']}") if _is_reference(each, "optimizer") else each
            for each in states
        ]
    hyperparameters.restore(checkpoint)
    return checkpoint


def _without(checkpoint: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    rest = {**hyperparameters.storable(checkpoint), SAVED_AT: time.time()}
    if (key := lightning_weights_key(rest)) and (weights := rest[key]):
        rest[key] = {
            name: {_TAG: "weight", "value": canonical(name)} if name in tensors else value
            for name, value in weights.items()
        }
        if isinstance(weights, OrderedDict):
            rest[_VERSIONS] = vars(weights).get("_metadata")
    return rest


def _plain_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    weights = checkpoint[key] if (key := lightning_weights_key(checkpoint)) else {}
    return {name: value for name, value in weights.items() if _is_plain(name, value)}


def _is_plain(name: object, value: object) -> bool:
    """Whether a module's entry keeps it as one tensor under its name."""
    if not isinstance(name, str) or name.endswith("_extra_state") or not isinstance(value, Tensor):
        return False
    is_dense = value.layout is torch.strided and not value.is_quantized
    return is_dense and type(value) in (Tensor, nn.Parameter)


def _memory(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_reference(value: object, kind: str) -> bool:
    return type(value) is dict and value.get(_TAG) == kind
