"""Where a fit is in its training data, on one rank.

Lightning starts a plain loader's epoch afresh at a resume. It gives every rank the state of rank
0's stateful loader, and loses the batch that it has fetched ahead from a loader without a length.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice
from typing import Any, Protocol, runtime_checkable

import torch
import xxhash
from torch.utils._pytree import tree_leaves
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stepwell.compat.lightning.packages import beside
from stepwell.errors import CheckpointError

State = dict[str, Any]
_RANDOM = DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@runtime_checkable
class _FitsAnyRanks(Protocol):
    def batches_left(self) -> int: ...

    def __len__(self) -> int: ...


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class DataPosition:
    """A stateful loader is given its state. A plain one is replayed from its epoch's seeds.

    Args:
        generators: The global random generators.
        may_restart: Whether data whose position is lost may begin its epoch afresh.
    """

    def __init__(self, fit_loop: Any, generators: Stateful, *, may_restart: bool) -> None:
        self._loop, self._generators, self._may_restart = fit_loop, generators, may_restart
        self._epoch: State = {}
        """What it takes to replay the present epoch."""
        self._ahead: State | None = None
        """The state before the latest fetch, if Lightning keeps a batch in hand."""

    def random_state(self) -> State:
        own = [each.get_state() for each in self._own_generators()]
        return {"global": self._generators.state_dict(), "own": own}

    def set_random_state(self, state: State) -> None:
        self._generators.load_state_dict(state["global"])
        for generator, saved in zip(self._own_generators(), state["own"], strict=False):
            generator.set_state(saved)

    def note_iterator(self, before: State, *, is_first: bool) -> None:
        """An epoch's iterator is made from the random state `before`."""
        self._epoch, self._ahead = {"iterator": before, "is_first": is_first}, None

    def note_epoch(self) -> None:
        """Just before an epoch's first fetch, at which a sampler may draw its seed."""
        self._epoch["sampler"] = self.random_state()
        fetcher = self._loop._data_fetcher
        fetcher.iterator = self._watched(fetcher.iterator)

    def state_dict(self, unfinished: int) -> State:
        """The latest `unfinished` batches are not yet trained on."""
        fetcher = self._loop._data_fetcher
        return {
            **self._epoch,
            **(self._ahead or {"loaders": self._loader_states()}),
            "used": fetcher.fetched - len(_in_hand(fetcher)) - unfinished,
            "division": self._division(),
        }

    def is_redivided(self, saved: State) -> bool:
        """Whether the saved run had other ranks, or another number of batches in an epoch."""
        return "division" in saved and self._division() != saved["division"]

    def fits_any_ranks(self) -> bool:
        return all(isinstance(e, _FitsAnyRanks) for e in self._loop._combined_loader.flattened)

    def batches_used(self, *, is_spent: bool) -> int:
        """Of this epoch, as the loaders are divided now."""
        loaders = self._loop._combined_loader.flattened
        return max(len(each) - (0 if is_spent else each.batches_left()) for each in loaders)

    def refuse(self, cause: str) -> None:
        if not self._may_restart:
            raise CheckpointError(
                f"{cause}, so the run would repeat or drop data; use stepwell.DataLoader from the "
                'next epoch on, and until then give Stepwell(restart=["data"])'
            )

    def before_iterator(self, saved: State, epoch: int, *, is_spent: bool) -> None:
        """At a resume, just before Lightning makes its first iterator, for the saved `epoch`."""
        combined = self._loop._combined_loader
        for loader in combined.flattened:
            beside(self._loop.trainer, "loops.fit_loop", "_set_sampler_epoch")(loader, epoch)
        if saved["loaders"]:
            combined._load_state_dicts(deepcopy(saved["loaders"]))
            combined._state_dicts()  # a loader that applies its state lazily draws a seed now
            self.set_random_state(saved["fetch" if "fetch" in saved else "iterator"])
            return
        if is_spent or not saved["is_first"]:
            start_persistent_workers(combined)
        self.set_random_state(saved["iterator"])

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """An iterator that Lightning makes in this block, and will not use, takes no batch."""
        combined = self._loop._combined_loader
        loaders = combined.flattened
        combined._flattened = [e if isinstance(e, Stateful) else _idle(e) for e in loaders]
        try:
            yield
        finally:
            combined._flattened = loaders

    def go_on(self, saved: State) -> None:
        """At a resume within an epoch, make the batch after the last one used come next."""
        fetcher, used = self._loop._data_fetcher, saved["used"]
        fetcher.fetched = used + len(_in_hand(fetcher))
        fetcher.iterator = self._watched(fetcher.iterator)
        self._epoch = {key: saved.get(key) for key in ("iterator", "is_first", "sampler", "first")}
        self._ahead = (
            {key: saved[key] for key in ("fetch", "loaders")} if "fetch" in saved else None
        )
        has_plain = len(saved["loaders"]) < len(self._loop._combined_loader.flattened)
        is_lost = used and has_plain and (saved["loaders"] or not self._replay(saved))
        module = self._loop.trainer.datamodule
        if is_lost and not (module is not None and module.state_dict()):  # which has the position
            self.refuse("the training data cannot be replayed up to the saved batch")

    def end_epoch(self) -> None:
        """At a resume after an epoch's last batch, or a sampler would begin the next at its end."""
        for loader in self._loop._combined_loader.flattened:
            sampler = loader.sampler if isinstance(loader, DataLoader) else None
            if isinstance(sampler, DistributedSampler) and isinstance(sampler, Stateful):
                list(sampler)

    def _replay(self, saved: State) -> bool:
        """False if the data is not as it was. No batch is lost then."""
        fetcher = self._loop._data_fetcher
        in_hand = _in_hand(fetcher)
        self.set_random_state(saved["sampler"])
        first = list(islice(fetcher.iterator, 1))
        fetcher.iterator = chain(first, fetcher.iterator)
        if not first or _fingerprint(first[0]) != saved.get("first"):
            return False
        fetcher.iterator = chain(list(in_hand), fetcher.iterator)
        for _ in islice(fetcher.iterator, saved["used"]):
            pass
        if in_hand:
            self.set_random_state(saved["fetch"])
            in_hand[:] = islice(fetcher.iterator, 1)
        return True

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            if self._loop._data_fetcher.length is None and _prefetches(self._loop._data_fetcher):
                self._ahead = {"fetch": self.random_state(), "loaders": self._loader_states()}
            if (batch := next(batches, None)) is None:  # a batch comes in a tuple with its index
                return
            if "first" not in self._epoch:
                self._epoch["first"] = _fingerprint(batch)
            yield batch

    def _division(self) -> list[int | None]:
        loaders = self._loop._combined_loader.flattened
        length = beside(self._loop.trainer, "utilities.combined_loader", "sized_len")
        return [self._loop.trainer.world_size, *map(length, loaders)]

    def _loader_states(self) -> list[State]:
        states: list[State] = deepcopy(self._loop._combined_loader._state_dicts())
        return states

    def _own_generators(self) -> list[torch.Generator]:
        """Those that were given to a loader or to its sampler."""
        loaders = (e for e in self._loop._combined_loader.flattened if isinstance(e, DataLoader))
        parts = (part for loader in loaders for part in (loader, loader.sampler))
        return [p.generator for p in parts if isinstance(p, _RANDOM) and p.generator is not None]


def start_persistent_workers(combined: Any) -> None:
    """Only a loader's first iterator draws a seed for workers that persist."""
    for loader in combined.flattened:
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            iter(loader)


def _idle(loader: Any) -> Iterable[Any]:
    """Of the same length, or without one."""
    try:
        return range(len(loader))
    except (TypeError, NotImplementedError):  # as Lightning tells that there is none
        return iter(())


def _prefetches(fetcher: Any) -> bool:
    return "batches" in vars(fetcher)


def _in_hand(fetcher: Any) -> list[Any]:
    batches: list[Any] = fetcher.batches if _prefetches(fetcher) else []
    return batches


def _fingerprint(batch: object) -> int:
    """Of the tensors, numbers and text in it."""
    digest = xxhash.xxh3_64()
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Mapping):  # such as a tokenizer's output
            digest.update(str(_fingerprint(dict(leaf))).encode())
        elif isinstance(leaf, str | int | float):
            digest.update(ascii(leaf).encode())
        elif type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
            values = leaf.detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.intdigest()
