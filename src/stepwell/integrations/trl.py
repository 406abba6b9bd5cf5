"""TRL's trainers, with stepwell's optimizers and checkpoints.

A checkpoint also holds what TRL's own leave out: a synced reference model, and the completions that
are still to be trained on.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import TrainerCallback
from trl.trainer import dpo_trainer, grpo_trainer, sft_trainer
from trl.trainer.callbacks import BEMACallback, SyncRefModelCallback
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.sft_config import SFTConfig
from trl.trainer.utils import RepeatSampler

from stepwell.checkpoint.host import SavedRun
from stepwell.compat import trainers, zero
from stepwell.errors import warn
from stepwell.integrations import transformers
from stepwell.integrations.transformers import TrainerOptions
from stepwell.names import is_deepspeed, reshard

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "TrainerMixin"]

_PROGRESS = "trl"


class TrainerMixin(transformers.TrainerMixin):
    """stepwell's optimizers and checkpoints for any trainer of TRL's.

    It is `stepwell.integrations.transformers.TrainerMixin`, with the same arguments. That one adds
    this one by itself to a class that needs it.
    """

    _sampler: object = None

    def extra_state(self) -> dict[str, Any]:
        state = super().extra_state()
        for reference in self._synced_references():
            if is_deepspeed(reference):  # an engine of its own, which trains nothing
                is_split = reference.zero_optimization_stage() == 3
                reference = _Gathered(reference.module) if is_split else reference.module
            state["reference"] = reference
        kept = {trainers.TRL_TRAINERS.get(name) for name in self._trl_classes()}
        for names in filter(None, kept):
            trainers.check_attributes(self, names)
            generates = names == trainers.TRL_GENERATION
            state[_PROGRESS] = _Generation(self) if generates else _Attributes(self, names)
        return state

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """With no backward pass, FSDP2 leaves whole weights in a reference, and its sync fails."""
        loss = super().training_step(*args, **kwargs)
        for reference in self._synced_references():
            reshard(reference)
        return loss

    def _trl_classes(self) -> list[str]:
        return [each.__name__ for each in type(self).__mro__ if each.__module__.startswith("trl.")]

    def _synced_references(self) -> list[Any]:
        callbacks = self.callback_handler.callbacks
        syncing = (each for each in callbacks if isinstance(each, SyncRefModelCallback))
        return [each.ref_model for each in syncing if each.ref_model is not None]

    def _lacking(self, extra: dict[str, Any], saved: SavedRun) -> list[str]:
        """Without `_PROGRESS`, a stock checkpoint goes on as it would in TRL."""
        names = [name for name in super()._lacking(extra, saved) if name != _PROGRESS]
        names += [name for name in self._trl_classes() if name not in trainers.TRL_TRAINERS]
        has_bema = any(isinstance(each, BEMACallback) for each in self.callback_handler.callbacks)
        return names + ["BEMACallback"] * has_bema

    def _lends_checkpoints(self) -> bool:
        """GRPO adds a file for its entropy controller, and an unknown trainer may add any."""
        is_known = set(self._trl_classes()) <= trainers.TRL_TRAINERS.keys()
        adds_file = vars(self.args).get("use_adaptive_entropy") or not is_known
        return bool(adds_file) or super()._lends_checkpoints()

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._sampler = super()._get_train_sampler(*args, **kwargs)
        return self._sampler

    def _restore(self, saved: SavedRun) -> None:
        """TRL's sampler would shuffle any resumed epoch as it did the first."""
        super()._restore(saved)
        if isinstance(self._sampler, RepeatSampler):
            for _ in range(math.floor(self.state.epoch or 0)):
                next(iter(self._sampler), None)


