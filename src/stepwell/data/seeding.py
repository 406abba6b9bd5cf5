"""Seeding the global generators for a dataset's code, unnoticed by the training's."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from stepwell.compat.generators import Undo, watch_numpy, watch_python

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class _Generator:
    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seed: Callable[[int], object]
    watch: Callable[[], Undo]
    """This is done for each batch, so it has to be faster than comparing two states."""


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _watch_torch() -> Undo:
    state = torch.default_generator.get_state()

    def undo() -> bool:
        now = torch.default_generator.get_state()
        if has_moved := _bytes_of(now) != _bytes_of(state):  # torch.equal takes twice as long
            torch.default_generator.set_state(state)
        return has_moved

    return undo


_GENERATORS = (
    _Generator(random.getstate, random.setstate, random.seed, watch_python),
    _Generator(
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
        lambda seed: np.random.seed(seed >> 32),  # from the low half it would draw torch's numbers
        watch_numpy,
    ),
    _Generator(
        torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed, _watch_torch
    ),
)


def seed_of(seed: int, epoch: int, key: object) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed} {epoch} {key}".encode())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _kept(_GENERATORS):
        for each in _GENERATORS:
            each.seed(seed)
        yield


class Seeder:
    """Calls one function so that its random numbers follow from a seed for each call.

    Seeding the generators can cost more than reading a sample. So after a trial, only those that
    the function has drawn from are seeded, and the others are watched.
    """

    def __init__(self, trial: int) -> None:
        self._trial, self._drawn_from = trial, set[_Generator]()

    @property
    def draws(self) -> bool:
        return bool(self._drawn_from)

    def map(
        self, function: Callable[[T], U], items: Sequence[T], seeds: Iterable[int]
    ) -> list[U] | None:
        """None if it drew from a generator that was not seeded. The next call seeds that too."""
        if self._trial > 0:
            self._trial -= len(items)
            with _kept(_GENERATORS):
                return [self._try(function, *each) for each in zip(items, seeds, strict=True)]
        watched = [(each, each.watch()) for each in _GENERATORS if each not in self._drawn_from]
        if self._drawn_from:
            with _kept(self._drawn_from):
                results = []
                for item, seed in zip(items, seeds, strict=True):
                    for each in self._drawn_from:
                        each.seed(seed)
                    results.append(function(item))
        else:
            results = [function(item) for item in items]
        return None if self._note(watched) else results

    def _try(self, function: Callable[[T], U], item: T, seed: int) -> U:
        for each in _GENERATORS:
            each.seed(seed)
        watched = [(each, each.watch()) for each in _GENERATORS]
        result = function(item)
        self._note(watched)
        return result

    def _note(self, watched: Iterable[tuple[_Generator, Undo]]) -> bool:
        drawn_from = {each for each, undo in watched if undo()}
        self._drawn_from |= drawn_from
        return bool(drawn_from)


@contextmanager
def _kept(generators: Iterable[_Generator]) -> Iterator[None]:
    states = [(each, each.state()) for each in generators]
    try:
        yield
    finally:
        for each, state in states:
            each.restore(state)
