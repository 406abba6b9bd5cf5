"""Data loaders: stepwell's, and others with a state dict. A position is restored, or refused.

torchdata saves a position, but not the epoch that seeds a distributed sampler's order, nor the
generator that the loader was given. Those go into a second file.
"""

import copy
import json
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import nn
from torch.utils import data

from stepwell.checkpoint.entries.base import Entry, Restore, Stateful, state_files
from stepwell.checkpoint.entries.object import ObjectEntry
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import encode
from stepwell.data.loader import DataLoader, PositionError
from stepwell.data.order import SetsEpoch, samplers_in
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, TrainingError, warn

_FORGETFUL = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
"""They draw an epoch's order as it begins, and keep nothing from which to draw it again."""

_RESUMED: "weakref.WeakKeyDictionary[object, tuple[Any, Any]]" = weakref.WeakKeyDictionary()
"""The position that a loader was given, and the one that it then reported. They differ if its
sampler or dataset applies a position only at the first batch, and reports the start until then."""


@runtime_checkable
class _HasEpoch(SetsEpoch, Protocol):
    @property
    def epoch(self) -> int: ...


def is_data(target: object) -> bool:
    """Whether it gives batches, and has a position among them."""
    is_iterator = isinstance(target, Iterable) and isinstance(target, Stateful)
    return is_iterator and not isinstance(target, nn.Module | Mapping)


def batches_in(loader: object) -> int:
    """In an epoch, or 0 if that is not known."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return 0
    return operator.length_hint(loader)


def lost_position(name: str, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{cause}, so the run would repeat or drop data; to start the data afresh, call "
        f"resume(path, restart={json.dumps([name])})"
    )


@dataclass(frozen=True)
class OwnLoaderEntry(ObjectEntry):
    target: DataLoader[Any]
    topology: Topology

    def watch(self, *, has_begun: bool) -> None:
        self.target.follow(self.topology)

    def prepare(self, state: Any) -> Restore:
        try:
            self.target.check_state_dict(state)
        except PositionError as cause:
            raise lost_position(self.name, cause) from None
        return super().prepare(state)


def check_loaders(entries: Mapping[str, Entry], ranks: Ranks) -> None:
    """Ranks that divide one dataset among them must agree on its order. All ranks call this."""
    for name, entry in entries.items():
        if isinstance(entry, OwnLoaderEntry):
            orders = ranks.decide(entry.target.shared_order(), set) - {None}
            if len(orders) > 1:
                raise TrainingError(
                    f"the ranks' loaders {name!r} have different orders, so they would repeat and "
                    "drop samples; give every rank the whole dataset and the same seed"
                )


@dataclass(frozen=True)
class LoaderEntry(ObjectEntry):
    @property
    def _loader(self) -> data.DataLoader[Any]:
        return cast("data.DataLoader[Any]", self.target)

    def collect(self) -> Files:
        files, generator = super().collect(), self._loader.generator
        order = {
            "epochs": {n: int(p.epoch) for n, p in self._parts() if isinstance(p, _HasEpoch)},
            "generator": None if generator is None else generator.get_state(),
            "batches": batches_in(self.target),
        }
        return files | state_files(f"{self.stem(self.rank)}/order", order)

    def prepare(self, state: tuple[Any, dict[str, Any]]) -> Restore:
        position, order = state
        epochs, then, now = order.get("epochs", {}), order.get("batches"), batches_in(self.target)
        used = _batches_used(position)
        if used != 0 and then and then != now:
            raise lost_position(self.name, f"it had {then} batches an epoch, and now has {now}")
        for name, part in () if used in (0, then or -1) else self._parts():
            if name not in epochs and (flaw := _flaw(part)):
                raise lost_position(self.name, f"it has a {type(part).__name__}, {flaw}")

        def restore() -> None:
            for name, part in self._parts():
                if name in epochs and isinstance(part, SetsEpoch):
                    part.set_epoch(epochs[name])
                elif isinstance(part, _HasEpoch):  # in format 1, where the program sets it
                    warn(
                        f"{self.name!r} has a {type(part).__name__} whose epoch this checkpoint "
                        "lacks; call set_epoch before resume()"
                    )
            try:
                self._go_to(position)
            except (StopIteration, RuntimeError, AssertionError, KeyError, ValueError) as cause:
                problem = f"it cannot take its saved position ({cause!r})"
                raise lost_position(self.name, problem) from cause
            if order.get("generator") is not None and self._loader.generator is not None:
                self._loader.generator.set_state(order["generator"])

        return restore

    def _state(self) -> Any:
        position = self.target.state_dict()
        if (resumed := _RESUMED.get(self.target)) and _same(position, resumed[1]):
            return resumed[0]
        _RESUMED.pop(self.target, None)
        return position

    def _go_to(self, position: Any) -> None:
        self._load(copy.deepcopy(position))
        if isinstance(position, dict) and position.get("_iterator_finished"):
            for _, part in self._parts():
                if isinstance(part, data.DistributedSampler) and isinstance(part, Stateful):
                    list(part)  # or it takes the last epoch's end for the next one's start
        _RESUMED[self.target] = position, copy.deepcopy(self.target.state_dict())

    def _parts(self) -> Iterator[tuple[str, object]]:
        """Whatever has a say in the order: the dataset, and the samplers from the outermost in."""
        loader = self._loader
        yield "dataset", loader.dataset
        outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for depth, part in enumerate(samplers_in(outermost)):
            yield "sampler" + ".sampler" * depth, part


def _same(first: Any, second: Any) -> bool:
    (plain, tensors), (other, others) = encode(first, "loader"), encode(second, "loader")
    return plain == other and all(torch.equal(tensors[key], others[key]) for key in tensors)


def _batches_used(position: Any) -> int | None:
    """In the epoch that is under way, if this is torchdata's state dict."""
    match position:
        case {"_iterator_finished": True}:
            return 0
        case {"_snapshot": {"_snapshot_step": int(before)}, "_steps_since_snapshot": int(since)}:
            return before + since
        case {"_num_yielded": int(used)}:
            return used
    return None


def _flaw(part: object) -> str | None:
    """Why a sampler or a dataset for which no epoch was saved may not repeat its order."""
    if isinstance(part, _HasEpoch | Stateful):
        return None
    if isinstance(part, SetsEpoch):
        return "whose epoch cannot be read, as it is in no attribute called epoch"
    if isinstance(part, _FORGETFUL):
        return "which forgets its order unless it is given to stepwell.DataLoader"
    return None
