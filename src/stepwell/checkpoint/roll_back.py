"""Going back to a good checkpoint after too many skipped steps, while the data goes on."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from stepwell.checkpoint.entries.base import Stateful
from stepwell.checkpoint.entries.object import Generators
from stepwell.checkpoint.policy import check_count
from stepwell.errors import CheckpointError, TrainingError, listing, suggestion, warn
from stepwell.logs.history import ROLL_BACKS
from stepwell.logs.journal import Journal
from stepwell.logs.protocol import LogEvent
from stepwell.runtime.guards import REMEMBERED
from stepwell.stepper.stepper import Stepper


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
    """A `RollBack` on one run's state."""

    def __init__(self, rule: RollBack, state: Mapping[str, Stateful]) -> None:
        if not isinstance(rule, RollBack):
            raise CheckpointError(f"roll_back={rule!r}; give a stepwell.RollBack")
        self._rule, self._state = rule, state
        self._named = [rule.data] if isinstance(rule.data, str) else list(rule.data)
        self._steppers = [each for each in state.values() if isinstance(each, Stepper)]
        if not self._steppers:
            raise CheckpointError("roll_back counts a Stepper's skips; add one to the state")
        for name in self._named:
            if name not in state or isinstance(state[name], nn.Module | Stepper):
                hint = "name the data's entry" if name in state else suggestion(name, state)
                raise CheckpointError(f"roll_back has data={name!r}, which is no data; {hint}")
        for stepper in self._steppers:
            if (most := stepper.recipe.skip.max_consecutive) is not None and most <= rule.after:
                raise CheckpointError(
                    f"skip.max_consecutive={most} would stop the run before a roll-back; raise it "
                    f"above after={rule.after}"
                )

    def trouble(self, step: int) -> Trouble | None:
        """The same on every rank. It waits for the device, so that a replay decides alike."""
        if step != (count := self._steppers[0].step_count):
            raise CheckpointError(
                f"save_if_due got step {step}, but the Stepper is at {count}; a roll-back sets "
                "that count back, so pass stepper.step_count"
            )
        for stepper in self._steppers:
            ages = {stepper.step_count - at: name for at, name in stepper.recent_skips.items()}
            skips = {step - age: name for age, name in ages.items() if age < self._rule.within}
            if len(skips) >= self._rule.after:
                return Trouble(skips)
        return None

    def roll_back(
        self,
        trouble: Trouble,
        saved: Collection[int],
        load: Callable[[int, Mapping[str, Stateful]], None],
        journal: Journal,
    ) -> None:
        """Restore one of the `saved` steps with `load`. All ranks call this."""
        done = int(max((row.get(ROLL_BACKS) or 0 for row in journal.history.log), default=0))
        if done >= self._rule.limit:
            raise TrainingError(
                f"{trouble}, and the run has rolled back {done} time(s) already; lower the rate, "
                "check that the batches do not follow from the step count, or raise the limit"
            )
        state = {
            name: _Untouched() if name in self._named or _is_data(target) else target
            for name, target in self._state.items()
        }
        generators, targets = Generators().state_dict(), trouble.targets(saved)
        for step in targets:
            try:
                load(step, state)
                break
            except CheckpointError as problem:
                if step == targets[-1]:
                    raise
                warn(f"cannot roll back to checkpoint-{step}: {problem}")
        Generators().load_state_dict(generators)
        journal.history.add(step, {ROLL_BACKS: done + 1})
        journal.mark(LogEvent("roll_back", step, str(trouble)))
        warn(f"{trouble}; rolled back to checkpoint-{step}, and the data goes on past them")


def _is_data(target: Stateful) -> bool:
    return isinstance(target, Iterable) and not isinstance(target, nn.Module | Mapping)


class _Untouched:
    """Stands for an entry whose saved state is passed over."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        del state
