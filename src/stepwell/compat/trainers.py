"""The private parts of transformers' and TRL's trainers that stepwell's subclasses rely on."""

import inspect
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from stepwell.errors import TrainingError

TESTED = {"transformers": ("5.3", "5.27"), "trl": ("1.20", "1.20")}
"""The oldest and the newest version that the tests run."""

HOOKS = {
    "_inner_training_loop": (
        *("batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"),
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_clip_grad_norm": ("model",),
    "_get_grad_norm": ("model", "grad_norm"),
    "_determine_best_metric": ("metrics", "trial"),
    "_get_output_dir": ("trial",),
    "_save_checkpoint": ("model", "trial"),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_finish_current_push": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_load_scaler": ("checkpoint",),
    "_load_best_model": (),
}
"""The methods of `transformers.Trainer` that are overridden or called, with their parameters."""

TRL_PROGRESS = ("_total_train_tokens",)
GRPO_PROGRESS = ("_step", "_buffered_inputs")
GRPO_ENTROPY = ("entropy_coef", "_last_world_entropy")
"""The attributes in which TRL's trainers keep what changes during a run."""


def check_hooks(trainer_class: type) -> None:
    """An override of a method that has gone would never be called, and nothing would tell."""
    for name, parameters in HOOKS.items():
        method = vars(trainer_class).get(name)
        if method is None or tuple(inspect.signature(method).parameters)[1:] != parameters:
            raise _unsupported("transformers", f"Trainer.{name}({', '.join(parameters)})")


def check_attributes(trainer: object, names: Iterable[str]) -> None:
    for name in names:
        if name not in vars(trainer):
            raise _unsupported("trl", f"{type(trainer).__name__}.{name}")


def generation_state(trainer: Any) -> dict[str, Any]:
    """GRPO's count of micro-batches, and its completions if they will be trained on again."""
    period = trainer.args.steps_per_generation * trainer.num_iterations
    is_spent = trainer._step % period == 0
    return {
        "_step": trainer._step,
        "_buffered_inputs": None if is_spent else trainer._buffered_inputs,
    }


def _unsupported(package: str, part: str) -> TrainingError:
    oldest, newest = TESTED[package]
    return TrainingError(
        f"{package} {version(package)} has no {part}, which stepwell's trainers rely on; run: "
        f"pip install '{package}>={oldest},<={newest}.99'"
    )
