"""Dividing the files that the ranks share among them, by what each really holds.

Equal blocks are written once. Where a rank holds something else than the checkpoint's common
version, that is written too, and `ranks/<r>/differences.json` says so.

Rank 0 works the plan out from every rank's description, and sends each rank its own part. At later
saves a rank sends only a digest for each set of ranks with which it shares blocks. The plan holds
for as long as those agree, and no rank's list of tensors changes.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from stepwell.checkpoint.format.shards import (
    Stack,
    differences_file,
    index_file,
    shard_file,
    stacked,
)
from stepwell.checkpoint.format.tensors import DTYPE_CODES, DTYPES, Files
from stepwell.checkpoint.format.text import dump_json
from stepwell.distributed.checksums import checksums
from stepwell.distributed.regions import Corner, blocks_of, is_sharded
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError

Shape = tuple[int, ...]
Place = tuple[str, str, Corner]
"""A file, a key in it, and a block of that tensor. A file of bytes has no key and no corner."""
Digests = dict[int, int] | None
"""By set of ranks. None from a rank whose list of tensors has changed."""
_SMALL = 2**20


class Form(NamedTuple):
    """What one rank has of a tensor."""

    shape: Shape
    dtype: str
    cohort: int | None
    """The first of the ranks that share the tensor. None unless it is sharded."""
    blocks: dict[Corner, Shape]


class Description(NamedTuple):
    contents: dict[str, dict[str, Form] | None]
    """By file. None for one that can only be written whole."""
    checksums: dict[Place, int]
    """Of the blocks that other ranks may have too."""


def describe(files: Files, topology: Topology, *, alone: bool) -> Description:
    """A rank that is `alone` has nothing to compare, and so takes no checksums."""
    description, replicas = Description({}, {}), dict[Place, Tensor]()
    for name, content in files.items():
        description.contents[name] = None
        if isinstance(content, bytes):
            description.checksums[name, "", ()] = 0 if alone else xxhash.xxh3_64_intdigest(content)
        elif not alone or any(map(is_sharded, content.values())):
            forms = description.contents[name] = {}
            for key, tensor in content.items():
                cohort = (topology.holders(tensor) or [0])[0] if is_sharded(tensor) else None
                blocks = blocks_of(tensor)
                shapes = {corner: tuple(values.shape) for corner, values in blocks}
                forms[key] = Form(tuple(tensor.shape), DTYPE_CODES[tensor.dtype], cohort, shapes)
                if not alone and (cohort is None or topology.replicas(tensor) != 1):
                    replicas.update(((name, key, corner), values) for corner, values in blocks)
    description.checksums.update(zip(replicas, checksums(replicas.values()), strict=True))
    return description


@dataclass
class SavePlan:
    """One rank's part."""

    whole: dict[str, str] = field(default_factory=dict)
    """By path, the files that it writes as they are."""
    blocks: dict[str, dict[str, Place]] = field(default_factory=dict)
    """By path and key, the blocks that it writes."""
    indices: dict[str, bytes] = field(default_factory=dict)
    shared: dict[int, list[Place]] = field(default_factory=dict)
    """For each set of ranks that it is in, the blocks that are equal on all of them."""
    has_differences: bool = False
    """Whether any rank differs from the common version."""
    contents: object = None
    """What the rank had when the plan was made."""

    def digests(self, now: Description) -> Digests:
        if now.contents != self.contents:
            return None
        return {n: hash(tuple(now.checksums[p] for p in ps)) for n, ps in self.shared.items()}

    def files(self, shared: Files) -> Files:
        def block(name: str, key: str, corner: Corner) -> Tensor:
            tensors = shared[name]
            assert not isinstance(tensors, bytes)
            return dict(blocks_of(tensors[key]))[corner]

        files: Files = {path: shared[name] for path, name in self.whole.items()}
        for path, places in self.blocks.items():
            files[path] = {key: block(*place) for key, place in places.items()}
        return files | self.indices


def still_holds(reports: Sequence[Digests]) -> bool:
    agreed: dict[int, int] = {}
    return all(
        digests is not None and all(agreed.setdefault(n, d) == d for n, d in digests.items())
        for digests in reports
    )


class _Block(NamedTuple):
    key: str
    whole: Shape
    dtype: str
    corner: Corner
    shape: Shape
    checksum: int


@dataclass(frozen=True, eq=False)
class _Version:
    """A whole tensor, as some ranks have it."""

    shape: Shape
    dtype: str
    blocks: dict[Corner, _Block]


def plans_for(descriptions: Sequence[Description]) -> list[SavePlan]:
    return _Planner(descriptions).plans


