"""The Trainer's optimizer, schedule, clip and averages."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch import Tensor, nn

from stepwell.checkpoint.host import bare
from stepwell.engines import deepspeed
from stepwell.errors import TrainingError, listing
from stepwell.loading import Source, load_recipe
from stepwell.recipe.building import Options, build_optimizer, guards_of, set_guards
from stepwell.recipe.optimizers import NativeConfig
from stepwell.recipe.schema import ClipConfig, Recipe
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.result import StepResult
from stepwell.stepper.averages import BufferAverages
from stepwell.stepper.scheduler import Scheduler

_ENDLESS = 10**9  # an optimizer does not depend on the run's length, but a recipe needs one
_OPTIMIZER_ONLY = "deepspeed=null", "lr_scheduler_type=constant", "lr_scheduler_kwargs={}"
_OF_THE_OPTIMIZER = {"optimizer", "groups", "no_decay"}
_ADAMW_OPTIONS = "lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"


class Updates(transformers.Trainer):
    _source: "Source | None"
    _per_epoch = 1
    _built: torch.optim.Optimizer | None = None
    """The optimizer, if it was built from the recipe or the arguments."""
    _guarded: GuardedOptimizer | None = None
    _clips_itself = _trainer_clips = False
    _averages: BufferAverages | None = None
    """Not None if the optimizer keeps an EMA."""
    _last_update: StepResult | None = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block the model holds the EMA, for `evaluate`, `predict` or `save_model`."""
        if self._averages is None or not isinstance(self._guarded, Optimizer):
            raise TrainingError("this run has no EMA; train with a recipe that sets ema_decay")
        with self._guarded.averaged(), self._averages.swapped_in():
            yield

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)
        self._per_epoch = values[1]  # in updates, for a recipe with lengths in epochs
        return values

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(model)
        trained: Any = self.model if model is None else model
        recipe = self._recipe(self.state.max_steps or _ENDLESS)
        chosen = self._decay_choices(trained, recipe)
        if self._overrides("get_optimizer_cls_and_kwargs"):
            theirs = super().create_optimizer(model)
            if type(theirs) is not torch.optim.AdamW:
                return theirs
            chosen = self._group_choices(trained, theirs, chosen or {})
        if self.is_deepspeed_enabled:
            config, limit = self._deepspeed_config, recipe.clip.norm or 0.0
            if config.setdefault("gradient_clipping", limit) != limit:
                raise TrainingError(deepspeed.clip_conflict(config["gradient_clipping"], recipe))
            config.setdefault("zero_force_ds_cpu_optimizer", False)
            deepspeed.check_recipe(recipe)
        outside = (chosen or {}).keys() - set(trained.parameters())
        if outside and "clip" not in self._sections():  # the Trainer clips only the model's
            recipe, self._trainer_clips = recipe.model_copy(update={"clip": ClipConfig()}), True
        optimizer = build_optimizer(trained, recipe, bare=self.is_deepspeed_enabled, chosen=chosen)
        if self.is_deepspeed_enabled:
            deepspeed.check_optimizer(optimizer)
        self.optimizer = self._built = optimizer
        return optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        if self.lr_scheduler is None and self._sections() & {"optimizer", "schedule"}:
            driven: Any = optimizer or self.optimizer
            recipe = self._recipe(num_training_steps)
            if recipe.schedule.name == "plateau" and self.args.eval_strategy == "no":
                raise TrainingError("a plateau schedule follows the evaluations; set eval_strategy")
            self.lr_scheduler = Scheduler(driven, recipe)  # type: ignore[assignment]
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """An evaluation during training covers the EMA too, as in `eval_ema_loss`."""
        loop, arguments = super().evaluation_loop, (prediction_loss_only, ignore_keys)
        output = loop(dataloader, description, *arguments, metric_key_prefix)
        if self._averages is not None and self.is_in_train and output.metrics is not None:
            with self.averaged():
                averaged = loop(dataloader, description, *arguments, f"{metric_key_prefix}_ema")
            output.metrics.update(averaged.metrics or {})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._clips_itself and (last := self._last_update):
            logs["grad_norm"] = last.grad_norm
        super().log(logs, *args, **kwargs)

    @property
    def _deepspeed_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.accelerator.state.deepspeed_plugin.deepspeed_config
        return config

    def _overrides(self, *methods: str, but: tuple[str, ...] = ()) -> bool:
        """Whether a class from outside stepwell and the packages in `but` has one of `methods`."""
        return any(
            vars(kind).keys() & methods
            for kind in type(self).__mro__
            if kind is not transformers.Trainer
            and kind.__module__.partition(".")[0] not in ("stepwell", *but)
        )

    def _decay_choices(self, model: nn.Module, recipe: Recipe) -> dict[Tensor, Options] | None:
        """The weight decay of each parameter that a subclass treats otherwise than the Trainer."""
        if not self._overrides("get_decay_parameter_names"):
            return None
        usual = set(transformers.Trainer.get_decay_parameter_names(self, model))
        theirs, decay = set(self.get_decay_parameter_names(model)), recipe.optimizer.weight_decay
        changed = {
            name: {"weight_decay": decay if name in theirs else 0.0} for name in usual ^ theirs
        }
        return {p: changed.get(name, {}) for name, p in model.named_parameters() if p.requires_grad}

    def _group_choices(
        self, model: nn.Module, theirs: torch.optim.Optimizer, earlier: dict[Tensor, Options]
    ) -> dict[Tensor, Options]:
        """The parameters of a subclass's AdamW, each with its options that no argument explains."""
        args, decayed = self.args, self.get_decay_parameter_names(model)
        usual: Options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
        usual |= {"eps": args.adam_epsilon, "amsgrad": False, "maximize": False}
        decays = {p: args.weight_decay * (name in decayed) for name, p in model.named_parameters()}
        return {
            param: earlier.get(param, {})
            | {
                key: group[key]
                for key in _ADAMW_OPTIONS
                if group[key] != usual.get(key, decays.get(param))
            }
            for group in theirs.param_groups
            for param in group["params"]
            if param.requires_grad
        }

    def _sections(self) -> set[str]:
        """Those that the user's recipe was written with."""
        if self._source is None:
            return set()
        given = self._source
        if not isinstance(given, Recipe):
            given = load_recipe(given, total_steps=self.state.max_steps or _ENDLESS)
        has_schedule = bool(given.schedule.model_fields_set - {"total_steps"})
        return given.model_fields_set - (set() if has_schedule else {"schedule"})

    def _recipe(self, total_steps: int) -> Recipe:
        """One without an optimizer replaces only the sections that it was written with."""
        if self._source is None:
            return load_recipe(self.args, dialect="transformers", overrides=_OPTIMIZER_ONLY)
        recipe = load_recipe(self._source, total_steps=total_steps).for_training()
        defaults = {field.name: field.default for field in dataclasses.fields(self.args)}
        if "optimizer" not in (sections := self._sections()):
            theirs = load_recipe(self.args, dialect="transformers", overrides=_OPTIMIZER_ONLY)
            own = recipe.model_dump(mode="json", include=sections)
            recipe = load_recipe(theirs.to_dict() | own)
        elif "lr" not in recipe.written and self.args.learning_rate != defaults["learning_rate"]:
            recipe = recipe.with_options(lr=self.args.learning_rate)
        return recipe.with_steps_per_epoch(self._per_epoch)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)  # type: ignore[no-untyped-call]
        optimizer, sections = bare(self.optimizer), self._sections()
        self._guarded = optimizer if isinstance(optimizer, GuardedOptimizer) else None
        if self._guarded not in (None, self._built):  # the user has replaced it since
            self._built = None
        sets_clip = (self._built is not None or "clip" in sections) and not self._trainer_clips
        self._clips_itself = sets_clip and self._guarded is not None
        if self._built is not None or sections:
            self._check_recipe(recipe := self._recipe(max_steps), sections)
            if sets_clip:
                self.args.max_grad_norm = recipe.clip.norm or 0.0
            if self._guarded is not None and self._built is None:
                set_guards(self._guarded, _only(recipe, sections))
        self._averages, self._last_update = None, None
        if (guarded := self._guarded) is not None:
            guarded.watch(self.model_wrapped)  # FSDP2 has replaced the parameters
            if isinstance(guarded, Optimizer) and any(g["ema_decay"] for g in guarded.param_groups):
                self._averages = BufferAverages(guarded)
        return prepared

    def _check_recipe(self, recipe: Recipe, sections: set[str]) -> None:
        """Every section applies, or is refused."""
        unmet = sections & _OF_THE_OPTIMIZER if self._built is None else set()
        if self._built is None and self._guarded is None:
            needs_ours = guards_of(_only(recipe, sections)).keys() - {"max_grad_norm"}
            unmet |= sections & {"clip", "skip", "monitor"} if needs_ours else set()
            unmet |= sections & {"clip"} if self.is_deepspeed_enabled else set()
        if unmet:
            raise TrainingError(
                f"the recipe's {listing(sorted(unmet))} cannot apply, as an argument, a subclass "
                "or DeepSpeed's config supplies the optimizer; remove one of the two"
            )
        scheduler: object = self.lr_scheduler
        if isinstance(scheduler, DeepSpeedSchedulerWrapper):
            scheduler = scheduler.scheduler
        if "schedule" in sections and not isinstance(scheduler, Scheduler):
            raise TrainingError(
                "the recipe's schedule cannot apply, as an argument, a subclass or DeepSpeed's "
                "config supplies the scheduler; remove one of the two"
            )
        if recipe.accumulation.fp32 or not recipe.accumulation.sharded:
            raise TrainingError("the Trainer sums the gradients itself; remove accumulation")
        if (scale := recipe.loss_scale) != type(scale)(enabled=scale.enabled) or (
            scale.enabled not in (None, self.args.fp16)
        ):
            raise TrainingError(
                "the Trainer scales the loss itself; remove loss_scale, and set fp16"
            )
        releases = isinstance(config := recipe.optimizer, NativeConfig) and config.gradient_release
        if releases and (self.args.gradient_accumulation_steps > 1 or self.args.fp16):
            raise TrainingError(
                "gradient_release updates in each backward pass, so the Trainer can neither "
                "accumulate nor scale the loss; turn one of the two off"
            )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each update, and again at the end of an epoch."""
        if self._guarded is not None and (last := self._guarded.last_step) is not self._last_update:
            self._last_update = last
            self._guarded.zero_grad()  # the Trainer clears only the model's
            if last is not None:
                self._after_update(last)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _after_update(self, result: StepResult) -> None:
        if self._averages is not None:
            self._averages.update(result.decision)

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        """The Trainer calls this after each evaluation, and before it saves."""
        scheduler: object = self.lr_scheduler
        if isinstance(scheduler, Scheduler) and scheduler.recipe.schedule.name == "plateau":
            name = f"eval_{(self.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
            if name not in metrics:
                raise TrainingError(f"the plateau schedule lacks {name}; set metric_for_best_model")
            scheduler.observe(metrics[name])
        return super()._determine_best_metric(metrics, trial)

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clips_itself else super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return None if self._clips_itself else super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]


def _only(recipe: Recipe, sections: set[str]) -> Recipe:
    """With only the guards that the user has written."""
    guards = {"clip": recipe.clip, "skip": recipe.skip, "monitor": recipe.monitor}
    return Recipe.model_validate({name: guards[name] for name in sections & guards.keys()})
