"""Following a fit through Lightning's loops, and taking it up exactly where it was saved.

Lightning has no hook for the end of a step, and at a resume it skips what that step still owed:
its validation, its plateau schedulers, or the end of its epoch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from stepwell.compat.lightning.connectors import metrics_of
from stepwell.compat.lightning.data import DataPosition, State, start_persistent_workers
from stepwell.compat.lightning.packages import beside, savers

Owed = Literal["validation", "schedulers", "nothing"]


@dataclass(frozen=True)
class _Resume:
    progress: State
    """Lightning's own counts."""
    position: State | None
    """None if the checkpoint has only those."""
    generators: State | None

    @property
    def is_between_epochs(self) -> bool:
        if self.position is None:
            return bool(self.progress["epoch_loop.batch_progress"]["is_last_batch"])
        epochs = self.progress["epoch_progress"]["total"]
        return bool(epochs["processed"] == epochs["started"])

    @property
    def is_spent(self) -> bool:
        """Whether the saved epoch has no batch left."""
        batches = self.progress["epoch_loop.batch_progress"]
        is_done = batches["current"]["ready"] == batches["current"]["processed"]
        return self.is_between_epochs or bool(batches["is_last_batch"] and is_done)

    def count_from(self, used: int) -> None:
        """The epoch's batches are others now, of which so many are used."""
        assert self.position is not None
        counts = self.progress["epoch_loop.batch_progress"]["current"]
        counts |= {key: count + used - counts["processed"] for key, count in counts.items()}
        self.position["data"]["used"] = used


