"""Dividing the files that the ranks share among them, by what each really holds.

Every rank describes its files with checksums, and works out the same division from all the
descriptions. Equal blocks are written once. Where a rank holds something else than the checkpoint's
common version, that is written too, and `ranks/differences.json` says so.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from stepwell.checkpoint.format.shards import index_file, shard_file
from stepwell.checkpoint.format.tensors import DTYPE_CODES, DTYPES, Files
from stepwell.distributed.checksums import checksums
from stepwell.distributed.regions import blocks_of, is_sharded
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError

Offset = tuple[int, ...]


class Held(NamedTuple):
    """What one rank has of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    cohort: int | None
    """The lowest of the ranks that share the tensor. None unless it is sharded."""
    blocks: dict[Offset, tuple[int, int]]
    """Each block's checksum and number of elements."""


Description = dict[str, int | dict[str, Held]]
"""For each file, the checksum of its bytes, or its tensors."""


def describe(files: Files, topology: Topology, *, alone: bool) -> Description:
    """A rank that is `alone` has nothing to compare, and so takes no checksums."""
    description: Description = {}
    pending: list[tuple[Held, Offset, Tensor]] = []
    for name, content in files.items():
        if isinstance(content, bytes):
            description[name] = 0 if alone else xxhash.xxh3_64_intdigest(content)
        elif not alone or any(map(is_sharded, content.values())):
            tensors = description[name] = {}
            for key, tensor in content.items():
                cohort = min(topology.holders(tensor) or [0]) if is_sharded(tensor) else None
                held = tensors[key] = Held(
                    tuple(tensor.shape), DTYPE_CODES[tensor.dtype], cohort, {}
                )
                is_unique = alone or (cohort is not None and topology.replicas(tensor) == 1)
                for offset, values in blocks_of(tensor):
                    held.blocks[offset] = -1 - topology.rank, values.numel()
                    if not is_unique:
                        pending.append((held, offset, values))
    sums = checksums(values for _, _, values in pending)
    for (held, offset, values), checksum in zip(pending, sums, strict=True):
        held.blocks[offset] = checksum, values.numel()
    return description


