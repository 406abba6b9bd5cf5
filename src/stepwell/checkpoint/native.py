"""Reading a checkpoint that stepwell wrote."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from typing import Any, Self

from stepwell import migrations
from stepwell.checkpoint.entries.base import Entry, resuming
from stepwell.checkpoint.entries.deepspeed import EngineFiles, ZeroEntry
from stepwell.checkpoint.entries.loader import LoaderEntry, OwnLoaderEntry, is_data, lost_position
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import GENERATORS, ObjectEntry
from stepwell.checkpoint.entries.optimizer import StepperEntry
from stepwell.checkpoint.entries.plain import PlainEntry
from stepwell.checkpoint.fitting import names_in
from stepwell.checkpoint.foreign import lightning
from stepwell.checkpoint.foreign.deepspeed import DeepSpeed
from stepwell.checkpoint.format import shards
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.tensors import read_tensors
from stepwell.checkpoint.format.text import load_json
from stepwell.checkpoint.format.values import decode
from stepwell.checkpoint.layouts.base import Weights, displaced_file
from stepwell.checkpoint.policy import IS_BEST
from stepwell.checkpoint.saved import SavedRun, State, Trained
from stepwell.checkpoint.stored import StoredModule
from stepwell.checkpoint.stores.base import SAVE
from stepwell.checkpoint.stores.manifest import NAME, Manifest
from stepwell.checkpoint.stores.paths import DamagedError, Location, StorePath, matching
from stepwell.checkpoint.stores.snapshot import Check, Snapshot
from stepwell.checkpoint.stores.urls import store_at
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, listing, warn

_WRITER = re.compile(r"(?:^ranks/|\.rank|pp_rank_)([0-9]{1,9})[/._]")


def is_native(folder: Location) -> bool:
    """Whether stepwell wrote the checkpoint, even if it is damaged."""
    marks = (folder / "generators.json", folder / "generators.safetensors")
    return (
        any(mark.is_file() for mark in marks)
        or any(SAVE.fullmatch(each.name) for each in matching(folder, "save-*"))
        or Manifest.read_if_whole(folder) is not None
    )


class NativeRun(SavedRun):
    """It gives the common version of each file, or with `own` one rank's.

    Args:
        own: By file, how the rank differs: None if it lacks the file, the rank that wrote its
            version, or an index of the tensors that differ, with None for those that it lacks.
    """

    kind = "stepwell"

    def __init__(self, snapshot: Snapshot, own: Mapping[str, Any] | None = None) -> None:
        super().__init__(StorePath(snapshot))
        self.path, self.manifest, self._snapshot = snapshot.top, snapshot.manifest, snapshot
        self._own, self._modules = own or {}, dict[str, StoredModule]()
        self.modules = [name for name, kind in self.entries.items() if kind == "module"]
        self.stage, self.has_model = self.manifest.stage, self.main_module is not None

    @classmethod
    def at(cls, path: Location) -> Self:
        return cls(store_at(path).open())

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def metrics(self) -> Mapping[str, float | None]:
        return {name: value for name, value in self.manifest.metrics.items() if name != IS_BEST}

    @property
    def entries(self) -> Mapping[str, str]:
        return self.manifest.entries

    @property
    def main_module(self) -> str | None:
        """The entry called "model", or else the only module."""
        modules = self.modules
        return "model" if "model" in modules else modules[0] if len(modules) == 1 else None

    def holds(self) -> list[str]:
        return [*self.entries, "generators"]

    def why_weights_only(self) -> None:
        return None

    def files(self) -> list[Location]:
        return [self.folder / name for name in (*self.manifest.files, NAME)]

    def has(self, name: str) -> bool:
        return name in self.manifest.files and self._own.get(name, ...) is not None

    def file(self, name: str) -> Location:
        if not self.has(name):
            raise DamagedError(f"{self.path / NAME} does not list {name:.200}")
        writer = self._own.get(name)
        return self.folder / (f"ranks/{writer}/{name}" if isinstance(writer, int) else name)

    def tensors(self, name: str) -> dict[str, LazyTensor]:
        """Those of the file `name`, however it was written. Empty if there is none."""
        moved = displaced_file(name)
        if moved in self._own or self.has(moved) or self.has(shards.index_file(moved)):
            name = moved
        if (own := self._own.get(name, {})) is None:
            return {}

        @cache
        def open_shard(rank: int) -> Mapping[str, LazyTensor]:
            with self._snapshot.deferrable():
                return read_tensors(self.file(shards.shard_file(name, rank)))
            return {}

        index, whole = {}, dict[str, LazyTensor]()
        if self.has(shards.index_file(name)):
            index = load_json(self.file(shards.index_file(name)))
        elif self.has(name):
            whole = {key: t for key, t in read_tensors(self.file(name)).items() if key not in own}
        index = {key: entry for key, entry in (index | own).items() if entry}
        index = migrations.shard_index(index, lambda rank, key: open_shard(rank)[key].shape)
        return whole | shards.read_index(index, open_shard)

    def state(self, stem: str, *, lazily: bool = False, tensors: bool = True) -> Any:
        """A state dict. If `lazily`, its plain tensors are `LazyTensor`."""
        data = load_json(path := self.file(f"{stem}.json"), is_state=True)
        found = self.tensors(f"{stem}.safetensors") if tensors else {}
        try:
            data = migrations.state_json(data, self.manifest.version)
            return decode(data, found.__getitem__ if tensors else found.get, lazily=lazily)
        except RecursionError:
            raise CheckpointError(f"{path} is nested too deeply to be read") from None

    def module(self, entry: str | None = None) -> StoredModule:
        if (entry := entry or self.main_module) is None:
            raise CheckpointError(f"{self.folder} has no entry 'model'; save one under that name")
        return self._modules.setdefault(entry, StoredModule(self, entry))

    @cached_property
    def engine(self) -> DeepSpeed:
        return DeepSpeed(self.folder / f"global_step{self.step}")

    def weights(self, entry: str | None = None) -> Weights:
        return self.module(entry).weights()

    def engine_masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        notes = self.module(entry).notes
        theirs = self.engine.engine_masters() if notes["is_engines"] else {}
        return {notes["aliases"].get(name, name): each for name, each in theirs.items()}

    def optimizer_states(self) -> Iterator[tuple[str, State]]:
        states = [optimizer for _, _, optimizer in self.every_optimizer()]
        for optimizer in (*states, *lightning.optimizer_states(self._lightning(tensors=True))):
            yield from ((str(k), v) for k, v in optimizer["state"].items() if isinstance(v, dict))

    def every_optimizer(self, *, tensors: bool = True) -> Iterator[tuple[str, Any, State]]:
        """Each one's entry, its Stepper's state if it has one, and its own."""
        for name, kind in self.entries.items():
            if kind in ("stepper", "optimizer"):
                state = self.state(f"state/{name}", lazily=True, tensors=tensors)
                if kind == "optimizer":
                    yield name, None, state
                elif state["optimizer"]:
                    yield name, state, state["optimizer"]

    def optimizers(self, entry: str | None = None, *, tensors: bool = True) -> Iterator[Trained]:
        yield from self.module(entry).optimizers(tensors=tensors)
        content = self._lightning(tensors=tensors)
        yield from lightning.optimizers_in(content, self.weights(entry), self.path, named=tensors)

    def checks(self) -> Sequence[Check]:
        return [partial(self._snapshot.check, name) for name in self.manifest.files]

    def checks_before_loading(self, rank: int, size: int) -> Sequence[Check]:
        """A rank checks the files of the writers whose place it takes, as it will read those."""
        own, saved_by = [], self.manifest.ranks
        for number, name in enumerate(self.manifest.files):
            writer = _WRITER.search(name)
            if (int(writer[1]) * size // saved_by if writer else number) % size == rank:
                own.append(name)
        return self._snapshot.checks_before_loading(own, rank, size)

    def checks_of_weights(self) -> Sequence[Check]:
        self._snapshot.check_as_read()
        return []

    def deferring_errors(self) -> AbstractContextManager[None]:
        return self._snapshot.deferring_errors()

    def _seen_by(self, rank: int) -> "NativeRun":
        name = shards.differences_file(rank)
        own = load_json(self.file(name)) if self.has(name) else {}
        return NativeRun(self._snapshot, own | migrations.own_differences(self._differences, rank))

    @cached_property
    def _differences(self) -> Mapping[str, Any]:
        has_any = self.has(shards.DIFFERENCES)
        return load_json(self.file(shards.DIFFERENCES)) if has_any else {}

    @property
    def stages(self) -> int:
        """Of the pipeline that saved it."""
        return int(self._differences.get("stages", 1))

    def check_single_model(self) -> None:
        """Before the ranks' values are taken for one model's."""
        record, saved_by = self._differences, self.manifest.ranks
        if record.get("own"):
            raise CheckpointError(
                f"each of the {saved_by} ranks that saved {self.path} had its own "
                f"{listing(record['own'])}, so it holds no single model; resume it on as many "
                "ranks, split in the same way"
            )
        if record.get("diverged"):
            warn(
                f"the ranks that saved {self.path} differed in {listing(record['diverged'])}, and "
                f"only the lowest rank's values are used; to get each rank's, resume on {saved_by} "
                "ranks"
            )

    def _views(self, entries: Mapping[str, Entry], ranks: Ranks) -> list["NativeRun"]:
        """If as many ranks saved the same modules, a reader of this rank's own values.

        Otherwise a reader of the common ones, or one for each stage of a pipeline.
        """
        if not self._differences:
            return [self]
        saved_by = self.manifest.ranks
        if ranks.size == saved_by:
            view = self._seen_by(ranks.rank)
            if self.stages == 1 or view._has_all_of(entries):
                return [view]
        self.check_single_model()
        if self.stages == 1:
            return [self]
        stages: dict[object, NativeRun] = {}
        for view in map(self._seen_by, range(saved_by)):  # a stage's ranks read the same files
            stages.setdefault(tuple(view._own.get(f"state/{n}.json") for n in self.entries), view)
        return list(stages.values())

    def _has_all_of(self, entries: Mapping[str, Entry]) -> bool:
        modules = {name: each for name, each in entries.items() if name in self.modules}
        for name, live in names_in(modules).items():
            saved = self.module(name).weights()
            if not live <= {*saved.tensors, *saved.aliases, *saved.extra, *saved.frozen}:
                return False
        return True

    def states_for(
        self, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
    ) -> dict[str, Any]:
        views, kinds = self._views(entries, ranks), {**self.entries, GENERATORS: ObjectEntry.kind}
        if missing := [name for name in entries if name not in kinds]:
            way_out = (
                "" if weights_only else f", restart={json.dumps(missing)} or weights_only=True"
            )
            raise CheckpointError(
                f"{self.folder} has no state for {listing(map(repr, missing))}, only for "
                f"{listing(map(repr, self.entries), most=16)}; use the same names{way_out}"
            )
        states, saved_by = {}, self.manifest.ranks
        for name, entry in entries.items():
            with resuming(self.folder, entry):
                if entry.kind != kinds[name]:
                    raise CheckpointError(f"its kind was {kinds[name]}, and is now {entry.kind}")
                is_ours = isinstance(entry, OwnLoaderEntry)
                if saved_by != ranks.size and is_data(entry.target) and not is_ours:
                    raise lost_position(
                        name,
                        f"it was saved by {saved_by} ranks, and only stepwell.DataLoader's "
                        f"position fits this run's {ranks.size}",
                    )
                # Ranks that are new keep their generators, rather than repeat another's dropout.
                if name != GENERATORS or ranks.rank < saved_by:
                    parts = [
                        view._state_for(entry, ranks.rank, resumes=not weights_only)
                        for view in views[: 1 if entry.per_rank else None]
                    ]
                    states[name] = reduce(_joined, parts)
        if not weights_only:
            self._warn_if_inexact(entries, ranks.size)
        return states

    def _state_for(self, entry: Entry, rank: int, *, resumes: bool) -> Any:
        """If a 2-rank run is resumed on 3 ranks, the third gets rank 0's objects."""
        stem = entry.stem(rank % self.manifest.ranks)
        match entry:
            case ModuleEntry():
                weights = self.module(entry.name).weights(resumes=resumes)
                if not self.has(f"{stem}/buffers.json"):
                    return weights
                return replace(weights, unlisted=self.state(f"{stem}/buffers", lazily=True))
            case ZeroEntry():
                return EngineFiles(self._snapshot, f"global_step{self.step}")
            case LoaderEntry():
                order = self.state(f"{stem}/order") if self.has(f"{stem}/order.json") else {}
                return self.state(stem), order
            case _:
                return self.state(stem, lazily=not entry.per_rank)

    def _warn_if_inexact(self, entries: Mapping[str, Entry], size: int) -> None:
        steppers = (each for each in entries.values() if isinstance(each, StepperEntry))
        if self.manifest.ranks != size:
            own = [repr(n) for n, e in entries.items() if type(e) in (ObjectEntry, PlainEntry)]
            warn(
                f"{self.folder} was saved by {self.manifest.ranks} ranks, and this run has {size}. "
                "Weights and moments are re-split, but each rank had its own state of "
                f"{listing([*own, 'the generators'], 9)}, so dropout is no longer exact"
            )
        elif size > 2 and any(each.regroups_buckets for each in steppers):
            warn(
                "DDP regroups its buckets after each start, so the next update differs from the "
                "unbroken run's by rounding; to prevent that, give it find_unused_parameters=True"
            )

    def _lightning(self, *, tensors: bool) -> State:
        """Lightning's own dict, if its plugin saved this checkpoint."""
        if self.entries.get(lightning.ENTRY) != ObjectEntry.kind:
            return {}
        state = self.state(f"state/{lightning.ENTRY}", lazily=True, tensors=tensors)
        return state if isinstance(state, dict) else {}


def _joined(first: Any, second: Any, key: object = None) -> Any:
    """Two pipeline stages' states as one model's. Counts and options are the same on both."""
    if isinstance(first, Weights):
        return Weights(**_joined(vars(first), vars(second)))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        both = {name: _joined(first[name], second[name], name) for name in first if name in second}
        return {**first, **second, **both}
    if key in ("param_groups", "built_groups"):
        return [*first, *second]
    return second if first is None else first
