"""Writing a checkpoint in the form that another tool opens."""

from stepwell.checkpoint.export.command import export_checkpoint

__all__ = ["export_checkpoint"]
