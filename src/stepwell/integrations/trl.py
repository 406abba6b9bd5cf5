"""TRL's trainers, with stepwell's optimizers and checkpoints.

A checkpoint also holds what TRL's own leave out: a synced reference model, and GRPO's completions
that are still to be trained on.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor
from trl.trainer import dpo_trainer, grpo_trainer, sft_trainer
from trl.trainer.callbacks import SyncRefModelCallback

from stepwell.compat import trainers, zero
from stepwell.errors import warn
from stepwell.integrations import transformers
from stepwell.names import is_deepspeed, reshard

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "TrainerMixin"]

_PROGRESS = "trl"


class TrainerMixin(transformers.TrainerMixin):
    """stepwell's optimizers and checkpoints for any other trainer of TRL's.

    It is `stepwell.integrations.transformers.TrainerMixin`, with the same arguments, and it also
    saves a reference model that `sync_ref_model` changes.
    """

    def extra_state(self) -> dict[str, Any]:
        state = super().extra_state()
        for reference in self._synced_references():
            if is_deepspeed(reference):  # an engine of its own, which trains nothing
                is_split = reference.zero_optimization_stage() == 3
                reference = _Gathered(reference.module) if is_split else reference.module
            state["reference"] = reference
        return state

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """With no backward pass, FSDP2 leaves whole weights in a reference, and its sync fails."""
        loss = super().training_step(*args, **kwargs)
        for reference in self._synced_references():
            reshard(reference)
        return loss

    def _synced_references(self) -> list[Any]:
        callbacks = self.callback_handler.callbacks
        syncing = (each for each in callbacks if isinstance(each, SyncRefModelCallback))
        return [each.ref_model for each in syncing if each.ref_model is not None]

    def _resumed_without(self, names: list[str]) -> None:
        """Counters that only the logs show are worth no warning."""
        if others := [name for name in names if name != _PROGRESS]:
            super()._resumed_without(others)


class _CountsTokens(TrainerMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        trainers.check_attributes(self, trainers.TRL_PROGRESS)

    def extra_state(self) -> dict[str, Any]:
        return super().extra_state() | {_PROGRESS: _Attributes(self, trainers.TRL_PROGRESS)}


class SFTTrainer(_CountsTokens, sft_trainer.SFTTrainer):
    """A drop-in for `trl.SFTTrainer`, which also takes the arguments of `TrainerMixin`."""


class DPOTrainer(_CountsTokens, dpo_trainer.DPOTrainer):
    """A drop-in for `trl.DPOTrainer`, which also takes the arguments of `TrainerMixin`."""


class GRPOTrainer(TrainerMixin, grpo_trainer.GRPOTrainer):
    """A drop-in for `trl.GRPOTrainer`, which also takes the arguments of `TrainerMixin`."""

    _sampler: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        trainers.check_attributes(self, trainers.GRPO_PROGRESS)

    def extra_state(self) -> dict[str, Any]:
        return super().extra_state() | {_PROGRESS: _Generation(self)}

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._sampler = super()._get_train_sampler(*args, **kwargs)
        return self._sampler

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """TRL writes a file into `output_dir`'s checkpoint, even if ours is elsewhere."""
        local = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        is_elsewhere = self._run.root != local.parent.absolute()
        with _scratch_folder(local, wanted=is_elsewhere and self.args.should_save):
            super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """TRL's sampler would shuffle any resumed epoch as it did the first."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if self._sampler is not None:
            for _ in range(math.floor(self.state.epoch or 0)):
                next(iter(self._sampler), None)


class _Attributes:
    """Some attributes of a trainer, as a state dict."""

    def __init__(self, trainer: Any, names: tuple[str, ...]) -> None:
        self._attributes, self._names = vars(trainer), names

    def state_dict(self) -> dict[str, Any]:
        return {name: self._attributes[name] for name in self._names if name in self._attributes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._attributes.update(state)


class _Generation:
    """GRPO's entropy controller and its unused completions.

    The completions fit only the ranks and batch sizes that they were generated for.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._entropy = trainer, _Attributes(trainer, trainers.GRPO_ENTROPY)
        arguments = trainer.args
        self._division = [
            *(arguments.world_size, arguments.per_device_train_batch_size),
            *(arguments.gradient_accumulation_steps, arguments.steps_per_generation),
            *(arguments.num_generations, arguments.num_iterations),
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "entropy": self._entropy.state_dict(),
            "division": self._division,
            "generation": trainers.generation_state(self._trainer),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entropy.load_state_dict(state["entropy"])
        if state["division"] != self._division:
            warn(
                "the ranks or GRPO's batch sizes have changed, so completions are generated afresh"
            )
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


@contextmanager
def _scratch_folder(path: Path, *, wanted: bool) -> Iterator[None]:
    if not wanted or path.exists():
        yield
        return
    path.mkdir(parents=True)
    try:
        yield
    finally:
        shutil.rmtree(path)
