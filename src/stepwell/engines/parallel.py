"""A model that torch spreads over ranks: DDP, FSDP, tensor and pipeline parallelism."""

import sys
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.compat import fsdp1
from stepwell.distributed.shards import is_dtensor
from stepwell.distributed.topology import Topology
from stepwell.engines.base import Engine
from stepwell.engines.ddp import DDP
from stepwell.engines.forward_gate import ForwardGate
from stepwell.errors import TrainingError
from stepwell.names import all_names, reshard
from stepwell.recipe.schema import Recipe
from stepwell.runtime.arguments import is_elementwise
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer


def wrappers_in(module: nn.Module, recipe: Recipe, topology: Topology) -> Iterator[Engine]:
    """An engine for each of the outermost data-parallel wrappers."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and needless until then
    if isinstance(module, DistributedDataParallel):
        yield DDP(module, topology)
    elif fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
        from stepwell.engines.fsdp import FSDP1, FSDP2

        kind = FSDP1 if fsdp1.is_wrapper(module) else FSDP2
        yield kind(module, topology, sharded=recipe.accumulation.sharded)
    else:
        for child in module.children():
            yield from wrappers_in(child, recipe, topology)


class Parallel(Engine):
    """The model may hold any number of wrapped modules, or none if the ranks need no averaging."""

    def __init__(self, model: nn.Module, topology: Topology, wrappers: list[Engine]) -> None:
        super().__init__(model, topology)
        self._wrappers = wrappers
        params = list(model.parameters())
        has_meshes = any(map(is_dtensor, params))
        has_own = any(topology.kind(param) == "per_rank" for param in params)
        names = sorted(wrapper.name for wrapper in wrappers)
        wrapped_in = names[-1] if names else "fsdp2" if has_meshes else "manual"
        self.name = "pipeline" if topology.stages > 1 else wrapped_in
        self.ranks = topology.size
        unwrapped = 1 if has_meshes else self.ranks // topology.stages
        self.data_ranks = max((each.data_ranks for each in wrappers), default=unwrapped)
        self.lockstep = has_meshes or has_own or any(wrapper.lockstep for wrapper in wrappers)
        reasons = (wrapper.whole_windows_only for wrapper in wrappers)
        self.whole_windows_only = next(filter(None, reasons), None)
        gated = [wrapper.model for wrapper in wrappers] or [model]
        self._gate = ForwardGate(gated if self.lockstep and topology.stages == 1 else [])
        self._is_sharded = wrapped_in.startswith("fsdp")

    def guard(self, optimizer: torch.optim.Optimizer, master_bits: int) -> GuardedOptimizer:
        if self._is_sharded:
            _check_held(optimizer, {*self.model.parameters(), *all_names(self.model)})
        return super().guard(optimizer, master_bits)

    def widen_gradients(self) -> None:
        reshard(self.model)
        wrapped = {param for wrapper in self._wrappers for param in wrapper.model.parameters()}
        self._widen(param for param in self.model.parameters() if param not in wrapped)
        for wrapper in self._wrappers:
            wrapper.widen_gradients()

    def narrow_gradients(self) -> None:
        super().narrow_gradients()
        for wrapper in self._wrappers:
            wrapper.narrow_gradients()

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        self._gate.callback = before_forward
        for wrapper in self._wrappers:
            wrapper.begin_window(before_forward)

    def set_sync(self, sync: bool) -> None:
        for wrapper in self._wrappers:
            wrapper.set_sync(sync)

    def end_window(self) -> None:
        self._gate.callback = None
        for wrapper in self._wrappers:
            wrapper.end_window()

    def backward(self, loss: Tensor) -> None:
        for wrapper in self._wrappers:
            wrapper.average_over(self.data_ranks)
        loss.backward()
        for wrapper in self._wrappers:
            wrapper.after_backward()

    def cancel_sync(self) -> None:
        for wrapper in self._wrappers:
            wrapper.cancel_sync()

    def sync_now(self) -> None:
        for wrapper in self._wrappers:
            wrapper.sync_now()

    def before_update(self) -> None:
        for wrapper in self._wrappers:
            wrapper.before_update()

    def zero_grad(self) -> None:
        for wrapper in self._wrappers:
            wrapper.zero_grad()

    def drop_window(self, *, failed: bool) -> None:
        for wrapper in self._wrappers:
            wrapper.drop_window(failed=failed)

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        self.topology.note_changes()
        averaged = {param for wrapper in self._wrappers for param in wrapper.adopt(new, gone)}
        if all(wrapper.data_ranks == 1 for wrapper in self._wrappers):
            return new
        return [p for p in new if p in averaged or self.topology.kind(p) == "per_rank"]

    def close(self) -> None:
        self._gate.remove()
        for wrapper in self._wrappers:
            wrapper.close()


class Pipeline(Parallel):
    """The schedule of `torch.distributed.pipelining` runs the passes and averages gradients."""

    def widen_gradients(self) -> None:
        replicas = (wrapper.model for wrapper in self._wrappers if isinstance(wrapper, DDP))
        if any(param.element_size() == 2 for each in replicas for param in each.parameters()):
            raise TrainingError(
                "a pipeline stage has DDP average its gradients in the weights' dtype, so "
                "accumulation.fp32 cannot apply; turn it off, or shard the stage with FSDP2"
            )
        super().widen_gradients()

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        pass

    def set_sync(self, sync: bool) -> None:
        pass

    def backward(self, loss: Tensor) -> None:
        raise TrainingError(
            "a pipeline's schedule runs the backward pass; call schedule.step(..., losses=losses), "
            "then stepper.step(losses=losses)"
        )

    def before_update(self) -> None:
        for wrapper in self._wrappers:
            if isinstance(wrapper, DDP):  # the stage drives the reducer without a synced forward
                wrapper.expect_reduction()
        super().before_update()


def _check_held(optimizer: torch.optim.Optimizer, live: set[Tensor]) -> None:
    needs_shapes = isinstance(optimizer, Optimizer) and not is_elementwise(optimizer.rule)
    if needs_shapes and any(map(Topology.is_flattened, parameters_of(optimizer))):
        raise TrainingError(
            f"{type(optimizer).__name__} needs each parameter's shape, and FSDP1 flattens them; "
            "use FSDP2, or AdamW, Adam, Lion or SGD"
        )
    if any(param not in live for param in parameters_of(optimizer)):
        raise TrainingError(
            "the optimizer holds other tensors than the sharded model's parameters; build it "
            "after sharding and before any forward pass, or let the Stepper build it"
        )
