"""When a loop saves: at its cadence, on a signal, after an outage, and at its end."""

import signal
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from stepwell.checkpoint.background import Background
from stepwell.checkpoint.entries.state import bare
from stepwell.checkpoint.policy import SavePolicy
from stepwell.checkpoint.signals import Signals
from stepwell.checkpoint.stores.paths import Location, StoreError
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.shards import world_size
from stepwell.errors import CheckpointError, OptimizerError, StepwellError, TrainingError, warn
from stepwell.logs.journal import Metrics
from stepwell.names import names_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.stepper.stepper import Stepper

_PATIENCE = 5.0
"""The seconds that a save which is due waits for the one before, in a bucket."""


class Saver(NamedTuple):
    """What a loop needs of its `Checkpoints`."""

    state: Mapping[str, object]
    save: Callable[[int, Metrics | None], Location]
    finish_write: Callable[[], None]
    saved_step: Callable[[], int | None]
    path: Callable[[int], Location]


class Loop:
    def __init__(
        self,
        saver: Saver,
        policy: SavePolicy,
        ranks: Ranks,
        background: Background | None,
        outage: "Outage",
        *,
        on_signal: bool | None,
    ) -> None:
        self._saver, self._policy, self._ranks = saver, policy, ranks
        self._background, self.outage = background, outage
        self._poll = Poll(ranks, always=policy.epochs is not None)
        self._signals = None if on_signal is False else Signals(at_once=bool(on_signal))
        if self._signals is not None:
            weakref.finalize(self, self._signals.close).atexit = False
        self.last_call: LastCall | None = None

    def begin(self) -> None:
        if self._signals is not None:
            self._signals.watch()

    def after_step(
        self, step: int, metrics: Metrics | None, *, will_be_closed: bool
    ) -> Location | None:
        saver, policy, signals = self._saver, self._policy, self._signals
        if signals is not None:
            signals.take_turn()
        self.last_call = LastCall.after(self.last_call, step, metrics, saver.state)
        is_due = policy.by_progress(step)
        late, received, failed = self._poll.take(self._vote, now=is_due)
        is_last = bool(received) or policy.has_ended
        if not ((is_due := is_due or late or is_last) or failed):
            return None
        if signals is not None:
            signals.is_ending |= signal.SIGTERM in received
        if not (self._await_write(is_last=is_last, forgives=bool(received)) and is_due):
            return None
        path = saver.save(step, metrics) if step != saver.saved_step() else None
        if signals is not None and received:
            saver.finish_write()
            signals.pass_on(set(received))
        elif signals is not None and is_last and not will_be_closed:
            saver.finish_write()
            self.close()  # the script may go on for hours
            self.pass_on_signals()
        return path

    def is_ending(self) -> bool:
        return self._signals is not None and self._signals.is_ending

    def save_at_end(self) -> None:
        try:
            if self._policy.saves_at_end or self.is_ending():
                self._save_last_step()
        except (TrainingError, OptimizerError) as refusal:
            warn(f"the run's last step is not saved: {refusal}; call save() yourself")

    def save_what_is_left(self, error: Exception) -> None:
        """SIGTERM came, and the loop failed before its next `save_if_due`."""
        assert self._signals is not None
        cause, saver = f"after SIGTERM, the run failed with {error!r}", self._saver
        try:
            if self._ranks.size > 1:
                raise CheckpointError("the other ranks may be waiting in the middle of a step")
            if self.last_call is None:
                raise CheckpointError("it had not finished a step")
            self._save_last_step()
        except StepwellError as refusal:
            newest = "none" if (step := saver.saved_step()) is None else saver.path(step)
            warn(f"{cause}, and is not saved: {refusal}. Its newest checkpoint is {newest}")
            return
        warn(
            f"{cause}. Its last whole step is saved as {saver.path(saver.saved_step() or 0)}; any "
            "batch or random numbers that it drew after that step count as used"
        )
        self._signals.pass_on(self._signals.take() | {signal.SIGTERM})

    def close(self) -> None:
        if self._signals is not None:
            self._signals.close()

    def pass_on_signals(self) -> None:
        """Those that came after the last step."""
        if self._signals is not None:
            self._signals.pass_on(self._signals.take())

    def _vote(self) -> "Vote":
        received = frozenset(self._signals.take() if self._signals else ())
        failed = self._background is not None and self._background.has_failed
        return Vote(self._policy.by_clocks(), received, failed)

    def _await_write(self, *, is_last: bool, forgives: bool) -> bool:
        """Whether a save may begin. While a bucket is slow, training goes on instead.

        If it `forgives`, no failure of the save before keeps this one from being tried.
        """
        ranks, outage = self._ranks, self.outage
        if outage.limit and outage.is_remote and self._background is not None and not is_last:
            patience, outage.is_waiting = (0 if outage.is_waiting else _PATIENCE), True
            if not ranks.decide(self._background.ends_within(patience), all):
                self._policy.postpone(0)
                return False
        outage.is_waiting = False
        try:
            self._saver.finish_write()
        except CheckpointError as error:
            is_outage = any(isinstance(e, StoreError | OSError) for e in (error, error.__cause__))
            if not (forgives or ranks.decide(is_outage, outage.is_bearable)):
                raise
            warn(f"the run goes on, and will try again after this failure: {error}")
            self._policy.postpone(min(60, outage.limit / 10))
        return True

    def _save_last_step(self) -> None:
        """Raises `TrainingError` or `OptimizerError` if the state is not that of a whole step."""
        if (last := self.last_call) is None:
            return
        self.last_call, saver = None, self._saver
        if self._ranks.size > world_size():
            saver.finish_write()
            if last.step != saver.saved_step():
                raise TrainingError("the process group was destroyed first")
            return
        self._await_write(is_last=True, forgives=self.is_ending())
        if (step := self._ranks.decide(last.step_of(saver.state), _common)) is None:
            if last.step != saver.saved_step():
                raise TrainingError("the state has changed since the last save_if_due")
        elif step > (saver.saved_step() or 0):
            saver.save(step, last.metrics if step == last.step else None)
            saver.finish_write()


