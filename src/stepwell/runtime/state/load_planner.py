"""Having `torch.distributed.checkpoint` read an optimizer's state as it was saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.tensor import DTensor, zeros


class LoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load`, for state of any precision.

    torch's own casts each saved tensor to the dtype of the one that it fills, which turns codes
    into nonsense. This one reads them as they are, and `load_state_dict` then converts them.
    """

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        saved = {
            key: each
            for key, each in self.metadata.state_dict_metadata.items()
            if isinstance(each, TensorStorageMetadata)
        }
        for key, live in list(self.state_dict.items()):
            owner, _, name = key.rpartition(".")
            if f"{owner}.step" not in self.state_dict or not isinstance(live, Tensor):
                continue  # it is no tensor of a parameter's state
            if key in saved:
                self._make_room(key, live, saved)
            elif name == "remainder" and f"{owner}.step" in saved:
                self.state_dict.pop(key).zero_()
        return super().create_local_plan()

    def _make_room(
        self, key: str, live: Tensor, saved: Mapping[str, TensorStorageMetadata]
    ) -> None:
        dtype = saved[key].properties.dtype
        if dtype == live.dtype or (dtype.is_floating_point and live.dtype.is_floating_point):
            return  # a cast between floats keeps the values
        *parents, name = self.mappings.get(key, (key,))
        state: Any = self.original_state_dict
        for parent in parents:
            state = state[parent]
        for suffix in ("", "_scale"):
            if (wanted := saved.get(key + suffix)) is not None:
                state[f"{name}{suffix}"] = self.state_dict[key + suffix] = _blank(wanted, live)
            elif dtype.is_floating_point:
                self.state_dict.pop(key + suffix, None)


def _blank(saved: TensorStorageMetadata, like: Tensor) -> Tensor:
    """Any sharding will do, as the optimizer cuts what it loads along with the parameter."""
    dtype = saved.properties.dtype
    if isinstance(like, DTensor) and like.dim() == len(saved.size):
        mesh, placements = like.device_mesh, like.placements
        return zeros(saved.size, dtype=dtype, device_mesh=mesh, placements=placements)
    return torch.zeros(saved.size, dtype=dtype, device=like.device)
