"""Reading a checkpoint that stepwell wrote."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from stepwell.checkpoint.foreign.deepspeed import DeepSpeed
from stepwell.checkpoint.format import limits
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.shards import read_shared
from stepwell.checkpoint.format.values import decode
from stepwell.checkpoint.own_view import Differences, OwnView
from stepwell.checkpoint.retention import IS_BEST
from stepwell.checkpoint.saved import Check, Reader, Weights
from stepwell.checkpoint.stored import StoredModule
from stepwell.checkpoint.stores.bucket import SAVE
from stepwell.checkpoint.stores.manifest import NAME, Manifest, load_json
from stepwell.checkpoint.stores.paths import Location, StorePath, matching
from stepwell.checkpoint.stores.snapshot import Snapshot, unchanged
from stepwell.errors import CheckpointError


def is_native(folder: Location) -> bool:
    """Whether stepwell wrote the checkpoint, even if it is damaged."""
    marks = (folder / "generators.json", folder / "generators.safetensors")
    return (
        any(mark.is_file() for mark in marks)
        or any(SAVE.fullmatch(each.name) for each in matching(folder, "save-*"))
        or Manifest.read_if_whole(folder) is not None
    )


class NativeReader(Reader):
    kind = "stepwell"
    _view: OwnView | None = None

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(StorePath(snapshot))
        self.path, self.manifest, self._snapshot = snapshot.top, snapshot.manifest, snapshot

    @classmethod
    def at(cls, path: Location) -> Self:
        return cls(Snapshot.of(path))

    def as_seen_by(self, rank: int, size: int, *, weights_only: bool) -> Self:
        """A reader for rank `rank` of `size`.

        If as many ranks saved the checkpoint, it gives that rank's own values. Otherwise it gives
        the common ones, and this raises if the ranks had different models.
        """
        differences = Differences.read(self.folder, self.manifest)
        if size != self.manifest.ranks:
            differences.check_common_version(
                self.path, self.manifest.ranks, weights_only=weights_only
            )
        if size != self.manifest.ranks or not differences.files:
            return self
        own, view = copy.copy(self), OwnView(self._snapshot, differences, rank)
        files = {
            name: each for name, each in self.manifest.files.items() if name not in view.absent
        }
        own.folder, own.manifest = StorePath(view), replace(self.manifest, files=files)
        own._view = view
        return own

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def metrics(self) -> Mapping[str, float | None]:
        return {name: value for name, value in self.manifest.metrics.items() if name != IS_BEST}

    def checks(self) -> Sequence[Check]:
        return [partial(self._snapshot.check, name) for name in self.manifest.files]

    def checks_before_loading(self, *, alone: bool) -> Sequence[Check]:
        return self._snapshot.checks_before_loading(alone=alone)

    def deferring_errors(self) -> AbstractContextManager[None]:
        return self._snapshot.deferring_errors()

    def unchanged(self) -> AbstractContextManager[None]:
        """For a block in which another library reads the files by their real paths."""
        return unchanged(self.path, since=self._snapshot.pinned)

    def files(self) -> list[Location]:
        return [self.folder / name for name in (*self.manifest.files, NAME)]

    def holds(self) -> list[str]:
        return [*self.manifest.entries, "generators"]

    def why_weights_only(self) -> None:
        return None

    def tensors(self, name: str) -> dict[str, LazyTensor]:
        common = read_shared(self.folder, name, self.manifest.files)
        return common if self._view is None else self._view.tensors(self.folder, name, common)

    def state(self, stem: str, *, lazily: bool = False) -> Any:
        """An entry's state dict. If `lazily`, its plain tensors are `LazyTensor`."""
        tensors = self.tensors(f"{stem}.safetensors")
        path = self.folder / f"{stem}.json"
        data = load_json(path, limits.STATE_BYTES, any_depth=True)
        try:
            return decode(data, tensors.__getitem__, lazily=lazily)
        except RecursionError:
            raise CheckpointError(f"{path} is nested too deeply to be read") from None

    def weights(self, entry: str | None = None) -> Weights:
        return self._module(entry).weights()

    def masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        return self._module(entry).masters()

    @cached_property
    def engine(self) -> DeepSpeed:
        return DeepSpeed(self.folder / f"global_step{self.step}")

    def optimizer_states(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for entry, kind in self.manifest.entries.items():
            if kind in ("stepper", "optimizer"):
                state = self.state(f"state/{entry}", lazily=True)
                state = (state["optimizer"] or {"state": {}}) if kind == "stepper" else state
                yield from ((str(k), v) for k, v in state["state"].items() if isinstance(v, dict))

    @property
    def main_module(self) -> str | None:
        """The entry called "model", or else the only module."""
        modules = [name for name, kind in self.manifest.entries.items() if kind == "module"]
        return "model" if "model" in modules else modules[0] if len(modules) == 1 else None

    def _module(self, entry: str | None) -> StoredModule:
        if (entry := entry or self.main_module) is None:
            raise CheckpointError(f"{self.folder} has no entry 'model'; save one under that name")
        return StoredModule(self, entry)
