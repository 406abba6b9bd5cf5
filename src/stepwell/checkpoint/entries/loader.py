"""A data loader with a state dict, and what that state dict leaves out.

torchdata saves a position, but not the epoch that seeds a distributed sampler's order, nor the
generator that the loader was given. Those go into a second file.
"""

import copy
import operator
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch.utils import data

from stepwell.checkpoint.entries.base import Restore, Stateful, state_files
from stepwell.checkpoint.entries.object import ObjectEntry
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.format.values import encode
from stepwell.errors import CheckpointError, warn

_FORGETFUL = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
"""They draw an epoch's order as it begins, and keep nothing from which to draw it again."""

_RESUMED: "weakref.WeakKeyDictionary[object, tuple[Any, Any]]" = weakref.WeakKeyDictionary()
"""The position that a loader was given, and the one that it then reported. They differ if its
sampler or dataset applies a position only at the first batch, and reports the start until then."""


@runtime_checkable
class _SetsEpoch(Protocol):
    def set_epoch(self, epoch: int, /) -> Any: ...


@runtime_checkable
class _HasEpoch(_SetsEpoch, Protocol):
    @property
    def epoch(self) -> int: ...


@runtime_checkable
class _HasSampler(Protocol):
    sampler: object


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
            "batches": self._batches(),
        }
        return files | state_files(f"{self.stem(self.rank)}/order", order)

    def prepare(self, state: tuple[Any, dict[str, Any]]) -> Restore:
        position, order = state
        epochs, then, now = order.get("epochs", {}), order.get("batches"), self._batches()
        resized = f"had {then} batches an epoch, and now has {now}" if then and then != now else ""

        def restore() -> None:
            for name, part in self._parts():
                if name in epochs and isinstance(part, _SetsEpoch):
                    part.set_epoch(epochs[name])
                elif flaw := _flaw(part):
                    self._warn(f"has a {type(part).__name__}, {flaw}")
            try:
                self._go_to(position)
            except (StopIteration, RuntimeError) as cause:
                if not isinstance(cause.__cause__ or cause, StopIteration):
                    raise
                raise CheckpointError(
                    f"the loader {resized or 'has shrunk'}, so its saved position is past the end; "
                    "to start the data afresh, add it to the state only after resume()"
                ) from cause
            if resized:
                self._warn(resized)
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
        part: object = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        yield (name := "sampler"), part
        while isinstance(part, _HasSampler):
            yield (name := f"{name}.sampler"), (part := part.sampler)

    def _batches(self) -> int:
        """In an epoch, or 0 if that is not known."""
        is_stream = isinstance(self._loader.dataset, data.IterableDataset)
        return 0 if is_stream else operator.length_hint(self._loader)

    def _warn(self, cause: str) -> None:
        warn(f"{self.name!r} may resume on other batches: it {cause}")


def _same(first: Any, second: Any) -> bool:
    (plain, tensors), (other, others) = encode(first, "loader"), encode(second, "loader")
    return plain == other and all(torch.equal(tensors[key], others[key]) for key in tensors)


def _flaw(part: object) -> str | None:
    """Why a sampler or a dataset for which no epoch was saved may not repeat its order."""
    if isinstance(part, _HasEpoch):
        return "whose epoch this checkpoint lacks; call set_epoch before resume()"
    if isinstance(part, Stateful):
        return None
    if isinstance(part, _SetsEpoch):
        return "whose epoch cannot be read; have set_epoch keep it in an attribute called epoch"
    if isinstance(part, _FORGETFUL):
        return "which forgets its order; use shuffle=True, or a sampler with a state dict"
    return None
