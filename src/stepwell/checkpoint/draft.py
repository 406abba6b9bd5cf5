"""One rank's part of a checkpoint, gathered from the live state and not yet written."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwell.checkpoint.entries import half_loaded
from stepwell.checkpoint.entries.base import Stateful
from stepwell.checkpoint.entries.deepspeed import ZeroEntry
from stepwell.checkpoint.entries.replicas import differences_file
from stepwell.checkpoint.entries.state import entries_of, files_of
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.plan import Description, Division, describe
from stepwell.checkpoint.retention import Metrics
from stepwell.checkpoint.stores.manifest import Manifest
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, TrainingError


@dataclass(frozen=True)
class Draft:
    manifest: Manifest
    """Its list of files is still empty."""
    files: Files
    """The tensors are the live ones, not copies."""
    engine: ZeroEntry | None
    consolidate: bool
    divergence: TrainingError | None
    history: Sequence[bytes] = ()
    """The blocks of `trainer_state.json`, if this rank is to write it."""


@dataclass(frozen=True)
class Drafter:
    state: Mapping[str, Stateful]
    ranks: Ranks
    trainable_only: bool | None
    consolidate: bool
    tokenizer_files: Mapping[str, bytes]

    def draft(
        self, step: int, earliest: int, metrics: Metrics, extra: Mapping[str, bytes]
    ) -> Draft:
        """All ranks call this, and all raise if any cannot save. Nothing is written."""
        ranks = self.ranks
        entries = entries_of(self.state, self.trainable_only, ranks)
        shared: Files = {**self.tokenizer_files}
        own: Files = {}

        def gather() -> tuple[int, Description]:
            number = _checked_step(step, earliest)
            half_loaded.check(self.state)
            for files, more in zip((shared, own), files_of(entries, ranks.rank), strict=True):
                files |= more
            for name in extra:
                if Path(name).name != name or name in ("", "..", "manifest.json"):
                    raise CheckpointError(f"{name!r} cannot name a file here; give a plain name")
                shared.pop(name, None)
            return number, describe(shared, ranks.topology, alone=ranks.size == 1)

        steps, descriptions = zip(*ranks.each(gather), strict=True)
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"the ranks are saving steps {list(steps)}; give all the same one"
            )
        division = Division(shared, descriptions, ranks.rank)
        differences, divergence = differences_file(division, self.state, ranks)
        files = division.part | own | differences | ({} if ranks.rank else dict(extra))
        kinds = {name: entry.kind for name, entry in entries.items()}
        engine = next((each for each in entries.values() if isinstance(each, ZeroEntry)), None)
        manifest = Manifest(steps[0], metrics, kinds, {}, ranks.size)
        return Draft(manifest, files, engine, self.consolidate, divergence)


def _checked_step(step: int, earliest: int) -> int:
    try:
        step = operator.index(step)
    except TypeError:
        raise CheckpointError(f"step={step!r} is not a whole number; give one") from None
    if step < earliest:
        raise CheckpointError(
            f"cannot save step {step}, which is before step {earliest}; to go back, resume() an "
            "earlier checkpoint"
        )
    return step
