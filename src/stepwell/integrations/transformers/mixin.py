"""The public classes, which put stepwell's methods behind those of any other subclass."""

import copy
import inspect
import signal
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch
import transformers

from stepwell.checkpoint.host import (
    Address,
    CheckpointOptions,
    Location,
    NativeRun,
    checked_options,
    download,
    is_url,
    scheme_of,
)
from stepwell.compat.trainers import check_hooks, drop_jit_callback
from stepwell.distributed.ranks import Ranks
from stepwell.errors import TrainingError
from stepwell.integrations.transformers.resuming import Resuming
from stepwell.integrations.transformers.run import Run
from stepwell.loading import Source

_GATHER = "stage3_gather_16bit_weights_on_model_save"
_CORE = Resuming.__mro__[: Resuming.__mro__.index(transformers.Trainer)]
"""The classes that replace methods of the stock Trainer. Other subclasses' overrides wrap them."""

if TYPE_CHECKING:
    _Trainer = Resuming
else:
    _Trainer = object


class TrainerOptions(TypedDict, total=False):
    """The arguments that `TrainerMixin` adds."""

    recipe: "Source | None"
    checkpoints: CheckpointOptions | None
    overwrite: bool
    checkpoint_dir: Address | None
    storage_options: Mapping[str, Any] | None


class TrainerMixin(_Trainer):
    """Gives any subclass of `transformers.Trainer` stepwell's optimizers and checkpoints.

    Write `class Mine(TrainerMixin, Theirs)`, with the bases in either order. The other class's
    overrides still run, and reach stepwell's code through `super()`. To save more objects in each
    checkpoint, override `extra_state()`, and add them by name to the dict that `super()` gives.

    Args:
        recipe: Anything that `load_recipe` takes. Its optimizer, schedule and clip replace those
            in the `TrainingArguments`.
        checkpoints: Any options of `Checkpoints`, as in `{"background": True}`.
        overwrite: Let a run that does not resume delete the checkpoints in its folder.
        checkpoint_dir: A folder or URL for the checkpoints. By default, `output_dir`.
        storage_options: The endpoint and credentials for a URL, as `Checkpoints` takes them.
    """

    __signature__: inspect.Signature | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Put the mixin in front of the other trainer classes, and the core behind them."""
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, transformers.Trainer):
            return
        order = [each for each in cls.__mro__[1:-1] if each not in _CORE]
        if any(each.__module__.startswith("trl.") for each in order):
            for_trl = import_module("stepwell.integrations.trl").TrainerMixin
            if for_trl not in order:
                order.insert(order.index(TrainerMixin), for_trl)
        first = next(
            index
            for index, each in enumerate(order)
            if issubclass(each, transformers.Trainer) and not issubclass(each, TrainerMixin)
        )
        order[first:] = sorted(order[first:], key=lambda each: not issubclass(each, TrainerMixin))
        order[(at := order.index(transformers.Trainer)) : at] = _CORE
        if tuple(order) != cls.__mro__[1:-1]:
            cls.__bases__ = tuple(order)
        cls.__signature__ = _signature_of(cls)

    def __init__(
        self,
        *args: Any,
        recipe: "Source | None" = None,
        checkpoints: CheckpointOptions | None = None,
        overwrite: bool = False,
        checkpoint_dir: Address | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, transformers.Trainer):
            raise TrainingError("TrainerMixin needs a Trainer: class Mine(TrainerMixin, Theirs)")
        check_hooks(transformers.Trainer)
        self._source, self._remote = recipe, None
        self._options = {"overwrite": overwrite, "storage_options": storage_options}
        self._options |= checked_options(checkpoints)
        self._storage_options = self._options["storage_options"]  # type: ignore[assignment]
        args = tuple(map(self._with_local_output, args))
        super().__init__(*args, **{k: self._with_local_output(v) for k, v in kwargs.items()})
        self._root = self._remote if checkpoint_dir is None else self._locate(checkpoint_dir)
        drop_jit_callback(self)
        if self.is_deepspeed_enabled:  # without it, a push from ZeRO-3 has no weights
            zero = self._deepspeed_config.get("zero_optimization", {})
            if zero.get("stage") == 3:
                zero[_GATHER] = self.args.push_to_hub or zero.get(_GATHER, True)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        overwrite: bool = False,
        restart: Collection[str] = (),
        **kwargs: Any,
    ) -> Any:
        """Train as `transformers.Trainer.train` does.

        Args:
            resume_from_checkpoint: A checkpoint or a run's folder, or its URL. True takes this
                run's newest whole checkpoint, and starts afresh if there is none yet.
            trial: As for the stock Trainer.
            overwrite: Let a run that does not resume delete the checkpoints in its folder.
            restart: Names in `extra_state` that may start afresh, if the checkpoint lacks them.
        """
        root: Location = Path(self._get_output_dir(trial)).absolute()
        if self._root is not None:
            root = self._root if trial is None else self._root / root.name
        source = resume_from_checkpoint or False
        source = source if isinstance(source, bool) else self._locate(source)
        clears = bool(self._options["overwrite"] or overwrite) and source is False
        with ExitStack() as stack:
            if self.args.enable_jit_checkpoint:  # after the save, train() returns
                earlier = signal.signal(signal.SIGTERM, self._stop_training)
                stack.callback(signal.signal, signal.SIGTERM, earlier)
            ranks = stack.enter_context(closing(Ranks()))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            options = self._options | {"overwrite": clears}
            self._run = Run(root, options, ranks, scratch, stack, source, restart)
            self._lent, self._trial = None, trial
            # DeepSpeed's engine is made once, so its checkpoint must be known to be whole by then.
            folder = self._find(verify=self.is_deepspeed_enabled)
            return super().train(folder, trial, *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches = (
            self._run.position.fetching(epoch_iterator) if self.is_in_train else epoch_iterator
        )
        return super().get_batch_samples(batches, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """An override may write into the step's folder before it calls `super()`."""
        self._settle()
        self._was_there = self._local_folder(trial).exists()
        if self._overrides("_save_checkpoint", but=("trl",)):
            self._run.ranks.decide(None, len)  # no rank writes before rank 0 has looked
        super()._save_checkpoint(model, trial)

    def _load_best_model(self) -> None:
        """An override can read only a local folder."""
        best = self._locate(given := self.state.best_model_checkpoint or "")
        if is_url(best) and self._overrides("_load_best_model"):
            folder = download(NativeRun.at(best), self._run.scratch / best.name)
            self.state.best_model_checkpoint = str(folder)
        try:
            super()._load_best_model()
        finally:
            self.state.best_model_checkpoint = given

    def _stop_training(self, *_: object) -> None:
        self.control.should_training_stop = True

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


