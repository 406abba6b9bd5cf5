"""An optimizer's state, keyed by the names of its parameters: alone, or within a Stepper's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.checkpoint.entries.base import Entry, Restore, state_files
from stepwell.checkpoint.entries.flat import by_model_names, for_holders
from stepwell.checkpoint.entries.redundancy import held_elsewhere, unconsolidated
from stepwell.checkpoint.entries.weights import place
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import read_all
from stepwell.compat import fsdp1
from stepwell.distributed.shards import Shard, by_own_shape, is_dtensor, is_plain, local, shard_of
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, listing, warn
from stepwell.names import canonical, names_of, unwrap
from stepwell.precision.fields import field_shard
from stepwell.runtime.named import (
    Names,
    by_names,
    check_same_names,
    group_names,
    has_torchs_layout,
    load_named_state_dict,
)
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.resume import note_initial_groups
from stepwell.runtime.state.fitting import Unread
from stepwell.stepper.stepper import Stepper

OWN_LAYOUT = "own_layout"
"""The key for a state dict of another shape than torch's, as a container of optimizers has."""
LOOSE = "loose_tensors"


@dataclass(frozen=True)
class OptimizerEntry(Entry):
    kind: ClassVar[str] = "optimizer"

    names: Names
    topology: Topology
    modules: Sequence[nn.Module]
    """The state's. Whatever the optimizer trains outside them is saved in this entry."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.target
        return optimizer

    @property
    def has_begun(self) -> bool:
        return bool(self.optimizer.state)

    def watch(self, *, has_begun: bool) -> None:
        note_initial_groups(self.optimizer)

    def collect(self) -> Files:
        with unconsolidated(self.optimizer):
            state = self.optimizer.state_dict()
        if has_torchs_layout(self.optimizer, state):
            state = self._by_model_names(by_names(self.optimizer, state, self.names))
        else:
            state = {"state": {}, "param_groups": [], OWN_LAYOUT: state}
        return self._files(state)

    def prepare(self, state: Any) -> Restore:
        live, saved = self.loose(), state.pop(LOOSE, {})
        if unsaved := [name for name in live if name not in saved]:
            warn(
                f"{self.name!r} trains {listing(unsaved)}, which the checkpoint does not have; "
                "it keeps its present values"
            )
        pairs = {name: (saved[name], tensor) for name, tensor in live.items() if name in saved}
        if other := [n for n, (a, b) in pairs.items() if (a.shape, a.dtype) != (b.shape, b.dtype)]:
            raise CheckpointError(
                f"{listing(other)} had another shape or dtype; build it as it was"
            )
        load = self._prepare(state)

        def restore() -> None:
            for value, tensor in pairs.values():
                place(value, tensor)
            load()

        return restore

    def _files(self, state: Mapping[str, Any]) -> Files:
        return state_files(
            self.stem(0), {**state, LOOSE: loose} if (loose := self.loose()) else state
        )

    def loose(self) -> dict[str, Tensor]:
        """The trained parameters that none of the state's modules has."""
        held = {param for module in self.modules for param in names_of(module)}
        held |= {flat for module in self.modules for flat in fsdp1.flat_parameters(module)}
        loose, optimizer = dict[str, Tensor](), self.optimizer
        for group, names in zip(
            optimizer.param_groups, group_names(optimizer, self.names), strict=True
        ):
            for param, name in zip(group["params"], names, strict=True):
                if param not in held and (param.requires_grad or optimizer.state.get(param)):
                    views = fsdp1.views_of(param) if fsdp1.is_flat_parameter(param) else []
                    parts = {self.names.get(v, f"{name}.{i}"): v for i, v in enumerate(views)}
                    loose |= parts or {name: param}
        return {name: by_own_shape(param) for name, param in loose.items()}

    def _prepare(self, state: Any) -> Restore:
        optimizer, names = self.optimizer, self.names
        if OWN_LAYOUT in state:
            if has_torchs_layout(optimizer, live := optimizer.state_dict()):
                raise CheckpointError("it was saved by another kind of optimizer; use the same")
            return lambda: optimizer.load_state_dict(_read_like(state[OWN_LAYOUT], live))
        state = for_holders(state, optimizer, names)
        check_same_names({name for group in group_names(optimizer, names) for name in group}, state)
        return lambda: load_named_state_dict(optimizer, names, self._placed(state), assign=True)

    def _by_model_names(self, named: dict[str, Any]) -> dict[str, Any]:
        return by_model_names(named, self.optimizer, self.names, self.topology)

    def _placed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A named state dict with its tensors read, into the optimizer's own where they fit.

        stepwell's optimizers read each parameter's only as they convert it, to another precision
        or device, so that the saved state is never in memory whole.
        """
        optimizer, states = self.optimizer, {}
        params = {name: param for param, name in self.names.items()}
        is_patient = isinstance(optimizer, Optimizer) and optimizer.takes_unread_state
        shards = optimizer.state_shards() if isinstance(optimizer, Optimizer) else {}
        unneeded = held_elsewhere(optimizer)
        for name, state in saved["state"].items():
            if (param := params.get(name)) in unneeded:
                continue
            if param is not None and isinstance(state, dict):
                shard = shards.get(param) or shard_of(param)
                state, live = dict(state), optimizer.state.get(param, {})
                for key, value in state.items():
                    if isinstance(value, LazyTensor) and (value.shape or is_dtensor(live.get(key))):
                        read = partial(_read, value, live.get(key), param, shard)
                        state[key] = (
                            Unread(value.shape, value.dtype, read) if is_patient else read()
                        )
            states[name] = read_all(state)
        return {**read_all({**saved, "state": {}}), "state": states}


@dataclass(frozen=True)
class StepperEntry(OptimizerEntry):
    kind: ClassVar[str] = "stepper"

    target: Stepper

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.target.optimizer

    @property
    def has_begun(self) -> bool:
        return self.target.step_count > 0

    @property
    def regroups_buckets(self) -> bool:
        wrappers = (
            m for m in self.target.model.modules() if isinstance(m, DistributedDataParallel)
        )
        return any(each.static_graph or not each.find_unused_parameters for each in wrappers)

    def watch(self, *, has_begun: bool) -> None:
        """The Stepper has noted its optimizer's options."""

    def collect(self) -> Files:
        with unconsolidated(self.optimizer):
            state = self.target.state_dict()
        state["optimizer"] = state["optimizer"] and self._by_model_names(state["optimizer"])
        return self._files(state)

    def loose(self) -> dict[str, Tensor]:
        """With the buffers that go with them. DeepSpeed saves its model itself."""
        model = unwrap(self.target.model)
        if model in map(unwrap, self.modules) or self.target.engine == "deepspeed":
            return {}
        held = {buffer for module in self.modules for buffer in module.buffers()}
        buffers = {canonical(n): each for n, each in model.named_buffers() if each not in held}
        return loose | buffers if (loose := super().loose()) else {}

    def _prepare(self, state: Any) -> Restore:
        if state.get("optimizer") is not None:
            state["optimizer"] = for_holders(state["optimizer"], self.optimizer, self.names)
        self.target.check_state_dict(state)

        def restore() -> None:
            named = state.pop("optimizer")
            rest = read_all(state) | {"optimizer": named and self._placed(named)}
            self.target.load_state_dict(rest, assign=True)

        return restore


def _read(value: LazyTensor, live: object, param: Tensor, shard: Shard | None) -> Tensor:
    """For state that is sharded, only this rank's block."""
    is_alike = isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype)
    if isinstance(live, Tensor) and is_alike and is_plain(local(live)):
        return value.read_into(live)
    if shard and (cut := field_shard(shard, value.shape)):
        return _read_block(value, cut, local(param).device)
    return value.read().to(param.device)


def _read_block(value: LazyTensor, shard: Shard, device: torch.device) -> Tensor:
    return value.read_into(shard.wrap(torch.empty(shard.shape, dtype=value.dtype, device=device)))


def _read_like(saved: Any, live: Any) -> Any:
    """`saved` with its tensors read, each sharded as the one at its place in `live`."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return type(saved)({key: _read_like(each, live.get(key)) for key, each in saved.items()})
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(saved) == len(live):
        return type(saved)(map(_read_like, saved, live))
    shard = shard_of(live) if isinstance(live, Tensor) else None
    if isinstance(saved, LazyTensor) and shard is not None and saved.shape == live.shape:
        return _read_block(saved, shard, local(live).device)
    return read_all(saved)
