"""What `save_if_due` keeps between calls: the ranks' votes, an outage, and the last step."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from stepwell.distributed.ranks import Ranks
from stepwell.logs.journal import Metrics
from stepwell.names import names_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.stepper.stepper import Stepper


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


def _weights(state: Mapping[str, object]) -> list[Tensor]:
    return [p for each in state.values() if isinstance(each, nn.Module) for p in names_of(each)]


def _versions(weights: list[Tensor]) -> list[int]:
    return [each._version for each in weights if not each.is_inference()]


def _counts(state: Mapping[str, object]) -> list[int]:
    steppers = [each.step_count for each in state.values() if isinstance(each, Stepper)]
    return steppers or [o.guards.steps for o in state.values() if isinstance(o, GuardedOptimizer)]
