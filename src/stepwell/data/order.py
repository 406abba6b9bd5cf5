"""An epoch's order, and each rank's part of it. Neither depends on anything but a few numbers."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from stepwell.data.seeding import seed_of, seeded


@runtime_checkable
class SetsEpoch(Protocol):
    def set_epoch(self, epoch: int, /) -> object: ...


@runtime_checkable
class _HasSampler(Protocol):
    sampler: object


@runtime_checkable
class _HasGenerator(Protocol):
    generator: object


def samplers_in(sampler: object) -> Iterator[object]:
    """From the outermost in."""
    yield sampler
    if isinstance(sampler, _HasSampler):
        yield from samplers_in(sampler.sampler)


@dataclass(frozen=True, eq=False)
class Order:
    """The indices of one epoch, for all ranks together. A batch sampler's are lists of them."""

    items: NDArray[Any] | Sequence[Any]

    @classmethod
    def of(cls, dataset: Sized, seed: int, epoch: int, *, shuffle: bool) -> "Order":
        if not shuffle:
            return cls(range(len(dataset)))
        items = np.arange(len(dataset), dtype=np.min_scalar_type(len(dataset)))
        np.random.default_rng([seed, epoch]).shuffle(items)
        return cls(items)

    @classmethod
    def drawn_by(cls, sampler: Iterable[Any], seed: int, epoch: int) -> "Order":
        for each in samplers_in(sampler):
            if isinstance(each, SetsEpoch):
                each.set_epoch(epoch)
            if isinstance(each, _HasGenerator) and isinstance(each.generator, torch.Generator):
                each.generator.manual_seed(seed_of(seed, epoch, "sampler"))
        with seeded(seed_of(seed, epoch, "order")):
            return cls(list(sampler))

    def __len__(self) -> int:
        return len(self.items)

    def at(self, places: range) -> list[Any]:
        items = self.items[places.start : places.stop]
        return items.tolist() if isinstance(items, np.ndarray) else list(items)

    @cached_property
    def digest(self) -> str:
        items = self.items
        data = items.data if isinstance(items, np.ndarray) else repr(items).encode()
        return xxhash.xxh3_64_hexdigest(data)


class Division(NamedTuple):
    """In each round, every rank takes the next `batch_size` items of the order."""

    rank: int
    ranks: int
    batch_size: int
    drop_last: bool

    def rounds(self, start: int, length: int) -> range:
        """Where each round begins, from `start` on."""
        size = self.ranks * self.batch_size
        return range(start, length - (size - 1) * self.drop_last, size)

    def share(self, start: int, length: int) -> range:
        """This rank's places in the round at `start`. A short round is divided evenly."""
        size, rest = divmod(min(self.ranks * self.batch_size, length - start), self.ranks)
        first = start + self.rank * size + min(self.rank, rest)
        return range(first, first + size + (self.rank < rest))
