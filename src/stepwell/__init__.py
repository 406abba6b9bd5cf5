"""Everything between the loss and a safe checkpoint in PyTorch training.

What is listed here is public, and so is what `stepwell.rule` lists. Other modules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stepwell.distributed.topology import Topology
from stepwell.errors import (
    CheckpointError,
    OptimizerError,
    RecipeError,
    StepwellError,
    StepwellWarning,
    TrainingError,
)
from stepwell.optim.adafactor import Adafactor
from stepwell.optim.adam import Adam, AdamW
from stepwell.optim.ademamix import AdEMAMix
from stepwell.optim.apollo import Apollo
from stepwell.optim.came import CAME
from stepwell.optim.copies import MasterCopies
from stepwell.optim.lion import Lion
from stepwell.optim.muon import Muon
from stepwell.optim.normuon import NorMuon
from stepwell.optim.prodigy import Prodigy
from stepwell.optim.schedule_free import AdamWScheduleFree, ScheduleFreeAdamW
from stepwell.optim.sgd import SGD
from stepwell.optim.stable_adamw import StableAdamW
from stepwell.rule import Rule, State
from stepwell.runtime.gradients import clip_grad_norm_, gradient_norm, max_gradient
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.registry import list_optimizers, register_optimizer
from stepwell.runtime.result import ParameterStats, StepResult

if TYPE_CHECKING:
    from stepwell.checkpoint.export import export_checkpoint
    from stepwell.checkpoint.hub import Hub
    from stepwell.checkpoint.manager import Checkpoints
    from stepwell.checkpoint.policy import Best
    from stepwell.checkpoint.roll_back import RollBack
    from stepwell.checkpoint.tools import (
        inspect_checkpoints,
        prune_checkpoints,
        read_log,
        verify_checkpoints,
    )
    from stepwell.data.loader import DataLoader
    from stepwell.loading import build_optimizer, load_recipe
    from stepwell.logs.json_lines import JSONLinesLogger
    from stepwell.logs.protocol import LogEvent, Logger
    from stepwell.logs.reading import RunLog
    from stepwell.logs.tensorboard import TensorBoardLogger
    from stepwell.logs.wandb import WandbLogger
    from stepwell.recipe.planning import RunPlan, plan_run
    from stepwell.recipe.schema import Recipe
    from stepwell.runtime.state.load_planner import LoadPlanner
    from stepwell.stepper.report import StepReport
    from stepwell.stepper.scheduler import Scheduler
    from stepwell.stepper.stepper import Stepper
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
        globals()[name] = value = vars(import_module(f"stepwell.{_LAZY[name]}"))[name]
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


# These load on first use, so that the optimizers alone need neither pydantic nor its start-up time.
_LAZY = {
    "Checkpoints": "checkpoint.manager",
    "export_checkpoint": "checkpoint.export",
    "inspect_checkpoints": "checkpoint.tools",
    "prune_checkpoints": "checkpoint.tools",
    "verify_checkpoints": "checkpoint.tools",
    "Hub": "checkpoint.hub",
    "Best": "checkpoint.policy",
    "RollBack": "checkpoint.roll_back",
    "DataLoader": "data.loader",
    "LoadPlanner": "runtime.state.load_planner",
    "read_log": "checkpoint.tools",
    "RunLog": "logs.reading",
    "Logger": "logs.protocol",
    "LogEvent": "logs.protocol",
    "JSONLinesLogger": "logs.json_lines",
    "TensorBoardLogger": "logs.tensorboard",
    "WandbLogger": "logs.wandb",
    "build_optimizer": "loading",
    "load_recipe": "loading",
    "plan_run": "recipe.planning",
    "RunPlan": "recipe.planning",
    "Scheduler": "stepper.scheduler",
    "Recipe": "recipe.schema",
    "StepReport": "stepper.report",
    "Stepper": "stepper.stepper",
}

__version__ = "0.2.0"

__all__ = [
    "CAME",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Apollo",
    "Best",
    "CheckpointError",
    "Checkpoints",
    "DataLoader",
    "Hub",
    "JSONLinesLogger",
    "Lion",
    "LoadPlanner",
    "LogEvent",
    "Logger",
    "MasterCopies",
    "Muon",
    "NorMuon",
    "Optimizer",
    "OptimizerError",
    "ParameterStats",
    "Prodigy",
    "Recipe",
    "RecipeError",
    "RollBack",
    "Rule",
    "RunLog",
    "RunPlan",
    "ScheduleFreeAdamW",
    "Scheduler",
    "StableAdamW",
    "State",
    "StepReport",
    "StepResult",
    "Stepper",
    "StepwellError",
    "StepwellWarning",
    "TensorBoardLogger",
    "Topology",
    "TrainingError",
    "WandbLogger",
    "build_optimizer",
    "clip_grad_norm_",
    "export_checkpoint",
    "gradient_norm",
    "inspect_checkpoints",
    "list_optimizers",
    "load_recipe",
    "max_gradient",
    "plan_run",
    "prune_checkpoints",
    "read_log",
    "register_optimizer",
    "verify_checkpoints",
]
