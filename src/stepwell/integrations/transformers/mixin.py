"""transformers' `Trainer` and its subclasses, with stepwell's optimizers and checkpoints."""

import copy
import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from huggingface_hub import HfApi
from torch.distributed.fsdp import StateDictType
from transformers.trainer_callback import ExportableState

from stepwell.checkpoint.host import (
    IS_BEST,
    Address,
    Best,
    Checkpoints,
    DamagedError,
    Generators,
    Location,
    NativeRun,
    SavedRun,
    check_private,
    download,
    find_checkpoint,
    is_url,
    locate,
    logged_at,
    scheme_of,
    upload,
    watch_frozen,
)
from stepwell.compat.trainers import check_hooks
from stepwell.distributed.ranks import Ranks
from stepwell.engines import deepspeed
from stepwell.errors import CheckpointError, TrainingError, listing, warn
from stepwell.loading import Source, load_recipe
from stepwell.logs import history
from stepwell.recipe.building import build_optimizer
from stepwell.recipe.schema import Recipe
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.stepper.scheduler import Scheduler

__all__ = ["Trainer", "TrainerMixin"]

_ENDLESS = 10**9  # an optimizer does not depend on the run's length, but a recipe needs one
_OPTIMIZER_ONLY = "deepspeed=null", "lr_scheduler_type=constant", "lr_scheduler_kwargs={}"
_GATHER = "stage3_gather_16bit_weights_on_model_save"