class SFTTrainer(TrainerMixin, sft_trainer.SFTTrainer):
    """A drop-in for `trl.SFTTrainer`, which also takes the arguments of `TrainerMixin`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            model: str | nn.Module,
            args: SFTConfig | None = None,
            data_collator: Callable[..., Any] | None = None,
            train_dataset: Any = None,
            eval_dataset: Any = None,
            processing_class: Any = None,
            compute_loss_func: Callable[..., Any] | None = None,
            compute_metrics: Callable[..., Any] | None = None,
            callbacks: list[TrainerCallback] | None = None,
            optimizers: tuple[Any, Any] = (None, None),
            optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
            preprocess_logits_for_metrics: Callable[..., Any] | None = None,
            quantization_config: Any = None,
            peft_config: Any = None,
            formatting_func: Callable[..., str] | None = None,
            **options: Unpack[TrainerOptions],
        ) -> None: ...


class DPOTrainer(TrainerMixin, dpo_trainer.DPOTrainer):
    """A drop-in for `trl.DPOTrainer`, which also takes the arguments of `TrainerMixin`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            model: str | nn.Module,
            ref_model: nn.Module | None = None,
            args: DPOConfig | None = None,
            data_collator: Callable[..., Any] | None = None,
            train_dataset: Any = None,
            eval_dataset: Any = None,
            processing_class: Any = None,
            compute_metrics: Callable[..., Any] | None = None,
            callbacks: list[TrainerCallback] | None = None,
            optimizers: tuple[Any, Any] = (None, None),
            quantization_config: Any = None,
            peft_config: Any = None,
            **options: Unpack[TrainerOptions],
        ) -> None: ...


class GRPOTrainer(TrainerMixin, grpo_trainer.GRPOTrainer):
    """A drop-in for `trl.GRPOTrainer`, which also takes the arguments of `TrainerMixin`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            model: str | nn.Module,
            reward_funcs: Any = None,
            args: GRPOConfig | None = None,
            train_dataset: Any = None,
            eval_dataset: Any = None,
            processing_class: Any = None,
            reward_processing_classes: Any = None,
            callbacks: list[TrainerCallback] | None = None,
            optimizers: tuple[Any, Any] = (None, None),
            quantization_config: Any = None,
            peft_config: Any = None,
            tools: list[Callable[..., Any]] | None = None,
            rollout_func: Callable[..., Any] | None = None,
            environment_factory: Any = None,
            **options: Unpack[TrainerOptions],
        ) -> None: ...


class _Attributes:
    """Some attributes of a trainer, as a state dict."""

    def __init__(self, trainer: Any, names: tuple[str, ...]) -> None:
        self._attributes, self._names = vars(trainer), names

    def state_dict(self) -> dict[str, Any]:
        return {name: self._attributes[name] for name in self._names if name in self._attributes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._attributes.update(state)


class _Generation:
    """The completions that are still to be used, and GRPO's entropy controller.

    The completions fit only the ranks and batch sizes that they were generated for.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._entropy = trainer, _Attributes(trainer, trainers.GRPO_ENTROPY)
        sizes = "per_device_train_batch_size", "gradient_accumulation_steps"
        counts = "steps_per_generation", "num_generations", "num_iterations"
        self._division = [trainer.args.world_size, *map(vars(trainer.args).get, sizes + counts)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "entropy": self._entropy.state_dict(),
            "division": self._division,
            "generation": trainers.generation_state(self._trainer),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entropy.load_state_dict(state["entropy"])
        if state["division"] != self._division:
            warn("the ranks or the batch sizes have changed, so completions are generated afresh")
        elif not self._trainer.args.ignore_data_skip:
            device = self._trainer.accelerator.device
            generation = send_to_device(dict(state["generation"]), device)
            vars(self._trainer).update(generation)


class _Gathered:
    """The weights of a module that ZeRO-3 has split. The first rank saves and loads them whole."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Tensor]:
        return {name: whole.to("cpu", copy=True) for name, whole in self._whole(modified=False)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, whole in self._whole(modified=True):
            whole.copy_(state[name])

    def _whole(self, *, modified: bool) -> Iterator[tuple[str, Tensor]]:
        for name, param in self._module.named_parameters():
            with zero.gathered(param, is_modified=modified):
                if dist.get_rank() == 0:
                    yield name, param.data
