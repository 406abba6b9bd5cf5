"""A checkpoint on disk, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwell.checkpoint.format.lazy_tensor import LazyTensor
from stepwell.checkpoint.format.manifest import DamagedError
from stepwell.checkpoint.ranks import ALONE, Ranks
from stepwell.checkpoint.stores.paths import Location
from stepwell.errors import listing

Check = Callable[[], object]
"""Reads one file, and raises `DamagedError` if it is not whole."""


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, LazyTensor]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names under which the module knows a tensor that is stored under another."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    frozen: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints of the tensors that were left out."""


class Reader(ABC):
    kind: str

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @property
    def step(self) -> int | None:
        return None

    @abstractmethod
    def weights(self) -> Weights:
        """The model's, in its own dtypes."""

    def masters(self) -> Mapping[str, LazyTensor]:
        """The full-precision values of those weights that have them."""
        return {}

    def moments(self) -> Iterator[tuple[str, LazyTensor]]:
        """Every tensor of the optimizer's state."""
        return iter(())

    @abstractmethod
    def checks(self) -> Sequence[Check]: ...

    def holds(self) -> list[str]:
        """What can be resumed from it."""
        return ["weights"]

    def why_weights_only(self) -> str | None:
        return f"{self.folder} is a {self.kind} checkpoint, of which only the weights are read"

    def files(self) -> list[Location]:
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def damage(self, ranks: Ranks = ALONE) -> list[str]:
        """A sentence for each file that is not whole. The ranks share the reading."""

        def share() -> list[str]:
            try:
                checks = self.checks()[ranks.rank :: ranks.size]
            except DamagedError as damage:
                return [str(damage)]
            return [problem for check in checks if (problem := _problem(check))]

        return list(dict.fromkeys(each for found in ranks.each(share) for each in found))

    def check_placeholders(self) -> None:
        check_placeholders(self.weights().tensors, self.folder)


def check_placeholders(tensors: Mapping[str, LazyTensor], where: Location) -> None:
    """An empty buffer here and there is a model's own affair."""
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    if 2 * len(empty) > len(tensors) or any(name.endswith(("weight", "bias")) for name in empty):
        raise DamagedError(
            f"{where} has zero-sized placeholders for {listing(empty)}, as a ZeRO-3 model does "
            "that was saved without gathering; export from the engine's own shards"
        )


def _problem(check: Check) -> str | None:
    try:
        check()
    except DamagedError as damage:
        return str(damage)
    return None
