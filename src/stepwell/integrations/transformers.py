"""transformers' `Trainer`, with stepwell's optimizers and checkpoints."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from stepwell.checkpoint.format import history
from stepwell.checkpoint.handlers.generators import Generators
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.ranks import Ranks
from stepwell.checkpoint.readers.discovery import named, newest_whole
from stepwell.checkpoint.retention import Best
from stepwell.engines import deepspeed
from stepwell.errors import TrainingError
from stepwell.loading import Source, load_recipe
from stepwell.recipe.building import build_optimizer
from stepwell.recipe.schema import Recipe
from stepwell.runtime.optimizer import Optimizer
from stepwell.stepper.scheduler import Scheduler

__all__ = ["Trainer"]

_ENDLESS = 10**9  # an optimizer does not depend on the run's length, but a recipe needs one
_OPTIMIZER_ONLY = "deepspeed=null", "lr_scheduler_type=constant", "lr_scheduler_kwargs={}"
_IS_BEST = "is_best"


class Trainer(transformers.Trainer):
    """A drop-in subclass.

    Args:
        recipe: The optimizer, schedule and clip, in place of those in the arguments.
        overwrite: Let a fresh run delete the checkpoints that are in `output_dir`.
    """

    def __init__(
        self, *args: Any, recipe: "Source | None" = None, overwrite: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._source, self._overwrite = recipe, overwrite
        self._entries: dict[str, Any] = {}
        self._generators: dict[str, Any] | None = None
        self._folded: Optimizer | None = None

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(model)
        recipe = self._recipe(self.state.max_steps or _ENDLESS)
        limit = recipe.clip.norm or 0.0
        if self.is_deepspeed_enabled:
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            if config.setdefault("gradient_clipping", limit) != limit:
                raise TrainingError(deepspeed.clip_conflict(config["gradient_clipping"], recipe))
            config.setdefault("zero_force_ds_cpu_optimizer", False)
            recipe = load_recipe(recipe, overrides=["clip.norm=0"]) if limit else recipe
        trained: Any = self.model if model is None else model
        optimizer = self.optimizer = build_optimizer(trained, recipe)
        if self.is_deepspeed_enabled:
            deepspeed.check_optimizer(optimizer)
        elif isinstance(optimizer, Optimizer):
            self._folded = optimizer
        elif recipe.clip.value:
            raise TrainingError("the Trainer can clip only by norm for another library's optimizer")
        self.args.max_grad_norm = limit
        return optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        if self._source is not None and self.lr_scheduler is None:
            driven: Any = optimizer or self.optimizer
            self.lr_scheduler = Scheduler(driven, self._recipe(num_training_steps))  # type: ignore[assignment]
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """With `resume_from_checkpoint=True` it takes the newest whole checkpoint, if any."""
        root = Path(self._get_output_dir(trial)).absolute()
        if resume_from_checkpoint is True:
            saved = newest_whole(root, Ranks(), weights_only=False)
        elif resume_from_checkpoint:
            saved = named(Path(resume_from_checkpoint).absolute(), Ranks(), weights_only=False)
        else:
            saved = None
        limit = self.args.save_total_limit
        self._checkpoints = Checkpoints(
            root,
            self._entries,
            keep=limit or None,
            keep_best=Best(_IS_BEST, "max") if limit else None,
            overwrite=self._overwrite and not resume_from_checkpoint,
            tokenizer=self.processing_class,
        )
        with self._checkpoints:
            if saved is None and self.args.save_strategy != "no":
                self._checkpoints.save_if_due(0)  # a used folder is refused before any work
            return super().train(str(saved.folder) if saved else None, trial, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._folded is not None and (last := self._folded.last_step):
            logs["grad_norm"] = last.grad_norm
        super().log(logs, *args, **kwargs)

    def _recipe(self, total_steps: int) -> Recipe:
        if self._source is not None:
            return load_recipe(self._source, total_steps=total_steps)
        return load_recipe(self.args, dialect="transformers", overrides=_OPTIMIZER_ONLY)

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._folded is not None else super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return None if self._folded is not None else super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]

    def _current(self) -> Checkpoints:
        """With the objects that the Trainer has now, which it makes and wraps as it goes."""
        entries: dict[str, Any] = {"model": self.model_wrapped}
        if not self.args.save_only_model:
            entries |= {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
            entries |= {} if self.is_deepspeed_enabled else {"optimizer": self.optimizer}
        self._entries.update({name: each for name, each in entries.items() if each is not None})
        return self._checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        state, root = self.state, self._checkpoints.root
        is_best = state.best_global_step == state.global_step
        if is_best:
            state.best_model_checkpoint = str(root / f"checkpoint-{state.global_step}")
        callbacks: dict[str, list[Any]] = {}
        for each in (*self.callback_handler.callbacks, self.control):
            if isinstance(each, ExportableState):
                callbacks.setdefault(type(each).__name__, []).append(each.state())
        exported = {name: each if len(each) > 1 else each[0] for name, each in callbacks.items()}
        progress = json.dumps(
            dataclasses.asdict(state) | {"stateful_callbacks": exported}, indent=1
        )
        metrics = {_IS_BEST: state.global_step if is_best else None}
        files = {history.NAME: progress.encode()}
        folder = self._current().save(state.global_step, metrics, files=files)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Everything is restored here, once the model is wrapped and the optimizer exists."""
        self._current().resume(checkpoint)
        self._generators = Generators().state_dict()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer asks again, after it has skipped the batches that were used."""
        if self._generators is not None:
            Generators().load_state_dict(self._generators)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        pass

    def _load_scaler(self, checkpoint: str | None) -> None:
        pass

    def _load_best_model(self) -> None:
        self._current().resume(self.state.best_model_checkpoint, weights_only=True)
