"""An optimizer's state, keyed by the names of its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepwell.checkpoint.entries.base import Restore, state_files
from stepwell.checkpoint.entries.flat import by_model_names, for_holders
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.native import NativeReader
from stepwell.distributed.shards import is_dtensor, is_plain, local, shard_of
from stepwell.distributed.topology import Topology
from stepwell.precision.fields import field_shard
from stepwell.runtime.named import (
    Names,
    check_same_names,
    group_names,
    load_named_state_dict,
    named_state_dict,
)


@dataclass(frozen=True)
class OptimizerEntry:
    kind: ClassVar[str] = "optimizer"
    per_rank: ClassVar[bool] = False
    stem: str
    target: torch.optim.Optimizer
    names: Names
    topology: Topology

    def files(self) -> Files:
        named = named_state_dict(self.target, self.names)
        return state_files(self.stem, by_model_names(named, self.target, self.names, self.topology))

    def prepare(self, saved: NativeReader) -> Restore:
        target, names = self.target, self.names
        state = for_holders(saved.state(self.stem, lazily=True), target, names)
        check_same_names({name for group in group_names(target, names) for name in group}, state)
        return lambda: load_named_state_dict(
            target, names, placed(state, target, names), assign=True
        )


def placed(saved: Mapping[str, Any], optimizer: torch.optim.Optimizer, names: Names) -> Any:
    """A named state dict with its tensors read, into the optimizer's own tensors where they fit.

    For a sharded parameter, only this rank's block is read.
    """
    params, states = {name: param for param, name in names.items()}, {}
    for name, state in saved["state"].items():
        if (param := params.get(name)) is not None and isinstance(state, dict):
            live = optimizer.state.get(param, {})
            state = {key: _read(value, live.get(key), param) for key, value in state.items()}
        states[name] = read_all(state)
    return read_all({**saved, "state": {}}) | {"state": states}


def _read(value: Any, live: object, param: Tensor) -> Any:
    if not isinstance(value, LazyTensor) or (not value.shape and not is_dtensor(live)):
        return value
    is_alike = isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if isinstance(live, Tensor) and is_alike and is_plain(local(live)):
        return value.read_into(live)
    if (shard := shard_of(param)) and (cut := field_shard(shard, value.shape)):
        return value.read_block(cut, local(param).device)
    return value if param.is_cpu else value.read().to(param.device)
