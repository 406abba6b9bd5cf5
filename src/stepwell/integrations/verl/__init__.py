"""verl's FSDP engines, with stepwell's checkpoints in place of verl's own.

The optimizers need no code: verl builds them from `optim.optimizer_impl=stepwell`.
"""

from stepwell.integrations.verl.engines import use_checkpoints
from stepwell.integrations.verl.manager import CheckpointManager

__all__ = ["CheckpointManager", "use_checkpoints"]
