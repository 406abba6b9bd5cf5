"""stepwell's optimizers and checkpoints in torchtitan, as an override of the job's config.

Launch the job with `--override stepwell.integrations.torchtitan.switch`.
"""

from collections.abc import Mapping
from typing import Any

from torchtitan.components.checkpointer import BaseCheckpointManager
from torchtitan.components.optim import Optim
from torchtitan.config import Configurable, override

from stepwell.checkpoint.host import CheckpointOptions
from stepwell.integrations.sections import read_sections
from stepwell.integrations.torchtitan.checkpointer import checkpointer_config
from stepwell.integrations.torchtitan.optim import optim_config

__all__ = ["switch"]


class _Matching(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Optim.Config | BaseCheckpointManager.Config | None)


class _Replaced(Configurable.Config, metaclass=_Matching):  # type: ignore[misc]
    """One target for both nodes, as torchtitan's checkpoints cannot hold our optimizers' state.

    It matches None too, so that `checkpoints` is not lost on a job that has no checkpointer.
    """


@override(  # type: ignore[untyped-decorator]
    target=_Replaced,
    fqns=["optim", "checkpointer", "*.optim", "*.checkpointer"],
    description="stepwell's optimizers and checkpoints",
)
def switch(
    config: Configurable.Config | None,
    *,
    recipe: Mapping[str, Any] | str | None = None,
    checkpoints: CheckpointOptions | None = None,
) -> Configurable.Config | None:
    """Replace the job's `optim` and its `checkpointer`. torchtitan calls this for each of them.

    Args:
        recipe: A recipe's sections, or its file. They go over the job's settings.
        checkpoints: Any options of `Checkpoints`. They beat the job's settings.
    """
    if isinstance(config, Optim.Config):
        return optim_config(config, read_sections(recipe))
    if config is None and checkpoints is None:
        return None
    return checkpointer_config(config, checkpoints or {})