class _Block(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: Offset
    checksum: int
    elements: int


class _Version(NamedTuple):
    """A whole tensor, as some ranks have it."""

    shape: tuple[int, ...]
    dtype: str
    blocks: dict[Offset, _Block]


class Division:
    """`part` is what this rank writes of `files`, and `differences` what all know to differ."""

    def __init__(self, files: Files, descriptions: Sequence[Description], rank: int) -> None:
        self._files, self._rank = files, rank
        self._load = [0] * len(descriptions)
        self.differences: dict[str, dict[int, Any]] = {}
        """By file and rank. None if the rank lacks the file. For bytes, the rank that wrote this
        rank's version. For tensors, an index of those that differ, with None for absent ones."""
        names = dict.fromkeys(name for each in descriptions for name in each)
        self.part: Files = {} if rank else {n: each for n, each in files.items() if n not in names}
        for name in names:
            held = {r: each[name] for r, each in enumerate(descriptions) if name in each}
            tensors = {r: each for r, each in held.items() if isinstance(each, dict)}
            others = (
                self._divide_tensors(name, tensors) if tensors else self._divide_bytes(name, held)
            )
            others |= {r: None for r in range(len(descriptions)) if r not in held}
            if others:
                self.differences[name] = others

    def _divide_bytes(self, name: str, held: Mapping[int, object]) -> dict[int, Any]:
        writers = {checksum: rank for rank, checksum in reversed(list(held.items()))}
        first = min(held)
        if self._rank in writers.values():
            path = name if self._rank == first else f"ranks/{self._rank}/{name}"
            self.part[path] = self._files[name]
        return {rank: writers[each] for rank, each in held.items() if writers[each] != first}

    def _divide_tensors(self, name: str, held: Mapping[int, Mapping[str, Held]]) -> dict[int, Any]:
        """The common version of a tensor is that of the lowest rank that has the tensor."""
        first, keys = min(held), dict.fromkeys(key for each in held.values() for key in each)
        has_shards = any(t.cohort is not None for each in held.values() for t in each.values())
        is_whole = not has_shards and len(keys) == len(held[first])
        common: dict[str, _Version] = {}
        others: dict[int, dict[str, _Version | None]] = defaultdict(dict)
        holders: dict[_Block, list[int]] = defaultdict(list)
        for key in keys:
            owners = {rank: each[key] for rank, each in held.items() if key in each}
            versions = _versions(key, owners, holders)
            common[key] = versions[min(owners)]
            for rank in held:
                if (version := versions.get(rank)) is not common[key]:
                    others[rank][key] = version

        if is_whole:
            in_file = {block for version in common.values() for block in version.blocks.values()}
            holders = {block: ranks for block, ranks in holders.items() if block not in in_file}
            if self._rank == first:
                self.part[name] = self._files[name]
        places = self._assign(name, holders)

        def entry(version: _Version) -> dict[str, Any]:
            blocks = [places[block] for block in version.blocks.values()]
            return {"shape": version.shape, "dtype": version.dtype, "blocks": blocks}

        if not is_whole and not self._rank:
            index = {key: entry(version) for key, version in common.items()}
            self.part[index_file(name)] = json.dumps(index, sort_keys=True).encode()
        return {
            rank: {key: version and entry(version) for key, version in own.items()}
            for rank, own in others.items()
        }

    def _assign(self, name: str, holders: Mapping[_Block, list[int]]) -> dict[_Block, list[Any]]:
        """Each block goes to that one of its holders which has the least to write so far."""
        places: dict[_Block, list[Any]] = {}
        counts: Counter[tuple[int, str]] = Counter()
        own: dict[str, Tensor] = {}
        for block, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
            writer = min(ranks, key=self._load.__getitem__)
            self._load[writer] += block.elements * DTYPES[block.dtype].itemsize
            count = counts[writer, block.key] = counts[writer, block.key] + 1
            alias = [] if count == 1 else [f"{block.key}#{count}"]
            places[block] = [writer, block.offset, *alias]
            if writer == self._rank:
                tensors = self._files[name]
                assert not isinstance(tensors, bytes)
                own[alias[0] if alias else block.key] = dict(blocks_of(tensors[block.key]))[
                    block.offset
                ]
        if own:
            self.part[shard_file(name, self._rank)] = own
        return places


def _versions(
    key: str, owners: Mapping[int, Held], holders: dict[_Block, list[int]]
) -> dict[int, _Version]:
    """Each rank's version of one tensor: its own blocks, and its cohort's for the rest.

    Ranks with equal versions get the same object. `holders` gains the ranks that have each block.
    """
    own: dict[int, dict[Offset, _Block]] = {}
    cohorts: dict[object, _Version] = {}
    for rank, held in owners.items():
        own[rank] = {at: _Block(key, *held[:2], at, *rest) for at, rest in held.blocks.items()}
        cohort = cohorts.setdefault(_cohort(rank, held), _Version(*held[:2], {}))
        for offset, block in own[rank].items():
            holders[block].append(rank)
            cohort.blocks.setdefault(offset, block)
    distinct: dict[object, _Version] = {}

    def interned(version: _Version) -> _Version:
        return distinct.setdefault((*version[:2], frozenset(version.blocks.values())), version)

    cohorts = {name: interned(version) for name, version in cohorts.items()}
    versions = {}
    for rank, held in owners.items():
        version = cohorts[_cohort(rank, held)]
        if any(version.blocks[offset] != block for offset, block in own[rank].items()):
            version = interned(version._replace(blocks={**version.blocks, **own[rank]}))
        versions[rank] = version
    for version in distinct.values():
        if sum(block.elements for block in version.blocks.values()) != prod(version.shape):
            raise CheckpointError(
                f"the shards of {key} on this run's ranks do not make up the whole tensor; give "
                "all the ranks that share it the same state"
            )
    return versions


def _cohort(rank: int, held: Held) -> object:
    return ("alone", rank) if held.cohort is None else held.cohort
