"""`Stage`: how a resume departs from the run that was saved."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import xxhash
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.entries.base import Entry
from stepwell.checkpoint.entries.loader import batches_in, is_data
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.optimizer import OptimizerEntry
from stepwell.checkpoint.entries.state import ENGINE
from stepwell.data.loader import DataLoader
from stepwell.errors import CheckpointError, suggestion
from stepwell.stepper.stepper import Stepper


class Restart(NamedTuple):
    entries: frozenset[str]
    """They stay as they are."""
    is_schedule: bool = False
    mark: str = ""


@dataclass(frozen=True)
class Stage:
    """Its checkpoints carry its marks, so that a requeued job restarts nothing a second time."""

    restarts: tuple[Restart, ...] = ()
    strict: bool = True
    origin: str = ""
    """The mark of the call that begins it."""

    @classmethod
    def of(
        cls,
        restart: str | Collection[str],
        entries: Mapping[str, Entry],
        source: object,
        ranks: int,
        *,
        strict: bool,
    ) -> Self:
        """From the arguments of `resume`. `source` is None for the run's own folder."""
        names = sorted({restart} if isinstance(restart, str) else set(restart), key=str)
        targets = {n: each.target for n, each in entries.items() if n not in (ENGINE, GENERATORS)}
        schedulers = {name for name, each in targets.items() if isinstance(each, LRScheduler)}
        meanings = {name: {name} for name in targets}
        if data := {name for name, each in targets.items() if is_data(each)}:
            meanings.setdefault("data", data)
        if any(isinstance(each, OptimizerEntry) for each in entries.values()):
            meanings.setdefault("schedule", schedulers)
        restarts = []
        for name in names:
            if (chosen := meanings.get(name)) is None:
                hint = suggestion(str(name), meanings)
                raise CheckpointError(f"restart has {name!r}, which the state lacks; {hint}")
            if ENGINE in entries and not all(entries[each].per_rank for each in chosen):
                raise CheckpointError(
                    f"DeepSpeed resumes its weights and moments together, so {name!r} cannot "
                    "restart; use weights_only=True"
                )
            is_schedule = name == "schedule" or bool(chosen & schedulers)
            traits = [_traits(targets[each], ranks) for each in sorted(chosen)]
            if is_schedule and source is None:  # another schedule in this folder is another stage
                steppers = (each for each in targets.values() if isinstance(each, Stepper))
                traits += [each.recipe.to_dict()["schedule"] for each in steppers]
            restarts.append(Restart(frozenset(chosen), is_schedule, _mark(name, source, traits)))
        origin = _mark(names, source, strict) if names or not strict else ""
        return cls(tuple(restarts), strict, origin)

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.origin, *(each.mark for each in self.restarts)) if self.origin else ()

    @property
    def fresh(self) -> set[str]:
        return {name for each in self.restarts for name in each.entries}

    @property
    def restarts_schedule(self) -> bool:
        return any(each.is_schedule for each in self.restarts)

    def after(self, marks: Collection[str]) -> Self:
        """What is left to do for a checkpoint with these marks."""
        return replace(self, restarts=tuple(r for r in self.restarts if r.mark not in marks))


def _traits(target: object, ranks: int) -> object:
    """If these change, the object cannot go on from the stage's own checkpoints either."""
    if isinstance(target, DataLoader):
        return operator.length_hint(target.dataset), target.seed
    return type(target).__name__, is_data(target) and (ranks, batches_in(target))


def _mark(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(list(map(str, parts))).encode())
