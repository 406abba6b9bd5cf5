"""The checkpoints of `torch.distributed.checkpoint`: an index, and an archive for each block."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

from stepwell.checkpoint.foreign.weights import ForeignRun
from stepwell.checkpoint.format.lazy import Assembled, Computed, LazyTensor, Part
from stepwell.checkpoint.format.pickles import check_archive, load_archive, load_pickle
from stepwell.checkpoint.format.tensors import checked_shape
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.stores.paths import DamagedError, Location, inside
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.errors import CheckpointError

Place = tuple[Location, int, int]
"""A file, and the start and length of an archive in it."""


class Distributed(ForeignRun):
    kind = "torch.distributed"

    @classmethod
    def found_in(cls, folder: Location) -> Self | None:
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
