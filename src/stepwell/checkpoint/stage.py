"""`Stage`: how a resume departs from the run that was saved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import xxhash
from torch.optim.lr_scheduler import LRScheduler

from stepwell.checkpoint.entries.base import Entry
from stepwell.checkpoint.entries.loader import is_data
from stepwell.checkpoint.entries.object import GENERATORS
from stepwell.checkpoint.entries.optimizer import OptimizerEntry, StepperEntry
from stepwell.checkpoint.entries.state import ENGINE
from stepwell.errors import CheckpointError, suggestion


@dataclass(frozen=True)
class Stage:
    fresh: frozenset[str] = frozenset()
    """The entries that stay as they are."""
    restarts_schedule: bool = False
    strict: bool = True
    mark: str = ""
    """Its checkpoints carry this, so that a requeued job does not begin the stage again."""

    @classmethod
    def of(
        cls,
        restart: str | Collection[str],
        entries: Mapping[str, Entry],
        source: object,
        *,
        strict: bool,
    ) -> Self:
        """From the arguments of `resume`. `source` is None for the run's own folder."""
        names = sorted({restart} if isinstance(restart, str) else set(restart), key=str)
        schedulers = {n for n, each in entries.items() if isinstance(each.target, LRScheduler)}
        meanings = {name: {name} for name in entries if name not in (ENGINE, GENERATORS)}
        if data := {name for name, each in entries.items() if is_data(each.target)}:
            meanings.setdefault("data", data)
        if any(isinstance(each, OptimizerEntry) for each in entries.values()):
            meanings.setdefault("schedule", schedulers)
        for name in names:
            if name not in meanings:
                hint = suggestion(str(name), meanings)
                raise CheckpointError(f"restart has {name!r}, which the state lacks; {hint}")
        fresh = frozenset[str]().union(*map(meanings.__getitem__, names))
        restarts = "schedule" in names or bool(fresh & schedulers)
        steppers = (each.target for each in entries.values() if isinstance(each, StepperEntry))
        curves = [each.recipe.to_dict()["schedule"] for each in steppers if restarts and not source]
        mark = xxhash.xxh3_64_hexdigest(repr([names, strict, str(source), curves]).encode())
        return cls(fresh, restarts, strict, mark if names or not strict else "")
