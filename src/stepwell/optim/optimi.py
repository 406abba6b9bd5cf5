"""Where pickles of format 1 look for these two classes."""

from stepwell.optim.lion import Lion
from stepwell.optim.stable_adamw import StableAdamW

__all__ = ["Lion", "StableAdamW"]
