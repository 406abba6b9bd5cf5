"""The Trainer's saves, with whatever its subclasses and callbacks write."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from transformers.trainer_callback import ExportableState

from stepwell.checkpoint.host import (
    IS_BEST,
    HostedCheckpoints,
    NativeRun,
    is_native,
    logged_at,
)
from stepwell.compat.trainers import uses_checkpoints
from stepwell.errors import TrainingError, warn
from stepwell.integrations.transformers import files
from stepwell.integrations.transformers.publishing import Publishing
from stepwell.integrations.transformers.run import ORIGIN, Run
from stepwell.logs import history
from stepwell.runtime.result import StepResult
from stepwell.stepper.averages import ENTRY as AVERAGES

POSITION = "position"
_WRITERS = "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"


@runtime_checkable
class _HasTokenizer(Protocol):
    tokenizer: Any


@dataclass
class _Lent:
    """A checkpoint that users' code may write to, before it counts as finished."""

    step: int
    folder: Path
    """Where that code looks for it. If the checkpoint is elsewhere, this begins empty."""
    stamps: files.Stamps
    extra: dict[str, bytes]


class Saving(Publishing):
    _run: Run
    _lent: _Lent | None = None
    _plain: files.Stamps | None = None
    """While overrides write into a draft: the files there that only repeat the state."""
    _was_there = True
    """Whether the step's folder existed before any override of `_save_checkpoint` ran."""

    def extra_state(self) -> dict[str, Any]:
        """Further objects with `state_dict` and `load_state_dict`, by name, for each checkpoint.

        Override this, and add to what `super()` gives.
        """
        return {}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if self.is_in_train and (checkpoints := self._run.checkpoints) is not None:
            step = self.state.global_step
            checkpoints.log(step, logged_at(step, [{**logs, "step": step}]), in_history=False)

    @property
    def _saves(self) -> bool:
        """With save_strategy="no" and no other wish, nothing is written, not even on SIGTERM."""
        wishes = self._run.options.keys() - {"overwrite", "storage_options"}
        return self.args.save_strategy != "no" or self.args.enable_jit_checkpoint or bool(wishes)

    def _own_state(self) -> dict[str, Any]:
        """The entries that a checkpoint may lack, as a stock one does."""
        has_buffers = self._averages is not None and self._averages.state_dict()
        return {POSITION: self._run.position} | ({AVERAGES: self._averages} if has_buffers else {})

    def _checkpoints_of(self, extra: Mapping[str, Any]) -> HostedCheckpoints:
        run, args = self._run, self.args
        entries: dict[str, Any] = {"model": self.model_wrapped}
        if not args.save_only_model:
            entries |= {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
            entries |= {} if self.is_deepspeed_enabled else {"optimizer": self.optimizer}
            if taken := entries.keys() & extra.keys():
                raise TrainingError(f"extra_state has the name {min(taken)!r}; choose another")
            entries = {name: each for name, each in entries.items() if each is not None} | {**extra}
        run.entries.clear()
        run.entries.update(entries)
        if run.checkpoints is None:
            opened = HostedCheckpoints(
                run.root,
                run.entries,
                run.options,
                save=self._save_now,
                epoch=lambda: self.state.epoch or 0.0,
                local=Path(args.output_dir or ""),
                is_total="keep" not in run.options,
                keep=max(args.save_total_limit or 0, 0) or None,
                tokenizer=_tokenizer_of(self),
                consolidate=args.push_to_hub,
                at_end=False,
                on_signal=None if self._saves else False,
            )
            run.checkpoints = run.closing.enter_context(opened)
        return run.checkpoints

    def _checkpoints(self) -> HostedCheckpoints:
        return self._checkpoints_of(self._own_state() | self.extra_state())

    def _after_update(self, result: StepResult) -> None:
        super()._after_update(result)
        if self._run.checkpoints is not None:
            self._run.checkpoints.log(self.state.global_step, result, in_history=False)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        run, epoch = self._run, self.state.epoch or 0.0
        is_new, run.step = self.state.global_step != run.step, self.state.global_step
        by_epochs = self.args.eval_strategy == "epoch" and epoch >= (self.args.eval_delay or 0)
        run.position.owes_evaluation = is_new and by_epochs and epoch % 1 == 0
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._settle()
        if is_new and self._saves and run.checkpoints is not None:
            run.checkpoints.save_if_due(run.step)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._run.checkpoints is not None:
            self._run.checkpoints.finish()
        limit = self.args.save_total_limit
        if self._run.options.keys() & {"keep", "keep_best", "keep_every"}:
            self.args.save_total_limit = None  # at a limit of 1, it deletes all but its own best
        try:
            output = super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self.args.save_total_limit = limit
        self._settle()
        return output

    def _save_now(self, step: int) -> None:
        if step != self.state.global_step:
            raise TrainingError("the Trainer is in the middle of a step")
        self._save_checkpoint(self.model_wrapped, self._trial)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._settle()

    def _local_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}").absolute()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        self._hide_secrets()
        state, run, local = self.state, self._run, self._local_folder(trial)
        extra, checkpoints = self._written_by_overrides(local), self._checkpoints()
        best = run.root / f"checkpoint-{state.best_global_step}"
        if state.best_global_step and state.best_model_checkpoint != str(best):
            checkpoints.committed()  # an earlier step may have been evaluated after its save
            if best.name == local.name or run.ranks.first(best.is_dir):
                state.best_model_checkpoint = str(best)
        if lends := self._lends_checkpoints():
            checkpoints.hold()
        self._commit(extra)
        if lends or self.args.push_to_hub:
            if run.options.get("background"):
                warn(
                    "each background save is waited for, since push_to_hub, a callback's on_save "
                    "or an override of _save_checkpoint needs its files"
                )
            checkpoints.committed()
        if lends:
            run.ranks.first(lambda: local.mkdir(parents=True, exist_ok=True))
            stamps = {} if run.ranks.rank else files.stamps_in(local)
            self._lent = _Lent(state.global_step, local, stamps, extra)
            run.ranks.decide(None, len)  # no rank writes before the stamps are taken
        if self.args.push_to_hub:
            self._push(run.root / local.name)

    def _lends_checkpoints(self) -> bool:
        """Whether users' code looks for a checkpoint as soon as it is saved."""
        callbacks = self.callback_handler.callbacks
        overridden = self._overrides("_save_checkpoint", but=("trl",))
        return overridden or any(map(uses_checkpoints, callbacks))

    def _written_by_overrides(self, local: Path) -> dict[str, bytes]:
        """They write into a draft. Only rank 0 gets the contents, and the others the names."""
        writes_model, ranks = self._overrides("save_model", "_save"), self._run.ranks
        if not (writes_model or self._overrides(*_WRITERS, "_save_checkpoint", but=("trl",))):
            return {}
        # A name that begins with "_" keeps it out of a push that is under way.
        draft, found = local.parent / "_draft" / local.name, dict[str, bytes]()

        def prepare(_: object) -> None:
            shutil.rmtree(draft.parent, ignore_errors=True)
            draft.parent.mkdir(parents=True)
            is_early = local.is_dir() and not (self._was_there or is_native(local))
            local.rename(draft) if is_early else draft.mkdir()

        def take(_: object) -> list[str]:
            found.update(files.contents(draft, files.written_since(self._plain or {}, draft)))
            shutil.rmtree(draft)
            shutil.copytree(draft.parent, local.parent, dirs_exist_ok=True)  # written beside it
            shutil.rmtree(draft.parent)
            return list(found)

        ranks.decide(None, prepare)
        self._plain = {}
        try:
            if writes_model:
                self.save_model(str(draft), _internal_call=True)
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(str(draft))
                self._save_scaler(str(draft))
                self._save_rng_state(str(draft))
            return dict.fromkeys(ranks.decide(None, take), b"") | found
        finally:
            self._plain = None

    def _commit(self, extra: Mapping[str, bytes]) -> None:
        state, checkpoints = self.state, self._checkpoints()
        self._run.position.is_training = self.model_wrapped.training
        noted = (row.get(history.ROLL_BACKS, 0) for row in state.log_history)
        if checkpoints.roll_backs > max(noted, default=0):
            state.log_history.append(
                {history.ROLL_BACKS: checkpoints.roll_backs, "step": state.global_step}
            )
        callbacks: dict[str, list[Any]] = {}
        for each in (*self.callback_handler.callbacks, self.control):
            if isinstance(each, ExportableState):
                callbacks.setdefault(type(each).__name__, []).append(each.state())
        state.stateful_callbacks = {n: e if len(e) > 1 else e[0] for n, e in callbacks.items()}  # type: ignore[assignment]
        arguments = files.without_secrets(files.fields_of(self.args)) | {ORIGIN: self._run.origin}
        if self._built is None or "optimizer" in self._sections():
            arguments["optim"] = None  # an export must not go by it
        ours = {history.NAME: files.as_json(files.fields_of(state)), **files.TRIPWIRES}
        ours[history.ARGUMENTS] = files.as_json(arguments, indent=1)
        metrics = logged_at(state.global_step, state.log_history)
        if (best := str(state.best_model_checkpoint).rpartition("-")[2]).isdecimal():
            metrics[IS_BEST] = int(best)
        checkpoints.save(state.global_step, metrics, files=ours | {**extra})

    def _settle(self) -> None:
        """Take in what users' code wrote. If it replaced a file of ours, save the step again."""
        if (lent := self._lent) is None:
            return
        self._lent, run, replaced = None, self._run, dict[str, bytes]()
        path = run.root / lent.folder.name

        def changes(_: object) -> tuple[list[str], list[str], bool]:
            written = files.written_since(lent.stamps, lent.folder)
            listed = NativeRun.at(path).manifest.files if written else {}
            replaced.update(files.contents(lent.folder, written.keys() & listed))
            is_whole = all((lent.folder / name).exists() for name in lent.stamps)
            return [name for name in written if name not in listed], list(replaced), is_whole

        added, names, is_whole = run.ranks.decide(None, changes)
        if names or not is_whole:
            if lent.step != self.state.global_step:
                raise TrainingError(f"a callback has damaged {path}; have it write in on_save")
            self._commit(lent.extra | dict.fromkeys(names, b"") | replaced)
        self._checkpoints().release(lent.step, lent.folder, added)
        if not run.ranks.rank and not lent.stamps:
            shutil.rmtree(lent.folder, ignore_errors=True)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """In a draft, the model's own weights need not be kept twice."""
        if self._plain is None or output_dir is None or state_dict is not None:
            return super()._save(output_dir, state_dict)
        before = files.stamps_in(Path(output_dir))
        super()._save(output_dir, state_dict)
        self._plain |= files.written_since(before, Path(output_dir))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._plain is None:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._plain is None:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._plain is None:
            super()._save_rng_state(output_dir)


def _tokenizer_of(trainer: Saving) -> Any:
    if trainer.processing_class is None and isinstance(trainer.data_collator, _HasTokenizer):
        return trainer.data_collator.tokenizer
    return trainer.processing_class
