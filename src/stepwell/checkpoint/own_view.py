"""A checkpoint as one rank saved it, where the ranks' values differed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.shards import read_blocks
from stepwell.checkpoint.stores.manifest import Manifest, load_json
from stepwell.checkpoint.stores.paths import Listing, Location, RangeFile, Source
from stepwell.errors import CheckpointError, listing, warn

DIFFERENCES = "ranks/differences.json"


@dataclass(frozen=True)
class Differences:
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """As `Division.differences`."""
    stages: int = 1
    own: list[str] = field(default_factory=list)
    """The parameters that are meant to differ, though they have one name."""
    diverged: list[str] = field(default_factory=list)
    """The tensors that were meant to be replicas."""

    @classmethod
    def read(cls, folder: Location, manifest: Manifest) -> Self:
        return cls(**load_json(folder / DIFFERENCES)) if DIFFERENCES in manifest.files else cls()

    def check_common_version(self, folder: Location, ranks: int, *, weights_only: bool) -> None:
        """Before the checkpoint is read by other ranks than those that saved it."""
        if self.own:
            raise CheckpointError(
                f"each of the {ranks} ranks that saved {folder} had its own {listing(self.own)}, "
                "so it holds no single model; resume it on as many ranks"
            )
        if self.stages > 1 and not weights_only:
            raise CheckpointError(
                f"{folder} holds the states of {self.stages} pipeline stages; resume it on {ranks} "
                "ranks, or start a new run from its weights with weights_only=True"
            )
        if self.diverged:
            warn(
                f"the ranks that saved {folder} differed in {listing(self.diverged)}, and only the "
                f"lowest rank's values are used; to get each rank's, resume on {ranks} ranks"
            )


class OwnView:
    """A `Source` in which one rank's own files stand in place of the common ones."""

    def __init__(self, source: Source, differences: Differences, rank: int) -> None:
        self._source, self.top = source, source.top
        files = differences.files.items()
        own = {name: by_rank[str(rank)] for name, by_rank in files if str(rank) in by_rank}
        self.absent = {name for name, each in own.items() if each is None}
        self._moved = {n: f"ranks/{each}/{n}" for n, each in own.items() if isinstance(each, int)}
        self._indices = {name: each for name, each in own.items() if isinstance(each, dict)}

    def tensors(
        self, folder: Location, name: str, common: dict[str, LazyTensor]
    ) -> dict[str, LazyTensor]:
        index = self._indices.get(name, {})
        kept = {} if name in self.absent else {k: t for k, t in common.items() if k not in index}
        return kept | read_blocks(folder, name, {key: each for key, each in index.items() if each})

    def size(self, key: str) -> int | None:
        return None if key in self.absent else self._source.size(self._moved.get(key, key))

    def sizes(self, key: str) -> dict[str, int]:
        return self._source.sizes(key)

    def children(self, key: str) -> Listing:
        return self._source.children(key)

    def open(self, key: str) -> RangeFile:
        return self._source.open(self._moved.get(key, key))
