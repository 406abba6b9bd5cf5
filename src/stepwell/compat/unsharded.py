"""Finding FSDP2's modules from an optimizer, which knows only their sharded parameters."""

import sys


def drop_unsharded_copies() -> None:
    """Make every FSDP2 module gather its weights afresh for its next forward pass.

    After a forward pass with no backward pass, the root module keeps its whole copies, and would
    go on using them after its shards were rewritten.
    """
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        from torch.distributed._composable_state import _module_state_mapping

        for module in list(_module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
