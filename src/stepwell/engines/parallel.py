"""torch's own engines."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.recipe.schema import Recipe


class DDP(Engine):
    name = "ddp"

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe) -> None:
        super().__init__(model, optimizer, recipe)
        self._wrapper = next(m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self.ranks = self.topology.size
        self.copies = self.ranks // torch.distributed.get_world_size(self._wrapper.process_group)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        with nullcontext() if last else self._wrapper.no_sync():
            yield


class FSDP2(Engine):
    """Also a model that is only tensor-parallel, which has no gradients to average."""

    name = "fsdp2"
    lockstep = True

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe) -> None:
        super().__init__(model, optimizer, recipe)
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self.ranks = self.topology.size
        self.copies = self.ranks // max(map(_data_ranks, self._units), default=1)
        live = set(model.parameters())
        if any(p not in live for group in optimizer.param_groups for p in group["params"]):
            raise TrainingError(
                "the optimizer holds other tensors than the sharded model's parameters; build it "
                "after fully_shard and before any forward pass, or let the Stepper build it"
            )

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        for unit in self._units:
            unit.set_requires_gradient_sync(last, recurse=False)
        try:
            yield
        finally:
            for unit in self._units:
                unit.set_requires_gradient_sync(True, recurse=False)


def _data_ranks(unit: FSDPModule) -> int:
    group = unit._get_fsdp_state()._fsdp_param_group
    return 1 if group is None else group.mesh_info.mesh.size()
