"""`DataLoader`: torch's, divided among the ranks, with a position that fits any number of them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, cast

import torch
from torch.utils import data
from typing_extensions import TypeVar

from stepwell.compat.accelerate import Preparable
from stepwell.data.batches import Batches, Task
from stepwell.data.order import Division, Order, samplers_in
from stepwell.data.seeding import seed_of
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError, TrainingError

Sample = TypeVar("Sample", covariant=True, default=Any)


class PositionError(CheckpointError):
    """A saved position that is none of this loader's."""


class DataLoader(data.DataLoader[Sample], Preparable):
    """Gives each data-parallel rank `batch_size` samples at a time, and each sample once an epoch.

    A loop over it runs to the end of the present epoch. Its position is the epoch and the samples
    that all ranks have used, so a run goes on with other ranks, workers or another batch size.
    The other arguments are those of torch's `DataLoader`.

    Args:
        dataset: Anything with a length and an index. Every rank gives all of it.
        sampler: Gives the order for all ranks together, as does `batch_sampler`.
        seed: With the epoch, it sets the order and each sample's random numbers. Every rank gives
            the same. A `generator` stands for the seed that it was given.
        topology: Whose data-parallel ranks share the data. By default it is that of the
            `Checkpoints` whose state has the loader, and else every rank has a share.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int = 0,
        topology: Topology | None = None,
    ) -> None:
        self._source = sampler if batch_sampler is None else batch_sampler
        self.seed = seed or (0 if generator is None else generator.initial_seed())
        _check(dataset, self._source, self.seed, topology, in_order=in_order)
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self._shuffles, self._has_batch_sampler = bool(shuffle), batch_sampler is not None
        self._stated = topology
        self._followed: Topology | None = None
        self._divided: tuple[int, int] | None = None
        """The rank and the number of ranks that a length or a batch was last worked out for."""
        self._epoch = self._position = 0
        self._goes_on = bool(shuffle) or self._source is not None
        """Whether a loop goes on where the last one was left. For an evaluation it starts over."""
        self._is_placed = False
        """Whether the position was set from outside since the last batch."""
        self._orders: dict[int, Order] = {}
        self._tasks = _Tasks()
        self._reader: Iterable[Any] | None = None
        self._in_process: Batches | None = None
        vars(self)["sampler"] = Share(self)  # torch forbids setting it
        if isinstance(self.batch_sampler, data.BatchSampler) and batch_sampler is None:
            self.batch_sampler.sampler = self.sampler

    @property
    def epoch(self) -> int:
        """How many epochs are complete. One counts as soon as its last batch is handed out."""
        return self._epoch

    @property
    def position(self) -> int:
        """The samples of the present epoch that all ranks have used, or a sampler's batches."""
        return self._position

    def __len__(self) -> int:
        """A rank's batches in a whole epoch. Every rank has as many."""
        items = cast(Sized, self.dataset if self._source is None else self._source)
        return len(self._division().rounds(0, len(items)))

    def batches_left(self) -> int:
        """A rank's batches in the rest of the present epoch."""
        return len(self._division().rounds(self._position, len(self._order(self._epoch))))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not (self._goes_on or self._is_placed):
            self._position = 0
        with self._under_accelerate() as to_device:
            is_moved = True
            while is_moved:
                for batch in self._rest_of_epoch():
                    here = self._epoch, self._position
                    yield batch if to_device is None else to_device(batch)
                    if is_moved := (self._epoch, self._position) != here:
                        self._check_one_loop()
                        break
                else:
                    is_moved = False

    def windows(self, size: int) -> Iterator[list[Any]]:
        """Each update's `size` micro-batches, without end. An epoch's last may have fewer."""
        if not isinstance(size, int) or size < 1:
            raise TrainingError(f"a window of {size!r} batches; make it 1 or more")
        self._goes_on = True
        while True:
            window = []
            for batch in self:
                window.append(batch)
                if len(window) == size or self.end_of_dataloader:
                    yield window
                    window = []

    def set_epoch(self, epoch: int) -> None:
        """Go on to the start of a later epoch. Epochs advance by themselves, and never go back."""
        if epoch > self._epoch:
            self._epoch, self._position, self._is_placed = epoch, 0, True

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self._epoch, "position": self._position}
        if self._position:
            order = self._order(self._epoch)
            state |= {"length": len(order), "seed": self.seed, "order": order.digest}
        return state

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise unless the rest of the saved epoch would be what the saved run had left."""
        if not (isinstance(state, Mapping) and {"epoch", "position"} <= state.keys()):
            raise PositionError("its position was saved by another kind of loader")
        if not state["position"]:
            return
        order = self._order(state["epoch"])
        if (then := state.get("length", len(order))) != len(order):
            raise PositionError(f"its epoch had a length of {then:,}, and now has {len(order):,}")
        if state["position"] > len(order):
            raise PositionError(f"its position is past the end of {len(order):,} samples")
        if state.get("order", order.digest) != order.digest:
            cause = (
                "`shuffle` or the sampler has changed, or the sampler has a generator of its own"
            )
            if state["seed"] != self.seed:
                cause = f"its seed was {state['seed']}, and is now {self.seed}"
            raise PositionError(f"its epoch had another order, as {cause}")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A loop that is under way goes on from there too."""
        DataLoader.check_state_dict(self, state)
        self._move(state["epoch"], state["position"])
        self._is_placed = True

    def follow(self, topology: Topology) -> None:
        """Be the training data of the run on these ranks. `Checkpoints` calls this."""
        earlier, self._followed, self._goes_on = self._divided, topology, True
        if earlier is not None and earlier != (now := self._division()[:2]):
            raise TrainingError(
                f"the loader was divided among {earlier[1]} ranks, but {now[1]} of this run's read "
                "different data; give it topology=, such as stepwell.Topology.of(model)"
            )

    def shared_order(self) -> str | None:
        """A digest of the present epoch's order. None if no other rank has a share of it."""
        return self._order(self._epoch).digest if self._division().ranks > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_orders": {},
            "_tasks": _Tasks(),
            "_reader": None,
            "_in_process": None,
        }

    def _division(self) -> Division:
        topology = self._stated or self._followed or Topology()
        is_divided = any(isinstance(each, Share) for each in samplers_in(self._source))
        self._divided = (0, 1) if is_divided else (topology.data_rank, topology.data_ranks)
        return Division(*self._divided, self.batch_size or 1, self.drop_last)

    def _order(self, epoch: int) -> Order:
        if epoch not in self._orders:
            self._orders, self._tasks.begin = {}, list  # first, so that two are never in memory
            self._orders[epoch] = (
                Order.of(cast(Sized, self.dataset), self.seed, epoch, shuffle=self._shuffles)
                if self._source is None
                else Order.drawn_by(self._source, self.seed, epoch)
            )
        return self._orders[epoch]

    def _move(self, epoch: int, position: int) -> None:
        is_over = position > 0 and position >= len(self._order(epoch))
        self._epoch, self._position = (epoch + 1, 0) if is_over else (epoch, position)

    def _rest_of_epoch(self) -> Iterator[Any]:
        epoch, division = self._epoch, self._division()
        rounds = division.rounds(self._position, len(order := self._order(epoch)))
        if self._goes_on and not (rounds or self._position):
            raise TrainingError(
                f"the loader has no batch, with {len(order):,} samples for {division.ranks} "
                "rank(s); give it more, or turn drop_last off"
            )
        if not rounds:  # drop_last, with larger rounds than the saved run's
            self._move(epoch + 1, 0)
            return
        task_at = partial(_task, epoch, order, division, has_lists=self._has_batch_sampler)
        self._tasks.begin = partial(map, task_at, rounds)
        last = rounds[-1]
        for start, batch in zip(rounds, self._batches(epoch), strict=True):
            is_last = start == last
            vars(self).update(  # torch's check of each attribute would show in the throughput
                end_of_dataloader=is_last,
                _is_placed=False,
                _epoch=epoch + is_last,
                _position=0 if is_last else start + rounds.step,
            )
            yield batch

    def _batches(self, epoch: int) -> Iterator[Any]:
        """torch's loader runs the workers. It draws their seeds, so it gets its own generator."""
        is_batched, known = self.batch_sampler is not None, self._in_process
        if not (self.num_workers or self.pin_memory):
            if known is None or (known.collate, known.seed) != (self.collate_fn, self.seed):
                known = Batches(self.dataset, self.collate_fn, self.seed, is_batched=is_batched)
            self._in_process = known
            return map(known.__getitem__, self._tasks)
        if self._reader is None or not self.persistent_workers:
            batches = Batches(self.dataset, self.collate_fn, self.seed, is_batched=is_batched)
            self._reader = data.DataLoader(
                batches,
                batch_size=None,
                sampler=self._tasks,
                num_workers=self.num_workers,
                collate_fn=_as_it_is,
                pin_memory=self.pin_memory,
                timeout=self.timeout,
                worker_init_fn=partial(_start_worker, self.worker_init_fn),
                multiprocessing_context=self.multiprocessing_context,
                generator=torch.Generator().manual_seed(seed_of(self.seed, epoch, self._divided)),
                prefetch_factor=self.prefetch_factor,
                persistent_workers=self.persistent_workers,
                pin_memory_device=self.pin_memory_device,
            )
            if self.persistent_workers:  # collected within a cycle, they take seconds to end
                weakref.finalize(self, _as_it_is, self._reader)
        return iter(self._reader)

    def _check_one_loop(self) -> None:
        if not self._is_placed:
            raise TrainingError(
                "another loop has taken batches from this loader, which has one position; make a "
                "second loader for that loop"
            )


