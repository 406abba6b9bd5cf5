"""The gradients of one update, gathered by whatever loop the user has written.

A window's shares assume that every micro-batch gets its backward pass. If the loop leaves some out,
the gradients are rescaled to be those of the rest, and averaged if the engine has not done that.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stepwell.compat.fsdp1 import is_flat_parameter
from stepwell.distributed.shards import local, whole
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError
from stepwell.names import reshard
from stepwell.recipe.schema import AccumulationConfig
from stepwell.runtime.groups import parameters_of
from stepwell.stepper.votes import Event, Votes
from stepwell.stepper.window import Batch, Count, Tally, Window, nullified, weigh

_INSIDE = "step() was called inside accumulate()'s loop; call it after"
_SYNCED, _STACKED, _FAILED = 1, 2, 4


class Accumulation:
    def __init__(
        self,
        engine: Engine,
        optimizer: torch.optim.Optimizer,
        votes: Votes,
        config: AccumulationConfig,
    ) -> None:
        self._engine, self._optimizer, self._votes = engine, optimizer, votes
        self._shared, self._config = engine.ranks > 1, config
        self._is_wide: bool | None = False
        """Whether 16-bit gradients are being added up in fp32. None if only some may be."""
        self._longest = 0
        """The micro-batches of the windows since the last step, each by its longest rank."""
        self.window: Window | None = None
        """The latest window, until it has been counted or dropped."""
        self.loss: Tensor | None = None
        """This rank's part of the update's loss so far."""
        self.tokens_seen = 0
        self.batches = 0
        """The micro-batches that this rank has drawn since the count was last reset."""
        self._loose = self._windows = 0
        """The backward passes outside any window, and the windows, since the last step."""
        self._problem: str | None = None
        """Why the gradients are no longer right."""
        self._announced: tuple[Event, int] | None = None

    def run(
        self, batches: Sequence[Batch], weight: Count[Batch] | None, tokens: Count[Batch] | None
    ) -> Iterator[Batch]:
        engine, last = self._engine, len(batches) - 1
        window = self._begin(batches, weight, tokens)
        try:
            for window.position, batch in enumerate(batches):
                window.dropped = False
                engine.set_sync(window.position == last)
                yield batch
                if not window.running:
                    if window.on_last:
                        return
                    raise TrainingError("this window was given up for a newer one; leave its loop")
        finally:  # this may run during garbage collection, so it must not wait for another rank
            self._stop(window)
        self._settle(window)

    def backward(self, loss: Tensor, reduction: str, scale: Tensor | None) -> None:
        window, share = self.window, 1.0
        if window is not None and not window.running:
            self._leave(window)
            window = None
        if window is not None:
            share = window.share(reduction)
            if self._shared:
                self._before_backward(window)
        if share:
            if share != 1 or scale is not None or loss.dtype is not torch.float32 or loss.dim():
                loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
            self._engine.backward(loss if scale is None else loss * scale.to(loss.device))
            part = loss.detach() if type(loss) is Tensor else whole(loss.detach())
            self.loss = part if self.loss is None else self.loss + part
        elif window is not None and (self._engine.lockstep or (self._shared and window.on_last)):
            with nullified(loss):  # a mean over no tokens is NaN, and 0 times that would be too
                self._engine.backward(loss.reshape(()))
            if self.loss is None and window.mean_total:
                self.loss = torch.zeros((), device=loss.device)
        if window is None:
            self._loose += 1
        else:
            window.used.add(window.position)
            window.dropped = False

    def choose_dtypes(self, *, afresh: bool = False) -> None:
        """Have the engine sum in fp32 or not, by the length. `afresh` is for new parameters."""
        is_wide = self._config.is_wide(self._longest)
        if is_wide != self._is_wide or afresh:
            (self._engine.widen_gradients if is_wide else self._engine.narrow_gradients)()
            self._is_wide = is_wide

    def round_gradients(self) -> None:
        """For an optimizer that takes gradients only in their weights' dtype."""
        for param in parameters_of(self._optimizer) if self._is_wide else ():
            if (grad := param.grad) is not None and grad.dtype != param.dtype:
                param.grad_dtype = self._is_wide = None
                param.grad = grad.to(param.dtype)

    def finish(self) -> None:
        """Before an update: count what is left to count, and raise if the gradients are wrong."""
        if (window := self.window) is not None:
            if window.running and not (window.on_last and window.position in window.used):
                if self._shared and window.tally is None:
                    self._tally(window, _FAILED)
                raise TrainingError(_INSIDE)
            self._stop(window)
            self._settle(window)
        if self._problem is not None:
            raise TrainingError(self._problem)
        self.batches += self._loose or not self._windows
        self._loose, self._windows = 0, 1

    def clear(self) -> None:
        """After an update."""
        self._optimizer.zero_grad(set_to_none=True)
        self._engine.zero_grad()
        self.loss = self._problem = None
        self._loose = self._windows = 0
        if self.window is None:  # or else its loop may go on
            self._longest = 0
            self.choose_dtypes()

    def drop(self) -> None:
        """Drop the gradients. If a window's loop goes on, the update is that of the rest."""
        window = self.window
        if window is not None or self._problem is not None:
            self._engine.drop_window(failed=window is None or not window.running)
        self.clear()
        if window is not None:
            window.used.clear()
            window.stacked, window.dropped = False, True
            if window.tally is not None or not (self._shared or window.running):
                self._stop(window)
                self.window = None

    def reset(self, tokens_seen: int) -> None:
        """For a resume."""
        self.drop()
        if self.window is not None:
            self._leave(self.window)
        self.tokens_seen, self.batches = tokens_seen, 0

    @property
    def is_empty(self) -> bool:
        return self.loss is None and (self.window is None or self.window.dropped)

    def has_gradients(self) -> bool:
        flats = filter(is_flat_parameter, self._engine.model.parameters())
        return any(p.grad is not None for p in (*parameters_of(self._optimizer), *flats))

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        """The model's too, as some may join the optimizer, or be flat parameters of FSDP1."""
        reshard(model := self._engine.model)
        for param in dict.fromkeys([*parameters_of(self._optimizer), *model.parameters()]):
            if param.grad is not None:
                local(param.grad).mul_(factor)

    def _ran_by_hand(self) -> bool:
        return self._engine.topology.stages > 1 or self.has_gradients()

    def _begin(
        self, batches: Sequence[Batch], weight: Count[Batch] | None, tokens: Count[Batch] | None
    ) -> Window:
        if (earlier := self.window) is not None:
            is_done = earlier.on_last and earlier.position in earlier.used
            if earlier.running and not (earlier.dropped or is_done):
                raise TrainingError("accumulate() is already running; finish its loop first")
            self._leave(earlier)
        alone = not self._shared or self._engine.topology.stages > 1
        weights, counts, problem = weigh(batches, weight, tokens, alone=alone)
        length, total = len(weights), math.fsum(weights)
        if self._shared:
            length, total = self._over_ranks(length, total, problem)
        elif problem is not None:
            raise TrainingError(problem)
        stacked = bool(self._loose or self._windows)
        self._longest = self._longest * stacked + length
        self.choose_dtypes(afresh=bool(self._is_wide))  # the loop may have unfrozen a weight
        self.window, self._announced = Window(weights, counts, total, stacked), None
        self._engine.begin_window(self._before_forward)
        return self.window

    def _over_ranks(self, length: int, total: float, problem: str | None) -> tuple[int, float]:
        """The length of the longest rank's window, and the weight of the average one."""
        lengths, totals, failed = self._cast(Event.BEGIN, 0, length, total, problem is not None)
        if any(failed):
            raise TrainingError(problem or f"accumulate() failed on rank {failed.index(True)}")
        if self._engine.lockstep and len(set(lengths)) > 1:
            raise TrainingError(
                f"the ranks have {list(map(int, lengths))} micro-batches, and under "
                f"{self._engine.name} each takes part in every pass; pad the short windows with "
                "batches of weight 0"
            )
        return int(max(lengths)), math.fsum(totals) / len(totals)

    def _stop(self, window: Window) -> None:
        if window.running:
            window.running = False
            self._engine.end_window()

    def _leave(self, window: Window) -> None:
        """Go on to other gradients. A dropped window counts for nothing, as it will be retried."""
        self._stop(window)
        if window.dropped:
            self.window = None
        else:
            self._settle(window)

    def _before_forward(self) -> None:
        if (window := self.window) is not None and window.tally is None:
            self._announce(Event.FORWARD, window.position)

    def _before_backward(self, window: Window) -> None:
        if window.tally is not None:
            return
        if window.on_last:
            self._tally(window, _SYNCED, also=window.position)
        elif self._engine.lockstep:
            self._announce(Event.BACKWARD, window.position)

    def _announce(self, event: Event, position: int) -> None:
        if self._announced != (event, position):  # a model may have hundreds of sharded blocks
            self._announced = event, position
            self._cast(event, position)

    def _cast(self, event: Event, position: int, *numbers: float) -> list[list[float]]:
        try:
            return self._votes.cast(event, position, *numbers)
        except TrainingError as error:
            self._give_up(str(error))
            raise

    def _give_up(self, problem: str) -> None:
        if self.window is not None:
            self._stop(self.window)
        self.window, self._problem = None, problem

    def _tally(self, window: Window, flags: int, also: int | None = None) -> Tally:
        """Each rank gets here once for a window: before its last backward pass, or without one."""
        used = window.used if also is None else {*window.used, also}
        weights = [math.fsum([window.weights[index] for index in used])]
        tokens = [math.fsum([window.tokens[index] for index in used])]
        flags |= _STACKED * window.stacked
        everyones = [flags]
        if self._shared:
            weights, tokens, column = self._cast(Event.END, 0, weights[0], tokens[0], flags)
            everyones = list(map(int, column))
        synced = all(each & _SYNCED for each in everyones)
        copies = self._engine.ranks // self._engine.data_ranks
        tally = Tally(math.fsum(weights) / len(weights), sum(tokens) / copies, synced)
        if problem := self._why_wrong(window, tally, everyones):
            self._give_up(problem)
            raise TrainingError(problem)
        if not synced:
            self._engine.cancel_sync()
            if window.running:
                self._engine.set_sync(False)
        window.tally = tally
        return tally

    def _why_wrong(self, window: Window, tally: Tally, flags: list[int]) -> str | None:
        engine, is_short = self._engine, tally.weight != window.mean_total
        if tally.synced and not is_short:
            return None
        way_out = "Call zero_grad() to go on. To leave out a batch, run it with a weight of 0"
        if any(each & _FAILED for each in flags):
            return _INSIDE
        if engine.lockstep and not tally.synced and any(each & _SYNCED for each in flags):
            rank = next(rank for rank, each in enumerate(flags) if not each & _SYNCED)
            return (
                f"rank {rank} left out the window's last backward pass, and under {engine.name} "
                f"each rank takes part in every pass. {way_out}"
            )
        if engine.whole_windows_only and (engine.owns_optimizer or not tally.synced):
            return f"a micro-batch had no backward pass, but {engine.whole_windows_only}. {way_out}"
        if is_short and tally.weight and any(each & _STACKED for each in flags):
            return (
                "a micro-batch had no backward pass, and its window cannot be rescaled, as it was "
                f"added to earlier gradients. {way_out}"
            )
        return None

    def _settle(self, window: Window) -> None:
        """Make the gradients those of the micro-batches that were used, and count these."""
        if window is not self.window:
            return
        length = len(window.weights)
        by_hand = not window.used and window.on_last and not window.stacked and self._ran_by_hand()
        if by_hand:
            window.used.update(range(length))  # by loss.backward(), or by a pipeline's schedule
        tally = window.tally or self._tally(window, _SYNCED * (length - 1 in window.used))
        self.window = None
        if not tally.synced:
            self._engine.sync_now()
        if tally.weight and tally.weight != window.mean_total:
            factor = window.mean_total / tally.weight
            self._scale_gradients(factor)
            self.loss = None if self.loss is None else self.loss * factor
        if self.loss is None and tally.weight and not by_hand:
            self.loss = torch.zeros(())  # the report's loss is the mean over the ranks
        self.tokens_seen += round(tally.tokens)
        self.batches += length
        self._windows += 1
