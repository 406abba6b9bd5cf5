"""Going back to a good checkpoint after too many skipped steps, while the data goes on."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepwell.checkpoint.entries.base import Stateful
from stepwell.checkpoint.entries.loader import is_data
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.state import bare
from stepwell.checkpoint.policy import check_count
from stepwell.checkpoint.stage import Restart, Stage
from stepwell.errors import CheckpointError, TrainingError, listing, suggestion, warn
from stepwell.logs.history import ROLL_BACKS
from stepwell.logs.journal import Journal
from stepwell.logs.protocol import LogEvent
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.guards import REMEMBERED
from stepwell.stepper.averages import BufferAverages
from stepwell.stepper.stepper import Stepper

_SCHEDULED = {"lr", "weight_decay", "momentum", "betas"}


@dataclass(frozen=True, kw_only=True)
class RollBack:
    """When `Checkpoints.save_if_due` goes back to an earlier checkpoint.

    Everything is restored but the data and the random generators. Those go on from where they
    are, and so past the batches that did the harm.
    """

    after: int = 3
    """This many skipped steps, for spikes or for gradients that are not finite, set it off."""
    within: int = 20
    """How many of the latest steps are looked at."""
    limit: int = 3
    """The most roll-backs in the whole run. The next time, the run stops with an error."""
    data: str | Collection[str] = ()
    """The names in the state that hold the data's position. A data loader, or anything else that
    can be iterated over and is no module, counts without being named."""

    def __post_init__(self) -> None:
        for name, count in (("after", self.after), ("within", self.within), ("limit", self.limit)):
            check_count(name, count)
        if self.after > (most := min(self.within, REMEMBERED)):
            raise CheckpointError(f"after={self.after} could never be reached; give {most} at most")


@dataclass(frozen=True)
class Trouble:
    """The skipped steps that set a roll-back off, each with its culprit."""

    skips: Mapping[int, str | None]

    def __str__(self) -> str:
        culprits = Counter(filter(None, self.skips.values())).most_common()
        blame = f" because of {listing(name for name, _ in culprits)}" if culprits else ""
        return f"steps {listing(map(str, self.skips), most=8)} were skipped{blame}"

    def targets(self, saved: Collection[int]) -> list[int]:
        """The newest checkpoint from before the first skip comes first, and then the older ones.

        If retention has left none of those, the oldest one before the last skip has to do.
        """
        good = sorted((step for step in saved if step < min(self.skips)), reverse=True)
        if targets := good or sorted(step for step in saved if step < max(self.skips)):
            return targets
        raise TrainingError(
            f"{self}, and there is no checkpoint to roll back to; check the data and the rate, or "
            "call checkpoints.save(0) before the first step"
        )


class Watch:
    """A `RollBack` on one run's state.

    Args:
        counts_steps: Whether a Stepper does. If a host does, its count and its schedule go on.
    """

    def __init__(self, rule: RollBack, state: Mapping[str, Stateful], counts_steps: bool) -> None:
        if not isinstance(rule, RollBack):
            raise CheckpointError(f"roll_back={rule!r}; give a stepwell.RollBack")
        self._rule, self._state, self._counts_steps = rule, state, counts_steps
        self._named = [rule.data] if isinstance(rule.data, str) else list(rule.data)
        kind = Stepper if counts_steps else GuardedOptimizer
        self._skipping: list[Stepper | GuardedOptimizer] = [
            each for each in map(bare, state.values()) if isinstance(each, kind)
        ]
        if not self._skipping:
            raise CheckpointError(
                "roll_back counts a Stepper's skips; add one to the state"
                if counts_steps
                else "roll_back counts the skips of stepwell's optimizers; train with one, and "
                "save its state"
            )
        for name in self._named:
            if name not in state or isinstance(state[name], nn.Module | Stepper):
                hint = "name the data's entry" if name in state else suggestion(name, state)
                raise CheckpointError(f"roll_back has data={name!r}, which is no data; {hint}")
        for most in map(_most_skips, self._skipping):
            if most is not None and most <= rule.after:
                raise CheckpointError(
                    f"skip.max_consecutive={most} would stop the run before a roll-back; raise it "
                    f"above after={rule.after}"
                )

    def trouble(self, step: int) -> Trouble | None:
        """The same on every rank. It waits for the device, so that a replay decides alike."""
        if self._counts_steps and step != (count := _steps(self._skipping[0])):
            raise CheckpointError(
                f"save_if_due got step {step}, but the Stepper is at {count}; a roll-back sets "
                "that count back, so pass stepper.step_count"
            )
        for each in self._skipping:
            ages = {_steps(each) - at: name for at, name in each.recent_skips.items()}
            skips = {step - age: name for age, name in ages.items() if age < self._rule.within}
            if len(skips) >= self._rule.after:
                return Trouble(skips)
        return None

    def roll_back(
        self,
        trouble: Trouble,
        now: int,
        saved: Collection[int],
        load: Callable[[int, Stage], None],
        journal: Journal,
    ) -> None:
        """Restore one of the `saved` steps with `load`. All ranks call this."""
        if (done := count_in(journal.history.log)) >= self._rule.limit:
            raise TrainingError(
                f"{trouble}, and the run has rolled back {done} time(s) already; lower the rate, "
                "check that the batches do not follow from the step count, or raise the limit"
            )
        going_on = (name for name, target in self._state.items() if self._goes_on(name, target))
        stage = Stage((Restart(frozenset([*going_on, GENERATORS])),))
        targets = trouble.targets(saved)
        with nullcontext() if self._counts_steps else _rates_kept(self._state):
            for step in targets:
                try:
                    load(step, stage)
                    break
                except CheckpointError as problem:
                    if step == targets[-1]:
                        raise
                    warn(f"cannot roll back to checkpoint-{step}: {problem}")
        goes_on_from = step if self._counts_steps else now
        journal.history.add(goes_on_from, {ROLL_BACKS: done + 1})
        journal.mark(LogEvent("roll_back", goes_on_from, str(trouble)))
        warn(f"{trouble}; rolled back to checkpoint-{step}, and the data goes on past them")

    def _goes_on(self, name: str, target: Stateful) -> bool:
        if self._counts_steps:
            return name in self._named or is_data(bare(target))
        is_trained = isinstance(bare(target), nn.Module | Optimizer | BufferAverages | None)
        return not is_trained


def count_in(log: Iterable[Mapping[str, Any]]) -> int:
    return int(max((row.get(ROLL_BACKS) or 0 for row in log), default=0))


def _steps(skipping: Stepper | GuardedOptimizer) -> int:
    return skipping.step_count if isinstance(skipping, Stepper) else skipping.guards.steps


def _most_skips(skipping: Stepper | GuardedOptimizer) -> int | None:
    if isinstance(skipping, Stepper):
        return skipping.recipe.skip.max_consecutive
    return skipping.guard_options.max_skips


@contextmanager
def _rates_kept(state: Mapping[str, object]) -> Iterator[None]:
    """What a host's schedule has written into the optimizers' groups outlasts the block."""
    optimizers = [each for each in map(bare, state.values()) if isinstance(each, Optimizer)]
    kept = [
        deepcopy({key: group[key] for key in group.keys() & _SCHEDULED})
        for each in optimizers
        for group in each.param_groups
    ]
    yield
    groups = (group for each in optimizers for group in each.param_groups)
    for group, values in zip(groups, kept, strict=True):
        group.update(values)