class Share(data.DistributedSampler[Any]):
    """A rank's indices in the present epoch. Lightning adds no sampler to a loader with this."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        division, order = self._loader._division(), self._loader._order(self._loader.epoch)
        for start in division._replace(drop_last=False).rounds(0, len(order)):
            yield from order.at(division.share(start, len(order)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def set_epoch(self, epoch: int) -> None:
        """A trainer calls this before each pass, and may have left the last one half-way."""
        loader = self._loader
        loader.set_epoch(epoch)
        if not loader._is_placed and loader._followed is None:
            loader._position = 0


class _Tasks:
    """The sampler of torch's loader, which workers that persist keep from epoch to epoch."""

    begin: Callable[[], Iterable[Task]] = list

    def __iter__(self) -> Iterator[Task]:
        return iter(self.begin())


def _task(epoch: int, order: Order, division: Division, start: int, *, has_lists: bool) -> Task:
    own = division.share(start, len(order))
    indices = order.at(places := own or range(start, start + 1))
    if has_lists:
        indices = list(indices[0])[: None if own else 1]
        return Task(epoch, indices, [(places.start, at) for at in range(len(indices))], not own)
    may_repeat = isinstance(order.items, list)  # as a sampler may, and then with new random numbers
    return Task(epoch, indices, places if may_repeat else indices, not own)


def _as_it_is(batch: object) -> object:
    return batch


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    """`get_worker_info()` shows the user's own dataset."""
    info = data.get_worker_info()
    assert info is not None
    object.__setattr__(info, "dataset", cast(Batches, info.dataset).dataset)
    if users is not None:
        users(worker)


def _check(
    dataset: object, source: object, seed: object, topology: object, *, in_order: bool
) -> None:
    if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
        raise TrainingError(
            f"the {type(dataset).__name__} has no length and index; for a stream, use torchdata's "
            "StatefulDataLoader"
        )
    if not isinstance(source, Sized | None):
        raise TrainingError("the sampler has no length; give one that ends with each epoch")
    for each in samplers_in(source):
        if isinstance(each, data.DistributedSampler) and not isinstance(each, Share):
            raise TrainingError(
                "this loader divides the data among the ranks by itself; give shuffle=True in "
                f"place of the {type(each).__name__}"
            )
    if not isinstance(seed, int) or seed < 0:
        raise TrainingError(f"seed={seed!r}; give a whole number from 0 up")
    if not isinstance(topology, Topology | None):
        raise TrainingError(f"topology={topology!r}; give a stepwell.Topology")
    if not in_order:
        raise TrainingError("with in_order=False no position says what was used; leave it out")
