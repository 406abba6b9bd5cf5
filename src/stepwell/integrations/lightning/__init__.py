"""Lightning, with stepwell's checkpoints behind `ModelCheckpoint`, and its clip in the update."""

from stepwell.integrations.lightning.callback import Stepwell
from stepwell.integrations.lightning.io import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "Stepwell", "load_from_checkpoint"]
