"""Reading a file of tensors that several ranks wrote, each some of its blocks."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

from stepwell.checkpoint.format.lazy import LazyTensor, Tiled
from stepwell.checkpoint.format.tensors import DTYPES, read_tensors
from stepwell.checkpoint.stores.manifest import load_json
from stepwell.checkpoint.stores.paths import Location

Index = Mapping[str, Any]
"""For each tensor its shape, dtype and blocks. A block is [writer, offset], and then its key in
the writer's file if that is not the tensor's own."""


def index_file(name: str) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.json"


def shard_file(name: str, rank: int) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.rank{rank}.safetensors"


def is_sharded(name: str, listed: Collection[str]) -> bool:
    return index_file(name) in listed


def read_shared(folder: Location, name: str, listed: Collection[str]) -> dict[str, LazyTensor]:
    """The tensors of the file `name`, however it was written. `listed` are the manifest's files."""
    if not is_sharded(name, listed):
        return read_tensors(folder / name) if name in listed else {}
    return read_blocks(folder, name, load_json(folder / index_file(name)))


def read_blocks(folder: Location, name: str, index: Index) -> dict[str, LazyTensor]:
    @cache
    def part(rank: int) -> dict[str, LazyTensor]:
        return read_tensors(folder / shard_file(name, int(rank)))

    return {
        key: Tiled(
            torch.Size(entry["shape"]),
            DTYPES[entry["dtype"]],
            [(at, part(rank)[alias[0] if alias else key]) for rank, at, *alias in entry["blocks"]],
        )
        for key, entry in index.items()
    }
