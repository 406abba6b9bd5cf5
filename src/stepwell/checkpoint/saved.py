"""`SavedRun`: what every reader gives, whichever tool wrote the checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from stepwell.checkpoint.entries.base import Entry
from stepwell.checkpoint.format.lazy import Derived, LazyTensor
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.stores.paths import ChangedError, DamagedError, Location
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.distributed.ranks import Ranks
from stepwell.errors import listing
from stepwell.precision.masters import HIDDEN_NAMES, unless_stale, weight_format

T = TypeVar("T")
State = Mapping[str, Any]
HIDDEN = *HIDDEN_NAMES, "master_copy"
"""The keys under which an optimizer's state has the rest of a 16-bit weight."""


class Trained(NamedTuple):
    """An optimizer that trains a module."""

    stepper: State | None
    optimizer: State
    """Cut down to the module's parameters, under the module's names."""


class SavedRun(ABC):
    """Named entries of lazy tensors and plain values, in today's form.

    Where a method takes an `entry`, that is a module's name, and by default the model's.
    """

    kind: str
    has_model = True
    stage: tuple[str, ...] = ()
    """The marks of the `Stage` that saved it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        """Where to read its files."""
        self.path = folder
        """Its place in the run's folder."""

    @property
    def step(self) -> int | None:
        return None

    @property
    def metrics(self) -> Mapping[str, float | None]:
        """The metrics that the checkpoint was saved with."""
        return {}

    @property
    def entries(self) -> Mapping[str, str]:
        """The kind of each entry, if the state had names when it was saved."""
        return {}

    def holds(self) -> list[str]:
        """What can be resumed from it."""
        return ["weights"]

    def why_weights_only(self) -> str | None:
        """Why a run cannot go on from this checkpoint, or None if it can."""
        return f"{self.folder} is a {self.kind} checkpoint, of which only the weights are read"

    def files(self) -> list[Location]:
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    @abstractmethod
    def states_for(
        self, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
    ) -> dict[str, Any]:
        """What each of a live run's entries is to be given on this rank, for those that get any."""

    @abstractmethod
    def weights(self, entry: str | None = None) -> Weights:
        """In the module's own dtypes."""

    def optimizer_states(self) -> Iterator[tuple[str, State]]:
        """Each parameter's name or position, and its state, in every optimizer."""
        return iter(())

    def optimizers(self, entry: str | None = None, *, tensors: bool = True) -> Iterator[Trained]:
        """Without `tensors` only the groups' options count, and fewer files are read."""
        return iter(())

    def parameter_states(self, entry: str | None = None) -> Iterator[tuple[str, State, State]]:
        """The key among the weights, the group and the state of each parameter that has state."""
        weights = self.weights(entry)
        for _, optimizer in self.optimizers(entry):
            for group in optimizer["param_groups"]:
                for name in group["params"]:
                    key, state = weights.aliases.get(name, name), optimizer["state"].get(name)
                    if state and type(state) is dict and key in weights.tensors:
                        yield key, group, state

    def engine_masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        """The fp32 weights that DeepSpeed keeps."""
        return {}

    def masters(self, entry: str | None = None) -> Mapping[str, LazyTensor]:
        """The full-precision values of those weights that have them."""
        masters, weights = dict(self.engine_masters(entry)), self.weights(entry).tensors
        has_narrow = any(t.dtype in (torch.bfloat16, torch.float16) for t in weights.values())
        for key, _, state in self.parameter_states(entry) if has_narrow else ():
            hidden = [state[name] for name in HIDDEN if name in state]
            if hidden and hidden[0].shape == (weight := weights[key]).shape:
                masters[key] = Derived(weight.shape, torch.float32, [weight, hidden[0]], _master)
        return masters

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Together they read every byte."""

    def checks_before_loading(self, rank: int, size: int) -> Sequence[Check]:
        """A rank's share of the checks that loading does not make by itself."""
        return self.checks()[rank::size]

    def checks_of_weights(self) -> Sequence[Check]:
        """For a caller that may read no more than the weights, and needs no other file."""
        return self.checks()

    def deferring_errors(self) -> AbstractContextManager[None]:
        """In this block, a reader that can do so raises a failed read's error only at the end."""
        return nullcontext()

    def check_placeholders(self) -> None:
        check_placeholders(self.weights().tensors, self.folder)


def read_on_each(ranks: Ranks, read: Callable[[], T]) -> T:
    """`ranks.each`, but all raise the same kind of error, so all go on to the same checkpoint."""
    if ranks.size == 1:
        return read()
    results: list[T] = []

    def outcome() -> Exception | None:
        try:
            results.append(read())
        except (ChangedError, DamagedError) as error:
            return type(error)(str(error))
        return None

    if (error := ranks.decide(ranks.each(outcome), partial(min, key=_urgency))) is not None:
        raise error
    return results[0]


def check_placeholders(tensors: Mapping[str, LazyTensor], where: Location) -> None:
    """Refuse ZeRO-3's empty placeholders. A few empty buffers are allowed, as models have them."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    if 2 * len(empty) > len(tensors) or any(name.endswith(("weight", "bias")) for name in empty):
        raise DamagedError(
            f"{where} has zero-sized placeholders for {listing(empty)}, as a ZeRO-3 model does "
            "that was saved without gathering; export from the engine's own shards"
        )


def _urgency(error: Exception | None) -> tuple[bool, bool]:
    return error is None, not isinstance(error, ChangedError)


def _master(weights: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    """As the optimizer would load it: a stale master yields to its weight."""
    if rest.is_floating_point():
        return unless_stale(rest, weights)
    return weight_format(weights.dtype, 16 + 8 * rest.element_size()).load([weights, rest])