class _Planner:
    def __init__(self, descriptions: Sequence[Description]) -> None:
        self._descriptions, self._load = descriptions, [0] * len(descriptions)
        self._shared: dict[tuple[int, ...], list[Place]] = defaultdict(list)
        self.plans = plans = [SavePlan() for _ in descriptions]
        differences: dict[int, dict[str, Any]] = defaultdict(dict)
        for name in dict.fromkeys(name for each in descriptions for name in each.contents):
            held = {r: d.contents[name] for r, d in enumerate(descriptions) if name in d.contents}
            forms = {rank: each for rank, each in held.items() if each is not None}
            others = self._divide_tensors(name, forms) if forms else self._divide_bytes(name, held)
            others |= {rank: None for rank in range(len(plans)) if rank not in held}
            for rank, other in others.items():
                differences[rank][name] = other
        for number, (ranks, places) in enumerate(self._shared.items()):
            for rank in ranks if len(ranks) > 1 else ():
                plans[rank].shared[number] = places
        for rank, plan in enumerate(plans):
            plan.has_differences = bool(differences)
            if rank in differences:
                path = differences_file(rank)
                plan.indices[path] = dump_json(differences[rank], path)

    def _checksum(self, rank: int, place: Place) -> int:
        return self._descriptions[rank].checksums.get(place, -1 - rank)

    def _divide_bytes(self, name: str, held: Mapping[int, object]) -> dict[int, Any]:
        """Gives, for each rank that differs, the rank that writes its version."""
        sides: dict[int, list[int]] = defaultdict(list)
        for rank in held:
            sides[self._checksum(rank, (name, "", ()))].append(rank)
        for number, ranks in enumerate(sides.values()):
            self.plans[ranks[0]].whole[f"ranks/{ranks[0]}/{name}" if number else name] = name
            self._shared[tuple(ranks)].append((name, "", ()))
        return {rank: ranks[0] for ranks in list(sides.values())[1:] for rank in ranks}

    def _divide_tensors(self, name: str, held: Mapping[int, Mapping[str, Form]]) -> dict[int, Any]:
        """Gives, for each rank that differs, an index of those tensors, with None for absent ones.

        The common version of a tensor is that of the lowest rank that has the tensor.
        """
        first, keys = min(held), dict.fromkeys(key for each in held.values() for key in each)
        has_shards = any(t.cohort is not None for each in held.values() for t in each.values())
        is_whole = not has_shards and len(keys) == len(held[first])
        common: dict[str, _Version] = {}
        others: dict[int, dict[str, _Version | None]] = defaultdict(dict)
        holders: dict[_Block, list[int]] = defaultdict(list)
        for key in keys:
            owners = {rank: each[key] for rank, each in held.items() if key in each}
            versions = self._versions(name, key, owners, holders)
            common[key] = versions[min(owners)]
            for rank in held:
                if (version := versions.get(rank)) is not common[key]:
                    others[rank][key] = version
        for block, ranks in holders.items():
            if len(ranks) > 1:
                self._shared[tuple(ranks)].append((name, block.key, block.corner))
        if is_whole:
            in_file = {block for version in common.values() for block in version.blocks.values()}
            holders = {block: ranks for block, ranks in holders.items() if block not in in_file}
            self.plans[first].whole[name] = name
        places = self._assign(name, holders)

        @cache
        def entry(version: _Version) -> dict[str, Any]:
            stacks = stacked(places[block] for block in version.blocks.values())
            return {"shape": version.shape, "dtype": version.dtype, "stacks": stacks}

        if not is_whole:
            index = {key: entry(common[key]) for key in sorted(common)}
            self.plans[0].indices[index_file(name)] = dump_json(index, index_file(name))
        return {r: {key: v and entry(v) for key, v in own.items()} for r, own in others.items()}

    def _assign(self, name: str, holders: Mapping[_Block, list[int]]) -> dict[_Block, Stack]:
        """Each block goes to that one of its holders which has the least to write so far.

        Small ones stay with the first, or a resume would open a file for each count of steps.
        """
        places: dict[_Block, Stack] = {}
        counts: Counter[tuple[int, str]] = Counter()
        for block, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
            size = prod(block.shape) * DTYPES[block.dtype].itemsize
            writer = ranks[0] if size <= _SMALL else min(ranks, key=self._load.__getitem__)
            self._load[writer] += size
            count = counts[writer, block.key] = counts[writer, block.key] + 1
            alias = None if count == 1 else f"{block.key}#{count}"
            places[block] = Stack(writer, block.corner, block.shape, alias)
            own = self.plans[writer].blocks.setdefault(shard_file(name, writer), {})
            own[alias or block.key] = name, block.key, block.corner
        return places

    def _versions(
        self, name: str, key: str, owners: Mapping[int, Form], holders: dict[_Block, list[int]]
    ) -> dict[int, _Version]:
        """Each rank's version of one tensor: its own blocks, and its cohort's for the rest.

        Equal versions are one object. `holders` gains the ranks that have each block.
        """
        own: dict[int, dict[Corner, _Block]] = {}
        cohorts: dict[int, dict[Corner, _Block]] = defaultdict(dict)
        for rank, form in owners.items():
            own[rank] = {
                at: _Block(key, *form[:2], at, shape, self._checksum(rank, (name, key, at)))
                for at, shape in form.blocks.items()
            }
            for corner, block in own[rank].items():
                holders[block].append(rank)
                if form.cohort is not None:
                    cohorts[form.cohort].setdefault(corner, block)

        distinct: dict[object, _Version] = {}

        def version_of(form: Form, blocks: dict[Corner, _Block]) -> _Version:
            if (mark := (*form[:2], frozenset(blocks.values()))) not in distinct:
                if sum(prod(block.shape) for block in blocks.values()) != prod(form.shape):
                    raise CheckpointError(
                        f"the shards of {key} on this run's ranks do not make up the whole tensor; "
                        "give all the ranks that share it the same state"
                    )
                distinct[mark] = _Version(form.shape, form.dtype, blocks)
            return distinct[mark]

        usual: dict[int, _Version] = {}
        versions = {}
        for rank, form in owners.items():
            rest = {} if form.cohort is None else cohorts[form.cohort]
            if form.cohort is None or not own[rank].items() <= rest.items():
                versions[rank] = version_of(form, rest | own[rank])
            else:
                versions[rank] = usual[form.cohort] = usual.get(form.cohort) or version_of(
                    form, rest
                )
        return versions