def _signature_of(kind: type) -> inspect.Signature | None:
    """The other trainer's arguments and ours, unless a class before the mixin has its own."""
    first, *others = (each for each in kind.__mro__ if "__init__" in vars(each))
    if first is not TrainerMixin:
        return None
    theirs, ours = (inspect.signature(vars(each)["__init__"]) for each in (others[0], first))
    added = [each for each in ours.parameters.values() if each.kind is each.KEYWORD_ONLY]
    kept = [
        p
        for p in list(theirs.parameters.values())[1:]
        if p.name not in TrainerOptions.__annotations__
    ]
    return theirs.replace(parameters=sorted(kept + added, key=lambda each: each.kind))


class Trainer(TrainerMixin, transformers.Trainer):
    """A drop-in for `transformers.Trainer`, which also takes the arguments of `TrainerMixin`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            model: torch.nn.Module | None = None,
            args: transformers.TrainingArguments | None = None,
            data_collator: Callable[..., Any] | None = None,
            train_dataset: Any = None,
            eval_dataset: Any = None,
            processing_class: Any = None,
            model_init: Callable[..., torch.nn.Module] | None = None,
            compute_loss_func: Callable[..., Any] | None = None,
            compute_metrics: Callable[..., Any] | None = None,
            callbacks: list[transformers.TrainerCallback] | None = None,
            optimizers: tuple[Any, Any] = (None, None),
            optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
            preprocess_logits_for_metrics: Callable[..., Any] | None = None,
            **options: Unpack[TrainerOptions],
        ) -> None: ...
