"""Everything between the loss and a safe checkpoint in PyTorch training.

What is listed here is public; the modules below are not.
"""

from stepwell.checkpoint.checkpoints import Checkpoints
from stepwell.checkpoint.retention import Best
from stepwell.errors import (
    CheckpointError,
    OptimizerError,
    RecipeError,
    StepwellError,
    StepwellWarning,
    TrainingError,
)
from stepwell.optim.adam import Adam, AdamW
from stepwell.optim.apollo import Apollo
from stepwell.optim.came import CAME
from stepwell.optim.gradients import clip_grad_norm_, gradient_norm, max_gradient
from stepwell.optim.muon import Muon
from stepwell.optim.optimi import Lion, StableAdamW
from stepwell.optim.sgd import SGD
from stepwell.recipe.building import build_optimizer
from stepwell.recipe.loading import load_recipe
from stepwell.recipe.schema import Recipe
from stepwell.stepper.report import StepReport
from stepwell.stepper.stepper import Stepper

__version__ = "0.1.0"

__all__ = [
    "CAME",
    "SGD",
    "Adam",
    "AdamW",
    "Apollo",
    "Best",
    "CheckpointError",
    "Checkpoints",
    "Lion",
    "Muon",
    "OptimizerError",
    "Recipe",
    "RecipeError",
    "StableAdamW",
    "StepReport",
    "Stepper",
    "StepwellError",
    "StepwellWarning",
    "TrainingError",
    "build_optimizer",
    "clip_grad_norm_",
    "gradient_norm",
    "load_recipe",
    "max_gradient",
]
