"""FSDP's whole copies of the weights, as found from an optimizer's sharded parameters."""

import sys
from collections.abc import Iterable

from torch import Tensor

from stepwell.compat import fsdp1


def drop_unsharded_copies(params: Iterable[Tensor]) -> None:
    """Make every FSDP module gather its weights afresh for its next forward pass.

    After a forward pass with no backward pass, the root module keeps its whole copies, and would
    go on using them after its shards were rewritten.
    """
    for flat in {fsdp1.flat_of(param) for param in params if fsdp1.sharding_of(param)}:
        fsdp1.forget_whole_copy(flat)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        from torch.distributed._composable_state import _module_state_mapping

        for module in list(_module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
