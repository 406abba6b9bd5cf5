"""Reading and collating a batch, in the main process or in a worker."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from stepwell.data.seeding import Seeder, seed_of
from stepwell.errors import TrainingError
from stepwell.stepper.window import IGNORED


@runtime_checkable
class _Named(Protocol):
    _fields: tuple[str, ...]


@runtime_checkable
class _ReadsBatches(Protocol):
    __getitems__: Callable[[list[Any]], Any] | None


class Task(NamedTuple):
    epoch: int
    indices: list[Any]
    keys: Sequence[object]
    """What each sample's random numbers follow from, besides the seed and the epoch."""
    is_empty: bool
    """Whether the rank has no sample. The indices then only show what a batch looks like."""


class Batches(data.Dataset[Any]):
    """Gives the batch for a `Task`. One that drew from an unseeded generator is read again."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], seed: int, *, is_batched: bool
    ) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed
        self._is_batched, self._reading, self._collating = is_batched, Seeder(64), Seeder(1)
        many = dataset.__getitems__ if is_batched and isinstance(dataset, _ReadsBatches) else None
        self._at_once = Seeder(1) if many else None
        self._read = partial(_one_of, many) if many else dataset.__getitem__

    def __getitem__(self, task: Task) -> Any:
        while (samples := self._samples(task)) is None or not (batch := self._batch(task, samples)):
            pass
        if not task.is_empty:
            return batch[0]
        if (empty := _emptied(batch[0])) is batch[0]:
            raise TrainingError(
                "the epoch's last samples are fewer than the ranks, and this rank cannot be given "
                f"an empty {type(empty).__name__}; give drop_last=True, or collate into tensors"
            )
        return empty

    def _samples(self, task: Task) -> Any:
        if self._at_once is None:
            seeds = (seed_of(self.seed, task.epoch, key) for key in task.keys)
            return self._reading.map(self._read, task.indices, seeds)
        found = self._at_once.map(
            self.dataset.__getitems__, [task.indices], self._seeds(task, "read")
        )
        if found and self._at_once.draws and type(found[0]) is list:  # so it can be read one by one
            self._at_once = None
            return None
        return found and found[0]

    def _batch(self, task: Task, samples: Any) -> list[Any] | None:
        given = samples if self._is_batched else samples[0]
        if self.collate is data.default_collate:
            return [self.collate(given)]
        return self._collating.map(self.collate, [given], self._seeds(task, "collate"))

    def _seeds(self, task: Task, use: str) -> list[int]:
        return [seed_of(self.seed, task.epoch, f"{use} {task.keys[0]}")]


def _one_of(read: Callable[[list[Any]], list[Any]], index: object) -> object:
    return read([index])[0]


def _emptied(batch: Any) -> Any:
    """With no rows. transformers' models cannot take that, so theirs keeps its row, unlabelled."""
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **_emptied(dict(vars(batch))))
    if isinstance(batch, Mapping):
        labels = batch.get("labels")
        if "input_ids" in batch and isinstance(labels, Tensor) and labels.dtype == torch.int64:
            keys = batch.keys() & {"labels", "shift_labels"}
            changed = {key: torch.full_like(batch[key], IGNORED) for key in keys}
        else:
            changed = {key: _emptied(value) for key, value in batch.items()}
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        result.update(changed)
        return result
    if isinstance(batch, Tensor | np.ndarray):
        return batch[:0] if batch.ndim else batch[None][:0]
    if not isinstance(batch, list | tuple):
        return batch
    has_rows = len(batch) == 1 and not (isinstance(batch[0], Tensor) and batch[0].shape[:1] == (1,))
    parts = [] if has_rows else [_emptied(part) for part in batch]
    return type(batch)(*parts) if isinstance(batch, _Named) else type(batch)(parts)
