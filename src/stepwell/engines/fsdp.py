"""FSDP1 and FSDP2. By default both reduce each micro-batch's gradients to shards at once."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from math import prod

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from stepwell.compat import fsdp1, fsdp2
from stepwell.distributed.shards import is_dtensor
from stepwell.distributed.topology import Topology
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError


class FSDP2(Engine):
    """On a hybrid mesh, the all-reduce between replicas waits for the last micro-batch."""

    name = "fsdp2"
    lockstep = True

    def __init__(self, module: nn.Module, topology: Topology, *, sharded: bool) -> None:
        super().__init__(module, topology)
        self._sharded = sharded
        self._units = [each for each in module.modules() if isinstance(each, FSDPModule)]
        self._groups = [group for unit in self._units for group in fsdp2.parameter_groups(unit)]
        self.data_ranks = max(map(fsdp2.data_ranks, self._groups), default=1)
        deferring = [group for group in self._groups if not sharded or fsdp2.is_hybrid(group)]
        self._held = list(map(fsdp2.HeldGradients, deferring))
        self._divisors = ExitStack()

    def widen_gradients(self) -> None:
        super().widen_gradients()
        for group in self._groups:
            fsdp2.widen_sums(group)

    def narrow_gradients(self) -> None:
        super().narrow_gradients()
        for group in self._groups:
            fsdp2.narrow_sums(group)

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        for held in self._held:
            held.watch()

    def set_sync(self, sync: bool) -> None:
        for unit in self._units if self._held else ():
            if self._sharded:
                unit.set_requires_all_reduce(sync, recurse=False)
            else:
                unit.set_requires_gradient_sync(sync, recurse=False)

    def end_window(self) -> None:
        self.set_sync(True)
        for held in self._held:
            held.unwatch()

    def average_over(self, data_ranks: int) -> None:
        for group in self._groups:
            if (stated := group.gradient_divide_factor) not in (None, data_ranks):
                self._divisors.callback(vars(group).update, gradient_divide_factor=stated)
                group.gradient_divide_factor = float(data_ranks)

    def zero_grad(self) -> None:
        self._divisors.close()

    def sync_now(self) -> None:
        if self._held:
            for held in self._held:
                held.watch()
            for unit in self._units:
                fsdp2.finish_backward(unit)
            self.end_window()

    def drop_window(self, *, failed: bool) -> None:
        for unit in self._units if failed else ():
            fsdp2.reset(unit)
        for group in self._groups:
            fsdp2.HeldGradients(group).drop()

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        if any(map(is_dtensor, gone)):
            raise TrainingError(
                "a sharded parameter was replaced or removed, and FSDP2 would put it back; change "
                "the model before fully_shard"
            )
        for group in self._groups:
            fsdp2.note_unfrozen(group)
        return [param for param in self.model.parameters() if param in new and is_dtensor(param)]


class FSDP1(Engine):
    """Without use_orig_params, the Stepper's optimizer holds views of the flat parameters."""

    name = "fsdp1"
    lockstep = True
    model: FullyShardedDataParallel

    def __init__(
        self, module: FullyShardedDataParallel, topology: Topology, *, sharded: bool
    ) -> None:
        super().__init__(module, topology)
        self.data_ranks = prod(group.size() for group in fsdp1.groups_of(module))
        self._flats = fsdp1.flat_parameters(module)
        self._bare = [param for param in module.parameters() if fsdp1.is_flat_parameter(param)]
        # With offloading, FSDP1 would overwrite the shards' gradients rather than add to them.
        self._defers = not sharded or module.cpu_offload.offload_params
        if self._defers:
            self.whole_windows_only = "FSDP1 holds whole gradients until the last micro-batch"
        self._no_sync: ExitStack | None = None
        self._wide_sums = ExitStack()

    def widen_gradients(self) -> None:
        self._widen(param for param in self.model.parameters() if not fsdp1.is_managed(param))
        for wrapper in filter(fsdp1.has_narrow_sums, self.model.modules()):
            self._wide_sums.enter_context(fsdp1.wide_sums(wrapper))

    def narrow_gradients(self) -> None:
        super().narrow_gradients()
        self._wide_sums.close()

    def set_sync(self, sync: bool) -> None:
        if sync and self._no_sync is not None:
            self._no_sync.close()
            self._no_sync = None
        elif not sync and self._defers and self._no_sync is None:
            self._no_sync = ExitStack()
            self._no_sync.enter_context(self.model.no_sync())

    def end_window(self) -> None:
        self.set_sync(True)

    def before_update(self) -> None:
        for flat in self._flats:
            fsdp1.forget_whole_copy(flat)
            if flat.grad is not None and flat.grad.shape != flat.shape:
                raise TrainingError(
                    "FSDP1 has not reduced the gradients of a unit that the last micro-batch left "
                    "out; turn accumulation.sharded on and offloading off, or use FSDP2"
                )
        for flat in self._bare:
            for view in fsdp1.views_of(flat):
                piece = fsdp1.piece_of(view)
                assert piece is not None
                view.grad = None if flat.grad is None or not len(view) else flat.grad[piece.place]

    def zero_grad(self) -> None:
        for flat in self._bare:
            fsdp1.drop_gradients(flat)

    def drop_window(self, *, failed: bool) -> None:
        for flat in self._flats:
            fsdp1.drop_gradients(flat)

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        return [view for flat in self._flats for view in fsdp1.views_of(flat) if view in new]
