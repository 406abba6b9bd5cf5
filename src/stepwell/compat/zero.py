"""What DeepSpeed's ZeRO attaches to a parameter, and the private parts of its engine's save."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_partitioned(param: Tensor) -> bool:
    """Whether ZeRO-3 holds the values, and `param` is only a placeholder."""
    return "ds_id" in vars(param)


def gathered(param: Tensor, *, is_modified: bool = False) -> AbstractContextManager[object]:
    """In the block `param` is whole. If `is_modified`, its first rank's changes are kept."""
    if not is_partitioned(param):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    block: AbstractContextManager[object] = GatheredParameters([param], 0 if is_modified else None)
    return block


def set_master(param: Tensor, read: Callable[[], Tensor]) -> None:
    """Give the engine's fp32 master of `param`, if it has one, the whole value from `read`."""
    attached = vars(param)
    if "_z3_optimizer" in attached and param.requires_grad:
        from deepspeed import utils

        # DeepSpeed's setter for a whole parameter fails unless the ranks divide its size.
        part = torch.zeros_like(utils.safe_get_local_fp32_param(param))
        start = dist.get_rank(attached["ds_process_group"]) * len(part)
        own = read().flatten()[start : start + len(part)]
        part[: len(own)] = own
        utils.safe_set_local_fp32_param(param, part)
    elif "_hp_mapping" in attached and not is_partitioned(param):
        from deepspeed import utils

        utils.safe_set_full_fp32_param(param, read().to(param.device, torch.float32))


@contextmanager
def saving_through(engine: Any, save: Callable[[object, str], None]) -> Iterator[None]:
    """In the block, `engine.save_checkpoint` writes each file with `save`, and copies no script."""
    engine.checkpoint_engine.save = save
    engine._copy_recovery_script = lambda folder: None
    try:
        yield
    finally:
        del engine.checkpoint_engine.save, engine._copy_recovery_script
