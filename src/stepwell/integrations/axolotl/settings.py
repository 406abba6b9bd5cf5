"""The config's `stepwell:` section, and the settings of axolotl's that cannot go with it."""

from typing import Any

from axolotl.utils.dict import DictDefault
from pydantic import BaseModel, ConfigDict

from stepwell.checkpoint.host import checked_options
from stepwell.errors import TrainingError

_RESUMABLE_RL = (None, "dpo", "ipo", "kto", "orpo", "simpo")


class Settings(BaseModel):
    """The arguments of `TrainerMixin`."""

    model_config = ConfigDict(extra="forbid")

    recipe: dict[str, Any] | str | None = None
    checkpoints: dict[str, Any] | None = None
    overwrite: bool = False
    checkpoint_dir: str | None = None
    storage_options: dict[str, Any] | None = None


class Arguments(BaseModel):
    """What the plugin adds to axolotl's schema."""

    stepwell: Settings | None = None


def settings_of(cfg: DictDefault) -> Settings:
    return Settings.model_validate(cfg.to_dict().get("stepwell") or {})


def check_config(cfg: DictDefault) -> None:
    checked_options(settings_of(cfg).checkpoints)
    problems = {
        f"rl: {cfg.rl and cfg.rl.value} keeps generated samples that no checkpoint would hold": (
            cfg.rl not in _RESUMABLE_RL
        ),
        "relora edits the optimizer's state and the checkpoints by itself": cfg.relora,
        **{
            f"{key} splits tensors in a way that only axolotl knows": (cfg[key] or 1) > 1
            for key in ("expert_parallel_size", "tensor_parallel_size")
        },
    }
    for problem, applies in problems.items():
        if applies:
            raise TrainingError(f"{problem}; remove that setting, or stepwell's plugin")