class _Secret(str):
    """Pickles as None. The Trainer pickles its arguments beside the model, and pushes that file."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


@dataclasses.dataclass
class _Run:
    """What one call of `train` works with."""

    root: Location
    ranks: Ranks
    scratch: Path
    open: Callable[[dict[str, Any]], Checkpoints]
    """Makes `checkpoints`, once the Trainer has wrapped the model and made the optimizer."""
    source: Location | bool = False
    """A checkpoint or a run's folder to resume from; True for the newest in `root`, if any."""
    saved: SavedRun | None = None
    is_verified: bool = True
    """False while some of the files of `saved` have not been compared with their hashes."""
    checkpoints: Checkpoints | None = None
    entries: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The state of `checkpoints`."""
    generators: dict[str, Any] | None = None

    def find(self, *, verify: bool) -> str | None:
        """Choose `saved`, and give a local folder from which the Trainer can read its progress.

        Without `verify`, a bucket's large files are left to be checked as they are loaded.
        """
        place = self.root if isinstance(self.source, bool) else self.source
        if self.source:
            is_root = self.source is True
            self.saved = find_checkpoint(
                place, "copy" if verify else "resume", self.ranks, is_root=is_root
            )
        if (saved := self.saved) is None:
            return None
        self.is_verified = verify or not is_url(saved.path)
        return str(download(saved, self.scratch, [saved.folder / history.NAME]))


class _Core(transformers.Trainer):
    """Replaces methods of the stock Trainer. Other subclasses' overrides wrap these."""

    _source: "Source | None"
    _storage_options: Mapping[str, Any] | None
    _remote: Location | None
    """The bucket that was given as `output_dir`."""
    _run: _Run
    _per_epoch = 1
    _built: torch.optim.Optimizer | None = None
    _folded: GuardedOptimizer | None = None

    def extra_state(self) -> dict[str, Any]:
        """Further objects with `state_dict` and `load_state_dict`, by name, for each checkpoint.

        Override this, and add to what `super()` gives.
        """
        return {}

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)
        self._per_epoch = values[1]  # in updates, for a recipe with lengths in epochs
        return values

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(model)
        recipe = self._recipe(self.state.max_steps or _ENDLESS)
        if recipe.accumulation.fp32:
            raise TrainingError("the Trainer sums the gradients itself; remove accumulation.fp32")
        limit = recipe.clip.norm or 0.0
        if self.is_deepspeed_enabled:
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            if config.setdefault("gradient_clipping", limit) != limit:
                raise TrainingError(deepspeed.clip_conflict(config["gradient_clipping"], recipe))
            config.setdefault("zero_force_ds_cpu_optimizer", False)
            deepspeed.check_recipe(recipe)
        trained: Any = self.model if model is None else model
        optimizer = build_optimizer(trained, recipe, bare=self.is_deepspeed_enabled)
        self.optimizer = self._built = optimizer
        if self.is_deepspeed_enabled:
            deepspeed.check_optimizer(optimizer)
        elif isinstance(optimizer, GuardedOptimizer):
            self._folded = optimizer
        self.args.max_grad_norm = limit
        return optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        if self._source is not None and self.lr_scheduler is None:
            driven: Any = optimizer or self.optimizer
            recipe = self._recipe(num_training_steps)
            if recipe.schedule.name == "plateau" and self.args.eval_strategy == "no":
                raise TrainingError("a plateau schedule follows the evaluations; set eval_strategy")
            self.lr_scheduler = Scheduler(driven, recipe)  # type: ignore[assignment]
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._folded is not None and (last := self._folded.last_step):
            logs["grad_norm"] = last.grad_norm
        super().log(logs, *args, **kwargs)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """The repository is private unless `hub_private_repo` is False."""
        if self.args.hub_private_repo is None:
            self.args.hub_private_repo = True
        super().init_hf_repo(*args, **kwargs)
        private = self.args.hub_private_repo if kwargs.get("private") is None else kwargs["private"]
        if private and self.is_world_process_zero():
            api = HfApi(token=kwargs.get("token") or self.args.hub_token)
            check_private(api, str(self.hub_model_id), "hub_private_repo=False")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the whole model to a folder or a URL, however the model is sharded."""
        self._hide_token()
        target = self._remote if output_dir is None else self._locate(output_dir)
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        if plugin is not None:  # for any other type, the stock method writes nothing
            kind, plugin.state_dict_type = plugin.state_dict_type, StateDictType.FULL_STATE_DICT
        try:
            if target is None or not is_url(target) or (_internal_call and output_dir is None):
                return super().save_model(output_dir, _internal_call)
            with tempfile.TemporaryDirectory() as folder, closing(Ranks()) as ranks:
                super().save_model(folder, _internal_call)
                ranks.first(lambda: upload(Path(folder), target))
        finally:
            if plugin is not None:
                plugin.state_dict_type = kind

    def _hide_token(self) -> None:
        self.args.hub_token = self.args.hub_token and _Secret(self.args.hub_token)

    def _locate(self, address: Address) -> Location:
        return locate(address, self._storage_options)

    def _recipe(self, total_steps: int) -> Recipe:
        if self._source is None:
            return load_recipe(self.args, dialect="transformers", overrides=_OPTIMIZER_ONLY)
        recipe = load_recipe(self._source, total_steps=total_steps).for_training()
        given = self._source if isinstance(self._source, Recipe) else recipe
        defaults = {field.name: field.default for field in dataclasses.fields(self.args)}
        if "optimizer" not in given.model_fields_set:
            recipe = self._over_arguments(recipe, given, total_steps)
        elif "lr" not in recipe.written and self.args.learning_rate != defaults["learning_rate"]:
            recipe = recipe.with_options(lr=self.args.learning_rate)
        return recipe.with_steps_per_epoch(self._per_epoch)

    def _over_arguments(self, recipe: Recipe, given: Recipe, total_steps: int) -> Recipe:
        """A recipe without an optimizer replaces only the sections that it was `given` with."""
        has_schedule = bool(given.schedule.model_fields_set - {"total_steps"})
        sections = given.model_fields_set - (set() if has_schedule else {"schedule"})
        overrides = _OPTIMIZER_ONLY if has_schedule else ["deepspeed=null"]
        theirs = load_recipe(
            self.args, dialect="transformers", total_steps=total_steps, overrides=overrides
        )
        return load_recipe(theirs.to_dict() | recipe.model_dump(mode="json", include=sections))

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
        return None if self._folded is not None else super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return None if self._folded is not None else super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """If loading finds a bucket's checkpoint damaged, start again from the newest whole one."""
        loop = partial(super()._inner_training_loop, batch_size, args)
        try:
            return loop(resume_from_checkpoint, trial, ignore_keys_for_eval)
        except CheckpointError as error:
            if self._run.is_verified or not isinstance(error.__cause__, DamagedError):
                raise
        return loop(self._run.find(verify=True), trial, ignore_keys_for_eval)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        """The stock method gets no checkpoint, as it would have DeepSpeed unpickle it unchecked."""
        saved = self._run.saved
        if self.is_deepspeed_enabled and saved and not isinstance(saved, NativeRun):
            raise TrainingError(
                f"DeepSpeed cannot take the moments in {saved.path}; resume without DeepSpeed, or "
                "start a new run from its weights with from_pretrained"
            )
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)  # type: ignore[no-untyped-call]
        if self._source is not None and self._built is None:
            warn(
                "the recipe's optimizer and clip have no effect, as an argument, a subclass or "
                "DeepSpeed's config supplied the optimizer; remove one of the two"
            )
        self._watch_frozen()
        if saved is None and self.args.save_strategy != "no":
            self._checkpoints_of({}).save_if_due(0)  # a used folder is refused before any step
        if resume_from_checkpoint is not None:
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        return prepared

    def _watch_frozen(self) -> None:
        state = {**self.extra_state(), "model": self.model_wrapped}
        watch_frozen(
            {name: each for name, each in state.items() if isinstance(each, torch.nn.Module)}
        )

    def _checkpoints_of(self, extra: Mapping[str, Any]) -> Checkpoints:
        entries: dict[str, Any] = {"model": self.model_wrapped}
        if not self.args.save_only_model:
            entries |= {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
            entries |= {} if self.is_deepspeed_enabled else {"optimizer": self.optimizer}
            if taken := entries.keys() & extra.keys():
                raise TrainingError(f"extra_state has the name {min(taken)!r}; choose another")
            entries |= extra
        run = self._run
        run.entries.clear()
        run.entries.update(
            {n: each for n, each in entries.items() if each is not None or n in extra}
        )
        run.checkpoints = run.checkpoints or run.open(run.entries)
        return run.checkpoints

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        state, root = self.state, self._run.root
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
        metrics = logged_at(state.global_step, state.log_history)
        metrics[IS_BEST] = state.global_step if is_best else None
        files = {history.NAME: progress.encode()}
        checkpoints = self._checkpoints_of(self.extra_state())
        folder = checkpoints.save(state.global_step, metrics, files=files)
        if self.args.push_to_hub:
            self._push(folder)

    def _push(self, folder: Location) -> None:
        self._hide_token()
        if not is_url(folder):
            self._push_from_checkpoint(str(folder))
        elif self.is_world_process_zero() and self.args.hub_strategy != "end":
            self._finish_current_push()
            copies = Path(self.args.output_dir or "") / "_pushed"  # "_" keeps it out of the upload
            shutil.rmtree(copies, ignore_errors=True)
            self._push_from_checkpoint(str(download(NativeRun.at(folder), copies / folder.name)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Everything is restored here, once the model is wrapped and the optimizer exists."""
        if checkpoint is None or (saved := self._run.saved) is None:
            return
        held = saved.entries
        extra = self.extra_state()
        if lacking := [name for name in extra if name not in held]:
            self._resumed_without(lacking)
        checkpoints = self._checkpoints_of({n: each for n, each in extra.items() if n in held})
        checkpoints.resume(saved.path)
        self._run.is_verified = True
        self._run.generators = Generators().state_dict()
        if (step := self.state.best_global_step) and not self.state.best_model_checkpoint:
            best = saved.path.parent / f"checkpoint-{step}"  # the Trainer forgets a URL
            self.state.best_model_checkpoint = str(best) if best.is_dir() else None

    def _resumed_without(self, names: list[str]) -> None:
        warn(f"the checkpoint has no state for {listing(map(repr, names))}, which starts afresh")

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer asks again, after it has skipped the batches that were used."""
        if self._run.generators is not None:
            Generators().load_state_dict(self._run.generators)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        pass

    def _load_scaler(self, checkpoint: str | None) -> None:
        pass

    def _load_best_model(self) -> None:
        best = self._locate(self.state.best_model_checkpoint or "")
        self._checkpoints_of({}).resume(best, weights_only=True)


if TYPE_CHECKING:
    _Trainer = _Core
else:
    _Trainer = object


class TrainerMixin(_Trainer):
    """Gives any subclass of `transformers.Trainer` stepwell's optimizers and checkpoints.

    Write `class Mine(TrainerMixin, Theirs)`, with the bases in either order. The other class's
    overrides still run, and reach stepwell's code through `super()`. To save more objects in each
    checkpoint, override `extra_state()`, and add them by name to the dict that `super()` gives.

    Args:
        recipe: Anything that `load_recipe` takes. Its optimizer, schedule and clip replace those
            in the `TrainingArguments`.
        overwrite: Let a run that does not resume delete the checkpoints in its folder.
        checkpoint_dir: A folder or URL for the checkpoints. By default, `output_dir`.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Put the mixin in front of the other trainer classes, and `_Core` behind them."""
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, transformers.Trainer):
            return
        order = [each for each in cls.__mro__[1:-1] if each is not _Core]
        first = next(
            index
            for index, each in enumerate(order)
            if issubclass(each, transformers.Trainer) and not issubclass(each, TrainerMixin)
        )
        order[first:] = sorted(order[first:], key=lambda each: not issubclass(each, TrainerMixin))
        order.insert(order.index(transformers.Trainer), _Core)
        if tuple(order) != cls.__mro__[1:-1]:
            cls.__bases__ = tuple(order)

    def __init__(
        self,
        *args: Any,
        recipe: "Source | None" = None,
        overwrite: bool = False,
        checkpoint_dir: Address | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, transformers.Trainer):
            raise TrainingError("TrainerMixin needs a Trainer: class Mine(TrainerMixin, Theirs)")
        check_hooks(transformers.Trainer)
        self._source, self._overwrite, self._storage_options = recipe, overwrite, storage_options
        self._remote = None
        args = tuple(map(self._with_local_output, args))
        super().__init__(*args, **{k: self._with_local_output(v) for k, v in kwargs.items()})
        self._root = self._remote if checkpoint_dir is None else self._locate(checkpoint_dir)
        if self.is_deepspeed_enabled:  # without it, a push from ZeRO-3 has no weights
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            zero = config.get("zero_optimization", {})
            if zero.get("stage") == 3:
                zero[_GATHER] = self.args.push_to_hub or zero.get(_GATHER, True)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Train as `transformers.Trainer.train` does.

        Args:
            resume_from_checkpoint: A checkpoint or a run's folder, or its URL. True takes this
                run's newest whole checkpoint, and starts afresh if there is none yet.
            trial: As for the stock Trainer.
            overwrite: Let a run that does not resume delete the checkpoints in its folder.
        """
        root: Location = Path(self._get_output_dir(trial)).absolute()
        if self._root is not None:
            root = self._root if trial is None else self._root / root.name
        limit, stack = self.args.save_total_limit, ExitStack()

        def open_checkpoints(entries: dict[str, Any]) -> Checkpoints:
            checkpoints = Checkpoints(
                root,
                entries,
                keep=limit or None,
                keep_best=Best(IS_BEST, "max") if limit else None,
                overwrite=(self._overwrite or overwrite) and not resume_from_checkpoint,
                tokenizer=self.processing_class,
                consolidate=self.args.push_to_hub,
                at_end=False,
                on_signal=False,
                storage_options=self._storage_options,
            )
            return stack.enter_context(checkpoints)

        with stack:
            ranks = stack.enter_context(closing(Ranks()))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            source = resume_from_checkpoint or False
            source = source if isinstance(source, bool) else self._locate(source)
            self._run = _Run(root, ranks, scratch, open_checkpoints, source)
            # DeepSpeed's engine is made once, so its checkpoint must be known to be whole by then.
            folder = self._run.find(verify=self.is_deepspeed_enabled)
            return super().train(folder, trial, *args, **kwargs)

    def _with_local_output(self, given: Any) -> Any:
        """The Trainer and its loggers would take a URL for the name of a local folder."""
        if not isinstance(given, transformers.TrainingArguments) or not given.output_dir:
            return given
        if scheme_of(given.output_dir) is None:
            return given
        place, local = self._locate(given.output_dir), copy.copy(given)
        if is_url(place):
            self._remote, place = place, Path(tempfile.mkdtemp(prefix="stepwell-")) / place.name
        local.output_dir = str(place)
        return local


class Trainer(TrainerMixin, transformers.Trainer):
    """A drop-in for `transformers.Trainer`, which also takes the arguments of `TrainerMixin`."""
