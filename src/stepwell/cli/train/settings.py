"""What a run is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from stepwell import (
    JSONLinesLogger,
    Logger,
    Recipe,
    RecipeError,
    RollBack,
    TensorBoardLogger,
    WandbLogger,
    load_recipe,
)
from stepwell.cli.options import DType

DEFAULT_STEPS = 300
DEFAULT_LENGTH = 128


class Engine(StrEnum):
    auto = "auto"
    local = "local"
    ddp = "ddp"
    fsdp2 = "fsdp2"
    accelerate = "accelerate"
    deepspeed = "deepspeed"
    zero1 = "zero1"
    zero2 = "zero2"
    zero3 = "zero3"


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: Recipe
    read_recipe: Callable[..., Recipe]
    """Takes `total_steps`, for when those follow from the epochs and the data."""
    epochs: float | None
    model: str | None
    tokenizer: str | None
    chat_template: str | None
    dtype: DType
    device: str
    engine: Engine
    lora: int
    seq_len: int | None
    batch_size: int
    accumulate: int
    seed: int
    out: str
    is_in_bucket: bool
    save_every: int
    eval_every: int
    keep: int
    overwrite: bool
    tensorboard: bool
    wandb: str | None
    monitored: bool
    """Whether to log each parameter's norms, even if the recipe does not ask for them."""
    roll_back: RollBack | None
    prompt: str
    sample_tokens: int

    def loggers(self, recipe: Recipe) -> list[Logger]:
        """No file in a bucket can be appended to, so there the checkpoints hold the log."""
        loggers: list[Logger] = [] if self.is_in_bucket else [JSONLinesLogger()]
        if self.tensorboard:
            local = Path("tensorboard", self.out.partition("://")[2])
            loggers.append(TensorBoardLogger(local if self.is_in_bucket else None))
        if self.wandb:
            loggers.append(WandbLogger(project=self.wandb, config=recipe.to_dict()))
        return loggers


def choose_recipe(path: Path | None, *, pretrained: bool, **reading: Any) -> Recipe:
    """`reading` has the arguments of `load_recipe`."""
    default: dict[str, Any] = {
        "optimizer": {
            "lr": 5e-5 if pretrained else 3e-3,
            "betas": [0.9, 0.95],
            "weight_decay": 0.1,
        },
        "schedule": {
            "name": "cosine",
            "total_steps": DEFAULT_STEPS,
            "warmup_ratio": 0.05,
            "min_lr_ratio": 0.1,
        },
        "clip": {"norm": 1.0},
    }
    recipe = load_recipe(path or default, **reading)
    if recipe.schedule.total_steps is None and recipe.schedule.total_epochs is None:
        raise RecipeError("the recipe has no schedule.total_steps; give --steps or --epochs")
    return recipe