class Vote(NamedTuple):
    """What only one rank may know, and all must act on at the same step."""

    late: bool = False
    signals: frozenset[int] = frozenset()
    failed: bool = False
    """Whether a background save has."""


class Poll:
    """Takes the ranks' votes: at every call, or if steps are short, about four times a second."""

    def __init__(self, ranks: Ranks, *, always: bool) -> None:
        self._ranks, self._always = ranks, always or ranks.size == 1
        self._calls, self._next, self._last = 0, 1, (0, time.monotonic())

    def take(self, vote: Callable[[], Vote], *, now: bool) -> Vote:
        self._calls += 1
        if not (now or self._always or self._calls >= self._next):
            return Vote()
        result, self._next = self._ranks.decide(vote(), self._tally)
        return result

    def _tally(self, votes: list[Vote]) -> tuple[Vote, int]:
        (calls, then), self._last = self._last, (self._calls, time.monotonic())
        rate = (self._calls - calls) / max(self._last[1] - then, 1e-9)
        gap = max(1, min(int(0.25 * rate), self._calls // 8, 64))
        late, signals, failed = zip(*votes, strict=True)
        return Vote(any(late), frozenset().union(*signals), any(failed)), self._calls + gap


@dataclass
class Outage:
    """How long a store has taken no commit."""

    limit: float
    is_remote: bool
    since: float | None = None
    """When the first save began that is not yet committed."""
    is_waiting: bool = False

    def begin(self) -> None:
        self.since = self.since or time.monotonic()

    def is_bearable(self, store_failed: list[bool]) -> bool:
        now = time.monotonic()
        return any(store_failed) and now - (self.since or now) < self.limit


class LastCall(NamedTuple):
    """The latest step that the loop has finished, and what shows that the state is still its."""

    step: int
    metrics: Metrics | None
    counts: list[int]
    """Of the updates that stepwell's optimizers have made."""
    weights: list[Tensor]
    versions: list[int]
    """torch's counts of the writes to `weights`, if there are no `counts`."""

    @classmethod
    def after(
        cls,
        earlier: "LastCall | None",
        step: int,
        metrics: Metrics | None,
        state: Mapping[str, object],
    ) -> "LastCall":
        """The modules are looked through only now and then, as a step may be short."""
        is_fresh = earlier is not None and step // 256 == earlier.step // 256
        weights = earlier.weights if earlier and is_fresh else _weights(state)
        counts = _counts(state)
        return cls(step, metrics, counts, weights, [] if counts else _versions(weights))

    def step_of(self, state: Mapping[str, object]) -> int | None:
        """None if the state is that of no known step, as after merging an adapter into it."""
        counts = _counts(state)
        if not set(self.weights) <= set(_weights(state)):
            return None
        if counts != self.counts:  # the loop has left between an update and its save_if_due
            return counts[0] if counts and self.counts[:1] == [self.step] else None
        return self.step if counts or _versions(self.weights) == self.versions else None


def _common(steps: list[int | None]) -> int | None:
    return steps[0] if len(set(steps)) == 1 else None


def _weights(state: Mapping[str, object]) -> list[Tensor]:
    return [p for each in state.values() if isinstance(each, nn.Module) for p in names_of(each)]


def _versions(weights: list[Tensor]) -> list[int]:
    return [each._version for each in weights if not each.is_inference()]


def _counts(state: Mapping[str, object]) -> list[int]:
    targets = map(bare, state.values())
    steppers = [each.step_count for each in state.values() if isinstance(each, Stepper)]
    return steppers or [o.guards.steps for o in targets if isinstance(o, GuardedOptimizer)]
