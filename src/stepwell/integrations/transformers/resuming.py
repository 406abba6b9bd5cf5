"""The Trainer's resume: one restore of everything, after which overrides load what is theirs."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import has_length

from stepwell.checkpoint.host import DamagedError, NativeRun, SavedRun, watch_frozen
from stepwell.errors import CheckpointError, TrainingError, listing, warn
from stepwell.integrations.transformers.saving import Saving
from stepwell.logs import history

_LOADERS = (
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler"),
    *("_load_scaler", "_load_rng_state"),
)


class Resuming(Saving):
    _batches: int | None = None
    """A rank's in an epoch. None for a stream."""
    _ignored: list[str] | None = None

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        self._batches = len(dataloader) if has_length(dataloader) else None
        return super().set_initial_training_values(args, dataloader, *rest)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return super().get_resumed_dataloader(dataloader, self._run.position.to_skip(num_batches))

    def _find(self, *, verify: bool) -> str | None:
        return self._run.find(verify=verify, whole=self._overrides(*_LOADERS, but=("trl",)))

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """If loading finds a bucket's checkpoint damaged, start again from the newest whole one."""
        self._ignored = ignore_keys_for_eval
        loop = partial(super()._inner_training_loop, batch_size, args)
        try:
            return loop(resume_from_checkpoint, trial, ignore_keys_for_eval)
        except CheckpointError as error:
            if self._run.is_verified or not isinstance(error.__cause__, DamagedError):
                raise
        return loop(self._find(verify=True), trial, ignore_keys_for_eval)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The Trainer works out its place from the steps, but its count of epochs has the true one.

        The two differ for a stream, which it takes for one long epoch, or another batch size.
        """
        place = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        state, accumulated = self.state, self.args.gradient_accumulation_steps
        if not (resume_from_checkpoint and state.epoch) or self.args.ignore_data_skip:
            return place
        if (length := self._batches) is not None:
            if abs((state.epoch - place[0]) * length - place[1]) < 0.5:
                return place
            epoch, fraction = divmod(state.epoch, 1)
            used = round(fraction * length / accumulated) * accumulated
            if abs(off := used - fraction * length) > 1e-6:
                warn(
                    "the global batch size has changed, and the saved place in the data lies "
                    f"within an update; the run goes on {off:+.1f} batches from there"
                )
            return (int(epoch), used) if used < length else (int(epoch) + 1, 0)
        saved = json.loads(Path(resume_from_checkpoint, history.NAME).read_bytes())
        epoch = math.ceil(state.epoch) - 1
        return epoch, round((state.epoch - epoch) * saved["max_steps"] * accumulated)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        """The stock method gets no checkpoint, as it would have DeepSpeed unpickle it unchecked."""
        run = self._run
        if self.is_deepspeed_enabled and run.saved and not isinstance(run.saved, NativeRun):
            raise TrainingError(
                f"DeepSpeed cannot take the moments in {run.saved.path}; resume without DeepSpeed, "
                "or start a new run from its weights with from_pretrained"
            )
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        state = {**self.extra_state(), "model": self.model_wrapped}
        watch_frozen({n: each for n, each in state.items() if isinstance(each, torch.nn.Module)})
        if run.saved is not None and resume_from_checkpoint is not None:
            if self.is_fsdp_enabled:
                self._load_from_checkpoint(resume_from_checkpoint, self.model_wrapped)
            self._restore(run.saved)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
            self._load_scaler(resume_from_checkpoint)
        elif run.checkpoints is not None and run.step:  # auto_find_batch_size starts over
            run.checkpoints.adopt(0)
        run.step = self.state.global_step
        if self._saves:
            self._checkpoints().begin(run.step)  # a used folder is refused before any step
        elif self._guarded is not None and self._guarded.guard_options.monitor_every:
            self._checkpoints()
        return prepared

    def _restore(self, saved: SavedRun) -> None:
        run, held = self._run, saved.entries
        extra = self.extra_state()
        if lacking := [name for name in self._lacking(extra, saved) if name not in run.restart]:
            raise CheckpointError(
                f"{saved.path} does not have all the state of {listing(map(repr, lacking))}; to "
                f"go on without it, call train(..., restart={lacking})"
            )
        state = self._own_state() | extra
        self._checkpoints_of({n: each for n, each in state.items() if n in held}).resume(saved.path)
        run.is_verified = True
        run.position.note_resume()
        if run.position.is_training is not None:
            self.model_wrapped.train(run.position.is_training)
        if (step := self.state.best_global_step) and not self.state.best_model_checkpoint:
            best = saved.path.parent / f"checkpoint-{step}"  # the Trainer forgets a URL
            self.state.best_model_checkpoint = str(best) if best.is_dir() else None

    def _lacking(self, extra: dict[str, Any], saved: SavedRun) -> list[str]:
        """The names of what a resume from `saved` would start afresh."""
        return [n for n, each in extra.items() if each is not None and n not in saved.entries]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer asks again, after it has skipped the batches that were used."""
        (position := self._run.position).restore_generators()
        if position.owes_evaluation:  # the Trainer goes on with the next epoch
            position.owes_evaluation = False
            self._determine_best_metric(self._evaluate(self._trial, self._ignored), self._trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        pass

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        pass

    def _load_scaler(self, checkpoint: str | None) -> None:
        pass

    def _load_best_model(self) -> None:
        best = self._locate(self.state.best_model_checkpoint or "")
        self._checkpoints_of({}).resume(best, weights_only=True)
