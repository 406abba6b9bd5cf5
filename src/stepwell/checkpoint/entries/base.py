"""`Entry`: how one kind of object is saved and loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from stepwell.checkpoint.format.tensors import Files, check_storable
from stepwell.checkpoint.format.text import dump_json
from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.stores.paths import ChangedError, DamagedError, Location
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.errors import CheckpointError, OptimizerError

Restore = Callable[[], object]


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


@dataclass(frozen=True)
class Entry(ABC):
    kind: ClassVar[str]
    per_rank: ClassVar[bool] = False
    """Whether each rank writes its own. If not, all give the same files, and share the writing."""
    is_users_code: ClassVar[bool] = False
    """Whether loading runs the user's own code, whose errors are then passed on as they are."""

    name: str
    target: Any

    def stem(self, rank: int) -> str:
        """The path of the state's two files, without their endings."""
        return f"state/{self.name}"

    def watch(self, *, has_begun: bool) -> None:  # noqa: B027 (most have nothing to note)
        """Note whatever a later save or resume has to compare with, before training changes it."""

    @abstractmethod
    def collect(self) -> Files:
        """What to write. The tensors are the live ones, not copies."""

    @abstractmethod
    def prepare(self, state: Any) -> Restore:
        """Check what a `SavedRun` has for the entry, changing nothing. The result loads it."""


def state_files(stem: str, state: object) -> Files:
    """`stem`.json, and `stem`.safetensors if there are tensors."""
    data, tensors = encode(state, name := Path(stem).name)
    check_storable(tensors, name)
    files: Files = {f"{stem}.json": dump_json(data, repr(name), is_state=True)}
    return files | {f"{stem}.safetensors": tensors} if tensors else files


@contextmanager
def resuming(folder: Location, entry: Entry, *, is_users_code: bool = False) -> Iterator[None]:
    """Name the entry and the checkpoint in the block's error."""
    try:
        with nullcontext() if is_users_code else untrusted("its saved state", CheckpointError):
            yield
    except (DamagedError, ChangedError):
        raise  # the caller tries another checkpoint
    except (CheckpointError, OptimizerError, OSError) as cause:
        raise CheckpointError(f"cannot resume {entry.name!r} from {folder}: {cause}") from cause
