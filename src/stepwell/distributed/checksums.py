"""Checksums of tensors, worked out where the values are. They catch accidents, not forgery."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from stepwell.distributed.regions import Block, Corner, blocks_of, is_sharded
from stepwell.distributed.topology import Topology

Parts = dict[str, dict[Corner, int]]
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CHUNK = 2**23
_MODULUS = 2**64


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """A number for each plain tensor, to compare with a replica's on the same kind of device."""
    sums: list[Tensor | int] = []
    for tensor in tensors:
        raw = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        if raw.is_cpu:  # through DLPack, as numpy() would forbid resizing the storage for good
            sums.append(xxhash.xxh3_64_intdigest(np.from_dlpack(raw).data) if len(raw) else 0)
        else:
            sums.append(_weighted_sum(Block((0,) * tensor.dim(), tensor.detach()), tensor.shape))
    return _read(sums)


def fingerprints(tensors: Mapping[str, Tensor], topology: Topology | None = None) -> dict[str, str]:
    """A mark of each tensor's dtype, shape and bits, the same on any device and in any sharding.

    No tensor is gathered. If some are sharded, the ranks that share them all call this, and
    send rank 0 a number for each block, unless no block has changed since an earlier call.
    """
    blocks = [(name, block) for name, tensor in tensors.items() for block in blocks_of(tensor)]
    sums = _read([_weighted_sum(block, tensors[name].shape) for name, block in blocks])
    parts: Parts = {name: {} for name in tensors}
    for (name, block), value in zip(blocks, sums, strict=True):
        parts[name][block.corner] = value
    totals = {name: sum(values.values()) for name, values in parts.items()}
    if sharded := {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}:
        topology = (topology or Topology()).including(sharded.values())
        own = {n: (topology.holders(t) or topology.ranks, parts[n]) for n, t in sharded.items()}
        with closing(topology.side_group()) as group:
            rest = group.exchange_once((group.ranks[group.rank], own), _sums_of_the_rest)
        totals |= {name: totals[name] + value for name, value in rest.items()}
    totals = {name: total % _MODULUS for name, total in totals.items()}
    return {
        name: xxhash.xxh3_64_hexdigest(f"{tensor.dtype}{list(tensor.shape)}{totals[name]}".encode())
        for name, tensor in tensors.items()
    }


def _sums_of_the_rest(reports: list[tuple[int, dict[str, Any]]]) -> list[dict[str, int]]:
    """For each rank and tensor, the sum of the blocks that only the tensor's other holders have."""
    by_rank = dict(reports)

    @cache
    def blocks(name: str, holders: tuple[int, ...]) -> tuple[dict[Corner, int], int]:
        theirs = [by_rank[rank][name][1] for rank in holders if name in by_rank.get(rank, ())]
        values = {corner: value for each in reversed(theirs) for corner, value in each.items()}
        return values, sum(values.values())

    def rest(name: str, holders: tuple[int, ...], own: Iterable[Corner]) -> int:
        values, total = blocks(name, holders)
        return total - sum(values[corner] for corner in own)

    return [{name: rest(name, *each) for name, each in own.items()} for _, own in reports]


def _read(sums: Sequence[Tensor | int]) -> list[int]:
    """All are queued before the first is read, so the device is waited for only once."""
    return [int(each) % _MODULUS for each in sums]


def _weighted_sum(block: Block, whole: torch.Size) -> Tensor | int:
    """The sum, modulo 2**64, of each word times an odd factor for its row and one for its column.

    The factors go by the word's place in the whole tensor, so the blocks' sums add up to the whole
    tensor's. An odd factor has an inverse, so a change to any one word changes the sum.
    """
    values = torch.atleast_1d(block.values.resolve_conj().resolve_neg())
    if not values.numel():
        return 0
    *tops, left = block.corner or (0,)
    word = min(values.element_size(), 4)
    if (per_element := values.element_size() // word) > 1:
        values = values.contiguous()
    words = values.view(_WORDS[word])
    words, device = words.reshape(-1, words.shape[-1]), words.device
    rows = torch.zeros(1, dtype=torch.int64, device=device)
    for top, size, full in zip(tops, values.shape, whole, strict=False):
        rows = (rows[:, None] * full + torch.arange(top, top + size, device=device)).flatten()
    row_sums = torch.zeros_like(rows)
    for index, strip in enumerate(words.split(_CHUNK, dim=1)):
        first = left * per_element + index * _CHUNK
        factors = _odd_factors(torch.arange(first, first + strip.shape[1], device=device))
        row_sums += (_host_products if strip.is_cpu else _device_products)(strip, factors)
    return (row_sums * _odd_factors(~rows)).sum()


def _host_products(words: Tensor, factors: Tensor) -> Tensor:
    """`words @ factors`. NumPy widens the words as it goes, and so reads them only once."""
    return torch.from_numpy(np.einsum("ij,j->i", np.from_dlpack(words), factors.numpy()))


def _device_products(words: Tensor, factors: Tensor) -> Tensor:
    """The same with a bounded temporary. GPUs have no integer matrix product."""
    parts = words.split(max(1, _CHUNK // words.shape[1]))
    return torch.cat([(part * factors).sum(1) for part in parts])


def _odd_factors(places: Tensor) -> Tensor:
    """Scrambles by multiplying and shifting, with the constants of SplitMix64."""
    mixed = (places + 1) * (0x9E3779B97F4A7C15 - _MODULUS)
    mixed = (mixed ^ (mixed >> 30)) * (0xBF58476D1CE4E5B9 - _MODULUS)
    mixed = (mixed ^ (mixed >> 27)) * (0x94D049BB133111EB - _MODULUS)
    return (mixed ^ (mixed >> 31)) | 1
