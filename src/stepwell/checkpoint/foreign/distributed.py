"""The checkpoints of `torch.distributed.checkpoint`: an index, and an archive for each block."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

from stepwell.checkpoint.entries.base import Entry, resuming
from stepwell.checkpoint.entries.object import ObjectEntry
from stepwell.checkpoint.entries.optimizer import OWN_LAYOUT, OptimizerEntry
from stepwell.checkpoint.foreign.states import Progress, TrainingState
from stepwell.checkpoint.foreign.weights import ForeignRun
from stepwell.checkpoint.format.lazy import Assembled, Computed, LazyTensor, Part
from stepwell.checkpoint.format.pickles import check_archive, load_archive, load_pickle
from stepwell.checkpoint.format.tensors import checked_shape
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.checkpoint.stores.paths import DamagedError, Location, inside
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError

Place = tuple[Location, int, int]
"""A file, and the start and length of an archive in it."""


class Distributed(ForeignRun):
    kind = "torch.distributed"

    @classmethod
    def found_in(cls, folder: Location) -> "Distributed | None":
        if (folder / ".metadata").is_file():
            with suppress(DamagedError), untrusted(folder):  # `checks` will report the damage
                if ("train_state", "step") in (titan := Torchtitan(folder))._paths():
                    return titan
        for each in (folder, folder / "pytorch_model_fsdp_0"):
            if (each / ".metadata").is_file() or any(each.glob("*.distcp")):
                return cls(each)
        return None

    def checks(self) -> Sequence[Check]:
        return [*(partial(check_archive, *place) for place in self._places.values()), self.weights]

    def weights(self, entry: str | None = None) -> Weights:
        """Those under the nearest entry called "model", or else those at the top."""
        paths = self._paths()
        within = min(
            (p[: p.index("model") + 1] for p in paths if "model" in p[:-1]), key=len, default=()
        )
        tensors = {
            ".".join(map(str, path[len(within) :])): value
            for path, key in paths.items()
            if path[: len(within)] == within and (within or len(path) == 1)
            if (value := self._tensor(key)) is not None
        }
        if not tensors:
            raise CheckpointError(f"{self.folder} has no weights at its top or under 'model'")
        return Weights(tensors)

    def state(self) -> dict[Any, Any]:
        """Everything, nested as it was saved. A list comes back as a dict by index."""
        state: dict[Any, Any] = {}
        for (*parents, last), key in self._paths().items():
            node = state
            for part in parents:
                node = node.setdefault(part, {})
            node[last] = self._tensor(key) or load_archive(*self._places[key, None])
        return state

    @cached_property
    def _index(self) -> dict[str, Any]:
        fields: dict[str, Any] = load_pickle(self.folder / ".metadata").fields
        return fields

    @cached_property
    def _places(self) -> dict[tuple[str, Any], Place]:
        places = {}
        for item, storage in self._index["storage_data"].items():
            info = storage.fields
            if info.get("transform_descriptors"):
                raise CheckpointError(f"{self.folder} is compressed; convert it with torch first")
            path = inside(self.folder, info["relative_path"], self.folder / ".metadata")
            places[item.fields["fqn"], item.fields.get("offset")] = (
                path,
                info["offset"],
                info["length"],
            )
        return places

    def _paths(self) -> dict[tuple[Any, ...], str]:
        nesting = self._index.get("planner_data") or {}
        return {tuple(nesting.get(key, [key])): key for key in self._index["state_dict_metadata"]}

    def _tensor(self, key: str) -> LazyTensor | None:
        if "chunks" not in (fields := self._index["state_dict_metadata"][key].fields or {}):
            return None
        shape, dtype, parts = checked_shape(fields["size"]), fields["properties"].fields[0], []
        for chunk in (each.fields for each in fields["chunks"] if each.fields["sizes"].numel()):
            if (place := self._places.get((key, chunk["offsets"]))) is not None:
                block = Computed(chunk["sizes"], dtype, cache(partial(load_archive, *place)))
                parts.append(Part.block(block, shape, chunk["offsets"]))
        if sum(part.source.shape.numel() for part in parts) != shape.numel():
            raise DamagedError(f"{self.folder / '.metadata'} lacks some blocks of {key}")
        return Assembled.of(shape, dtype, parts)


class Torchtitan(Distributed, TrainingState):
    """The weights are at the top, beside an entry for each other part of torchtitan's run.

    Args:
        stage: The names of the only tensors to give, for a rank of a pipeline.
    """

    kind = "torchtitan"

    def __init__(self, folder: Location, stage: Collection[str] | None = None) -> None:
        super().__init__(folder)
        self._stage = stage

    @property
    def step(self) -> int | None:
        return self.progress.global_step

    @property
    def progress(self) -> Progress:
        return Progress(global_step=self._parts["train_state"]["step"])

    def holds(self) -> list[str]:
        return ["weights", "step", "moments", "schedule", "data position"]

    def why_weights_only(self) -> None:
        return None

    def weights(self, entry: str | None = None) -> Weights:
        tensors = self._parts.items()
        return Weights({n: t for n, t in tensors if isinstance(t, LazyTensor) and self._is_own(n)})

    @cached_property
    def optimizer(self) -> Mapping[str, Any]:
        """torchtitan's keys are "state.<parameter>.<key>" and "param_groups.<parameter>.<key>"."""
        sections: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
        for path, value in self._parts["optimizer"].items():
            section, _, rest = path.partition(".")
            name, _, key = rest.rpartition(".")
            if self._is_own(name):
                sections[section].setdefault(name, {})[key] = value
        groups = [options | {"params": [n]} for n, options in sections["param_groups"].items()]
        return {"state": sections["state"], "param_groups": groups}

    def schedule(self) -> Any:
        return self._parts["lr_scheduler"]

    def scaler(self) -> None:
        return None

    def states_for(
        self, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
    ) -> dict[str, Any]:
        """An entry that has the name of one of torchtitan's own objects gets that one's state."""
        if self._stage is None and ranks.topology.stages > 1:
            stage = Torchtitan(self.folder, ModuleState(self.model_among(entries).target).tensors)
            return stage.states_for(entries, ranks, weights_only=weights_only)
        states: dict[str, Any] = {}
        for name, entry in entries.items():
            with resuming(self.folder, entry):
                if name == "ema" and isinstance(entry, OptimizerEntry):
                    averages = {key: self._parts[name][key] for key in entry.optimizer.state_dict()}
                    states[name] = {OWN_LAYOUT: averages}
                elif isinstance(entry, ObjectEntry) and name in self._parts:
                    states[name] = _filled(entry.target.state_dict(), self._parts[name])
        rest = {name: entry for name, entry in entries.items() if name not in states}
        return super().states_for(rest, ranks, weights_only=weights_only) | states

    @cached_property
    def _parts(self) -> dict[Any, Any]:
        return self.state()

    def _is_own(self, name: str) -> bool:
        return self._stage is None or name in self._stage


def _filled(live: Any, saved: Any) -> Any:
    """`saved`, with the lists and the empty dicts that torch lost when it flattened the state."""
    if not isinstance(saved, dict):
        return read_all(saved)
    if isinstance(live, list | tuple):
        live = dict(enumerate(live))
    live = live if isinstance(live, dict) else {}
    filled = live | {key: _filled(live.get(key), each) for key, each in saved.items()}
    is_list = bool(saved) and all(isinstance(key, int) for key in saved)
    return [filled[index] for index in range(len(filled))] if is_list else filled