class Follower:
    """Wraps methods of one trainer's loops, until `close`.

    Args:
        callback: While the trainer lacks it, as in a search for the rate, nothing is followed.
        after_step: Called when an update is done with all that it owed, such as its epoch's end.
    """

    def __init__(
        self, trainer: Any, callback: object, data: DataPosition, after_step: Callable[[], None]
    ) -> None:
        self._trainer, self._callback = trainer, callback
        self._data, self._after_step = data, after_step
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resume: _Resume | None = None
        self._has_begun = self._is_in_epoch = self._is_ending_step = False
        self._setting_up = ExitStack()
        self._wrapped = [
            (self._fit, "setup_data", self._set_up_data),
            (self._fit, "_load_combined_loader_states", self._before_iterator),
            (self._fit, "on_run_start", self._start_fit),
            (self._epoch, "on_run_start", self._start_epoch),
            (self._epoch, "on_advance_end", self._end_step),
            (self._fit, "on_advance_end", self._end_epoch),
        ]
        for loop, name, wrapper in self._wrapped:
            setattr(loop, name, partial(self._call, wrapper, getattr(loop, name)))

    def close(self) -> None:
        for loop, name, _ in self._wrapped:
            delattr(loop, name)

    def epochs(self) -> float:
        """How many are done, with the fraction of the one under way."""
        batches = self._epoch.batch_progress.current.completed
        fraction = batches / self._trainer.num_training_batches if self._is_in_epoch else 0
        return float(self._trainer.current_epoch + fraction)

    def position(self, *, on_all_ranks: bool) -> State | None:
        """What this rank needs to go on from here, besides Lightning's counts and generators.

        The end of an epoch may monitor the epoch's means. Those need a call `on_all_ranks`.
        """
        if not self._has_begun or self._fit._data_fetcher is None:
            return None
        batches, owed = self._epoch.batch_progress.current, self._owed()
        metrics, is_last = dict(metrics_of(self._trainer)), self._epoch._num_ready_batches_reached()
        if is_last and self._is_in_epoch and on_all_ranks:
            metrics |= self._epoch._results.metrics(on_step=False)["callback"]
        return {
            "owed": owed,
            "is_cut": not is_last and (self._trainer.should_stop or self._epoch._is_training_done),
            "data": self._data.state_dict(batches.ready - batches.processed),
            "own_generators": self._data.random_state()["own"],
            "metrics": {name: v.detach().cpu() for name, v in metrics.items() if _is_number(v)},
            "loaded_at": self._fit._last_train_dl_reload_epoch,
            "has_validated": self._epoch.val_loop._data_fetcher is not None,
        }

    def resume(self, checkpoint: State, position: State | None, generators: State | None) -> None:
        """Call this as Lightning loads `checkpoint`. Only a fit's first call counts."""
        if self._resume is not None or self._has_begun or "loops" not in checkpoint:
            return
        progress = checkpoint["loops"]["fit_loop"]
        if position is not None and position["is_cut"]:  # by max_steps, say: its rest is to come
            for epochs in progress["epoch_progress"].values():
                epochs["processed"] = epochs["completed"] = epochs["started"] - 1
        self._resume = _Resume(progress, position, generators)

    def _call(self, wrapper: Callable[..., None], stock: Callable[..., None], *given: Any) -> None:
        is_for_data = wrapper in (self._set_up_data, self._before_iterator)
        if is_for_data or self._callback in self._trainer.callbacks:
            wrapper(partial(stock, *given))
        else:
            stock(*given)

    def _owed(self) -> Owed:
        batches = self._epoch.batch_progress.current
        if not self._is_ending_step:
            return "validation" if batches.processed > batches.completed else "nothing"
        validated = self._epoch.val_loop.batch_progress.current
        return "schedulers" if 0 < validated.completed == validated.ready else "validation"

    def _before_iterator(self, stock: Callable[[], None]) -> None:
        resume, data = self._resume, self._data
        is_redivided = bool(
            resume and resume.position and data.is_redivided(resume.position["data"])
        )
        if resume and is_redivided and not data.fits_any_ranks():
            if not resume.is_spent:
                data.refuse("the run was saved within an epoch, with other ranks or batches")
            resume = self._resume = replace(resume, position=None)
        if resume is None or resume.position is None:
            stock()
        else:
            epoch = resume.progress["epoch_progress"]["current"]["started"] - 1
            data.before_iterator(resume.position["data"], epoch, is_spent=resume.is_spent)
            if is_redivided and not resume.is_between_epochs:
                resume.count_from(data.batches_used(is_spent=resume.is_spent))
        self._data.note_iterator(self._data.random_state(), is_first=True)
        if resume is not None and resume.is_spent:
            self._setting_up.enter_context(self._data.untouched())

    def _set_up_data(self, stock: Callable[[], None]) -> None:
        with self._setting_up:
            stock()

    def _start_fit(self, stock: Callable[[], None]) -> None:
        if (resume := self._resume) is None:
            return stock()
        if resume.position is not None or resume.is_between_epochs:
            self._take_over(resume)
        stock()
        if resume.is_between_epochs:
            self._data.end_epoch()
        else:
            self._set_accumulation()
        if resume.position is None or resume.is_between_epochs:
            self._restore_generators(resume)
            self._finish_resume()
        return None

    def _take_over(self, resume: _Resume) -> None:
        """Undo Lightning's preparations for a restart."""
        self._set_progress(resume)
        epochs = self._fit.epoch_progress
        if (position := resume.position) is not None:
            metrics_of(self._trainer).update(position["metrics"])
            self._fit._last_train_dl_reload_epoch = position["loaded_at"]
            if position["has_validated"] and self._trainer.enable_validation:
                self._start_validation_workers()
            if epochs.total.processed > epochs.total.completed and self._is_at_last_batch():
                self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        elif (batches := self._epoch.batch_progress).total.processed > batches.total.completed:
            batches.increment_completed()
            self._epoch._batches_that_stepped += 1
        if resume.is_between_epochs:
            if epochs.total.processed < epochs.total.started:
                epochs.increment_processed()
            for each in (epochs.total, epochs.current):
                each.ready = each.started = each.completed = each.processed
        else:  # so that the epoch is not begun again
            stages = beside(self._trainer, "loops.fit_loop", "RestartStage")
            self._fit._restart_stage = stages.RESTARTED_MID_EPOCH

    def _set_accumulation(self) -> None:
        """Lightning's scheduler for it acts only as an epoch begins."""
        kind = beside(self._trainer, "callbacks", "GradientAccumulationScheduler")
        for each in self._trainer.callbacks:
            if isinstance(each, kind):
                each.on_train_epoch_start(self._trainer)

    def _set_progress(self, resume: _Resume) -> None:
        self._fit.load_state_dict(resume.progress)
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()  # which clears every flag of a restart

    def _is_at_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    def _start_validation_workers(self) -> None:
        self._trainer.validating = True
        self._epoch.val_loop.setup_data()
        self._trainer.training = True
        if (loaders := self._epoch.val_loop._combined_loader) is not None:
            start_persistent_workers(loaders)

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        self._has_begun = self._is_in_epoch = True
        if (resume := self._resume) is not None and resume.position is not None:
            return self._go_on_within_epoch(stock, resume, resume.position)
        loaders, before = self._fit._combined_loader, self._data.random_state()
        iterator = loaders._iterator
        stock()
        if loaders._iterator is not iterator:
            self._data.note_iterator(before, is_first=False)
        return self._data.note_epoch()

    def _go_on_within_epoch(self, stock: Callable[[], None], resume: _Resume, saved: State) -> None:
        self._set_progress(resume)  # again, as Lightning has reset the counts for a new epoch
        if (batches := self._epoch.batch_progress).current.processed > batches.current.completed:
            batches.increment_completed()
        batches.is_last_batch &= batches.current.ready == batches.current.completed
        batches.reset_on_restart()
        batches.total.reset_on_restart()
        self._fit._resuming_from_checkpoint = True  # so that the iterator is kept
        stock()
        if self._is_at_last_batch():
            self._data.end_epoch()
        else:
            self._data.go_on(saved["data"])
        self._restore_generators(resume)
        if saved["owed"] != "nothing":
            self._epoch._skip_next_val = saved["owed"] == "schedulers"
            self._epoch.on_advance_end(self._fit._data_fetcher)
        self._finish_resume()

    def _restore_generators(self, resume: _Resume) -> None:
        if resume.generators is not None:
            own = [] if resume.position is None else resume.position["own_generators"]
            self._data.set_random_state({"global": resume.generators, "own": own})

    def _finish_resume(self) -> None:
        """A saver would otherwise save this step again, amid the next accumulation."""
        self._resume = None
        if not (self._is_in_epoch and self._is_at_last_batch()):
            for saver in savers(self._trainer):
                saver._last_global_step_saved = self._trainer.global_step

    def _end_step(self, stock: Callable[[], None]) -> None:
        self._is_ending_step = True
        stock()
        self._is_ending_step = False
        if not (self._epoch._should_accumulate() or self._epoch._is_training_done):
            self._after_step()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        self._is_in_epoch = False
        stock()
        self._after_step()


def _is_number(value: object) -> bool:
    return type(value) is Tensor and value.numel() == 1 and not value.is_sparse
