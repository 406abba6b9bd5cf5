"""torch's DistributedDataParallel."""

from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from stepwell.compat import ddp
from stepwell.distributed.rows import buckets
from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError


class _Reduction:
    """A forward hook. It notes whether DDP will average the gradients of the latest pass."""

    expected = False

    def __call__(self, module: DistributedDataParallel, inputs: object, output: object) -> None:
        if torch.is_grad_enabled():
            self.expected = module.require_backward_grad_sync


class DDP(Engine):
    """Whatever DDP has not averaged by the update, this averages itself.

    That is so after a window without its last pass, when the loop calls the module inside the
    wrapper, and for parameters that became trainable after the wrapper was built. DDP's buckets
    have the weights' dtype, so gradients that are summed in fp32 are all averaged here too.
    """

    name = "ddp"
    model: DistributedDataParallel

    def __init__(self, module: DistributedDataParallel, topology: Topology) -> None:
        super().__init__(module, topology)
        self.data_ranks = dist.get_world_size(module.process_group)
        self.lockstep = module.static_graph
        self._reduced = dict.fromkeys(p for p in ddp.reduced_parameters(module) if p.requires_grad)
        self._late: dict[Tensor, None] = {}
        self._reduction = _Reduction()
        self._awaits_widening = self._is_last_pass = False
        self._hook = module.register_forward_hook(self._reduction)

    def widen_gradients(self) -> None:
        self._awaits_widening = ddp.is_learning_graph(self.model)  # DDP must reduce that pass
        if not self._awaits_widening:
            super().widen_gradients()
            self.model.require_backward_grad_sync &= not self._widened

    def narrow_gradients(self) -> None:
        self.model.require_backward_grad_sync |= bool(self._widened)
        self._awaits_widening = False
        super().narrow_gradients()

    def begin_window(self, before_forward: Callable[[], None]) -> None:
        ddp.run_forward_collectives(self.model)

    def set_sync(self, sync: bool) -> None:
        if self._awaits_widening:
            self.widen_gradients()
        self._is_last_pass, reduces = sync, sync and not self._widened
        self.model.require_backward_grad_sync = reduces or ddp.is_learning_graph(self.model)

    def end_window(self) -> None:
        self.model.require_backward_grad_sync, self._is_last_pass = not self._widened, False

    def after_backward(self) -> None:
        if self._widened and self._is_last_pass:
            self._average(list(self._reduced))
            self._reduction.expected = True

    def cancel_sync(self) -> None:
        ddp.cancel_reduction(self.model)
        self._reduction.expected = False

    def before_update(self) -> None:
        self._average([*(() if self._reduction.expected else self._reduced), *self._late])
        if self._awaits_widening:
            self.widen_gradients()
        self.model.require_forward_param_sync = True
        self._reduction.expected = False

    def expect_reduction(self) -> None:
        self._reduction.expected = True

    def drop_window(self, *, failed: bool) -> None:
        if failed:
            self.cancel_sync()

    def adopt(self, new: Collection[Tensor], gone: Collection[Tensor]) -> Collection[Tensor]:
        module = self.model
        if any(param in self._reduced for param in gone) and not module.find_unused_parameters:
            raise TrainingError(
                "a parameter was replaced or removed inside DDP, which still waits for its "
                "gradient; change the model before wrapping it, or wrap it with "
                "find_unused_parameters=True"
            )
        self._late = {param: None for param in self._late if param not in gone}
        built = {*ddp.reduced_parameters(module), *self._late}
        ignored = set(ddp.ignored_parameters(module))
        own = [param for param in module.parameters() if param in new and param not in ignored]
        for param in own:
            if param in self._reduced or self.topology.kind(param) == "per_rank":
                continue
            if param not in built:  # each rank may have drawn other values
                dist.broadcast(param.detach(), group=module.process_group, group_src=0)
            self._late[param] = None
        return own

    def close(self) -> None:
        self._hook.remove()

    def _average(self, params: list[Tensor]) -> None:
        if params:
            ddp.forget_used_parameters(self.model)
        if params and self.data_ranks > 1:
            _average(params, self.model.process_group)


@torch.no_grad()
def _average(params: list[Tensor], group: dist.ProcessGroup) -> None:
    """A parameter that has a gradient on any rank gets the mean on all."""
    present = torch.tensor([int(p.grad is not None) for p in params], device=params[0].device)
    dist.all_reduce(present, group=group)
    grads = []
    for param, count in zip(params, present.tolist(), strict=True):
        if count and param.grad is None:
            param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
        if (grad := param.grad) is not None and grad.is_sparse:
            dist.all_reduce(grad.div_(group.size()), group=group)
        elif grad is not None:
            grads.append(local(grad))
    for bucket in map(grads.__getitem__, buckets(grads)):
        joined = torch.cat([grad.flatten() for grad in bucket]).div_(group.size())
        dist.all_reduce(joined, group=group)
        for grad, mean in zip(bucket, joined.split([g.numel() for g in bucket]), strict=True):
            grad.copy_(mean.view(grad.shape))
