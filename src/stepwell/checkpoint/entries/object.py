"""Any object with a state dict. Each rank saves its own."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from stepwell.checkpoint.entries.base import Restore, Stateful, state_files
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.native import NativeReader
from stepwell.distributed.shards import is_dtensor
from stepwell.errors import CheckpointError


@dataclass(frozen=True)
class ObjectEntry:
    """Saved by each rank. If a 2-rank run is resumed on 3 ranks, the third gets rank 0's copy."""

    kind: ClassVar[str] = "object"
    per_rank: ClassVar[bool] = True
    stem: str
    target: Stateful
    rank: int

    def files(self) -> Files:
        files = state_files(self._stem(self.rank), self._state())
        tensors = (t for each in files.values() if isinstance(each, dict) for t in each.values())
        if any(map(is_dtensor, tensors)):
            raise CheckpointError(
                f"cannot save {Path(self.stem).name!r}, which holds DTensors: only a module or an "
                "optimizer can be sharded; keep them as a module's buffers"
            )
        return files

    def prepare(self, saved: NativeReader) -> Restore:
        return partial(self._load, saved.state(self._stem(self.rank % saved.manifest.ranks)))

    def _state(self) -> Any:
        return self.target.state_dict()

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        # A loader that applies its state lazily draws a seed from torch's generator when it
        # does. Asking for its state makes that happen now, before the generators are restored.
        self.target.state_dict()

    def _stem(self, rank: int) -> str:
        return f"ranks/{rank}/{self.stem}" if rank else self.stem
