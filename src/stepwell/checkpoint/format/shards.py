"""A file of tensors that several ranks share. torch's planner decides who writes which block."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from stepwell.checkpoint.format.lazy_tensor import LazyTensor, Tiled
from stepwell.checkpoint.format.manifest import load_json
from stepwell.checkpoint.format.tensors import DTYPE_CODES, DTYPES, Files, read_tensors
from stepwell.checkpoint.stores.paths import Location
from stepwell.distributed.shards import is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import SavePlan

Plans = dict[str, "SavePlan"]


def local_plans(files: Files) -> Plans:
    """What this rank could write of each file that has a DTensor."""
    plans = {}
    for name, content in files.items():
        if not isinstance(content, bytes) and any(map(is_dtensor, content.values())):
            planner = _planner()
            planner.set_up_planner({key: tensor.detach() for key, tensor in content.items()})
            plans[name] = planner.create_local_plan()
    return plans


def own_part(files: Files, plans: Sequence[Plans], rank: int) -> Files:
    """What this rank writes of the shared `files`. A replica is written once."""
    part: Files = {name: each for name, each in files.items() if name not in plans[0] and not rank}
    for name in plans[0]:
        tensors = files[name]
        assert not isinstance(tensors, bytes)
        settled, _ = _planner().create_global_plan([each[name] for each in plans])
        keys = [item.index.fqn for item in settled[rank].items]
        part[_shard(name, rank)] = {key: local(tensors[key]) for key in keys}
        if not rank:
            part[_index(name)] = json.dumps(_describe(settled), sort_keys=True).encode()
    return part


def is_sharded(name: str, listed: Collection[str]) -> bool:
    return _index(name) in listed


def read_shared(folder: Location, name: str, listed: Collection[str]) -> dict[str, LazyTensor]:
    """The tensors of the file `name`, however it was written. `listed` are the manifest's files."""
    if not is_sharded(name, listed):
        return read_tensors(folder / name) if name in listed else {}
    index: Mapping[str, Any] = load_json(folder / _index(name))
    writers = {rank for entry in index.values() for rank, _ in entry["blocks"]}
    parts = {rank: read_tensors(folder / _shard(name, int(rank))) for rank in writers}
    return {
        key: Tiled(
            torch.Size(entry["shape"]),
            DTYPES[entry["dtype"]],
            [(offset, parts[rank][key]) for rank, offset in entry["blocks"]],
        )
        for key, entry in index.items()
    }


def _describe(plans: Sequence["SavePlan"]) -> dict[str, Any]:
    index: dict[str, Any] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            data = item.tensor_data
            assert data is not None
            entry = {"shape": data.size, "dtype": DTYPE_CODES[data.properties.dtype], "blocks": []}
            index.setdefault(item.index.fqn, entry)["blocks"].append([rank, data.chunk.offsets])
    return index


def _planner() -> Any:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner  # slow to import

    return DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)


def _index(name: str) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.json"


def _shard(name: str, rank: int) -> str:
    return f"shards/{name.removesuffix('.safetensors')}.rank{rank}.safetensors"
