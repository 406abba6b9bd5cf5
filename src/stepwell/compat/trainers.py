"""The private parts of transformers' and TRL's trainers that stepwell's subclasses rely on."""

import inspect
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from stepwell.errors import TrainingError

TESTED = {"transformers": ("5.3", "5.27"), "trl": ("1.20", "1.20")}
"""The oldest and the newest version that the tests run."""

HOOKS: dict[str, tuple[str, ...] | None] = {
    "_inner_training_loop": (
        *("batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"),
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_init_training_state": (
        *("max_steps", "num_update_steps_per_epoch", "num_train_epochs"),
        *("resume_from_checkpoint", "trial"),
    ),
    "_maybe_log_save_evaluate": None,
    "_finalize_training": None,
    "_clip_grad_norm": ("model",),
    "_get_grad_norm": ("model", "grad_norm"),
    "_determine_best_metric": ("metrics", "trial"),
    "_evaluate": ("trial", "ignore_keys_for_eval", "skip_scheduler"),
    "_get_output_dir": ("trial",),
    "_save_checkpoint": ("model", "trial"),
    "_save": ("output_dir", "state_dict"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_scaler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_finish_current_push": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_load_scaler": ("checkpoint",),
    "_load_best_model": (),
}
"""The methods of `transformers.Trainer` that are overridden or called, with any parameters used."""

TRL_PROGRESS = ("_total_train_tokens",)
TRL_GENERATION = ("_step", "_buffered_inputs")
GRPO_ENTROPY = ("entropy_coef", "_last_world_entropy")
"""The attributes in which TRL's trainers keep what changes during a run."""

TRL_TRAINERS = {
    **dict.fromkeys(["SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer"], TRL_PROGRESS),
    **dict.fromkeys(["GRPOTrainer", "RLOOTrainer", "DistillationTrainer"], TRL_GENERATION),
    **dict.fromkeys(["_BaseTrainer", "CPOTrainer", "ORPOTrainer", "GKDTrainer"], ()),
    **dict.fromkeys(["GMPOTrainer", "ServerDistillationTrainer"], ()),
}
"""Those whose source was read for such attributes, and what each must have."""


def check_hooks(trainer_class: type) -> None:
    """An override of a method that has gone would never be called, and nothing would tell."""
    for name, parameters in HOOKS.items():
        method = vars(trainer_class).get(name)
        found = method and tuple(inspect.signature(method).parameters)[1:]
        if method is None or parameters not in (None, found):
            raise _unsupported("transformers", f"Trainer.{name}({', '.join(parameters or ())})")


def uses_checkpoints(callback: Any) -> bool:
    """Whether its `on_save` may read or write the checkpoint's folder."""
    match type(callback).on_save.__qualname__.partition(".")[0]:
        case "TrainerCallback" | "TrackioCallback" | "SwanLabCallback":
            return False
        case "WandbCallback":
            return bool(callback._log_model == "checkpoint")
        case "MLflowCallback":
            return bool(callback._log_artifacts)
    return True


def drop_jit_callback(trainer: Any) -> None:
    """It saves in the middle of a step, into a folder of its own making. Its handler goes too."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "JITCheckpointCallback":
            trainer.remove_callback(callback)
            callback.on_train_end(trainer.args, trainer.state, trainer.control)


def check_attributes(trainer: object, names: Iterable[str]) -> None:
    for name in names:
        if name not in vars(trainer):
            raise _unsupported("trl", f"{type(trainer).__name__}.{name}")


def generation_state(trainer: Any) -> dict[str, Any]:
    """The count of micro-batches, and the completions if they will be trained on again."""
    settings = vars(trainer.args)
    uses = settings.get("steps_per_generation") or trainer.args.gradient_accumulation_steps
    is_spent = trainer._step % (uses * settings.get("num_iterations", 1)) == 0
    # With None in their place, TRL would work its count out anew.
    return {
        "_step": trainer._step,
        "_buffered_inputs": [] if is_spent else trainer._buffered_inputs,
    }


def _unsupported(package: str, part: str) -> TrainingError:
    oldest, newest = TESTED[package]
    return TrainingError(
        f"{package} {version(package)} has no {part}, which stepwell's trainers rely on; run: "
        f"pip install '{package}>={oldest},<={newest}.99'"
    )
