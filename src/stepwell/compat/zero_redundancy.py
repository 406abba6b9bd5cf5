"""torch's ZeroRedundancyOptimizer, which gives each rank an optimizer over some of the tensors."""

import inspect
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from stepwell.errors import OptimizerError

if TYPE_CHECKING:
    from torch.distributed.optim import ZeroRedundancyOptimizer

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def is_wrapper(optimizer: object) -> TypeGuard["ZeroRedundancyOptimizer"]:
    """Until something has imported the class, which is slow, there are none."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def calling_wrapper() -> "ZeroRedundancyOptimizer | None":
    """The wrapper that this call comes from. It gives its inner optimizer no other sign of it."""
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _MODULE and is_wrapper(frame.f_locals.get("self")):
            wrapper: ZeroRedundancyOptimizer = frame.f_locals["self"]
            return wrapper
        frame = frame.f_back
    return None


def inner_of(wrapper: Any) -> torch.optim.Optimizer:
    """This rank's optimizer, with the wrapper's present options."""
    if wrapper._overlap_with_ddp:
        raise OptimizerError(
            "ZeroRedundancyOptimizer with overlap_with_ddp has no state dict to save or load; "
            "turn that off, or use one of stepwell's optimizers with shard_state=True"
        )
    inner: torch.optim.Optimizer = wrapper.optim
    if len(wrapper.param_groups) != len(inner.param_groups):
        raise OptimizerError(
            "ZeroRedundancyOptimizer cannot split its groups to fit the saved ones; build it with "
            "the same groups, or use one of stepwell's optimizers with shard_state=True"
        )
    wrapper._sync_param_groups(wrapper.param_groups, inner.param_groups)
    return inner


def take_inner_options(wrapper: Any) -> None:
    wrapper._sync_param_groups(wrapper.optim.param_groups, wrapper.param_groups)
