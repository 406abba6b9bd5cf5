"""transformers' `Trainer` and its subclasses, with stepwell's optimizers and checkpoints."""

from stepwell.integrations.transformers.mixin import Trainer, TrainerMixin, TrainerOptions

__all__ = ["Trainer", "TrainerMixin", "TrainerOptions"]
