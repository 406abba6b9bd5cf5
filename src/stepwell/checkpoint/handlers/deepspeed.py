"""A DeepSpeed engine's own shards, within our commit. They are the only pickles that we write."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from stepwell.checkpoint.format.pickles import load_archive
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.handlers.base import Restore
from stepwell.checkpoint.readers.native import NativeReader
from stepwell.checkpoint.stores.paths import matching
from stepwell.distributed.shards import rank, world_size
from stepwell.errors import CheckpointError


@dataclass(frozen=True)
class ZeroEntry:
    kind: ClassVar[str] = "zero"
    per_rank: ClassVar[bool] = False
    engine: Any

    def files(self) -> Files:
        return {}

    def write(self, draft: Path, step: int) -> list[str]:
        """Every rank calls this. It gives the files that this one wrote, not yet flushed."""
        written: list[str] = []
        errors: list[Exception] = []

        def save(state_dict: object, path: str) -> None:
            try:
                torch.save(state_dict, path)
            except (OSError, RuntimeError) as error:  # the other ranks wait at the engine's barrier
                errors.append(error)
            written.append(Path(path).relative_to(draft).as_posix())

        with (
            _replaced(self.engine.checkpoint_engine, "save", save),
            _replaced(self.engine, "_copy_recovery_script", lambda folder: None),
        ):
            self.engine.save_checkpoint(str(draft), f"global_step{step}", save_latest=False)
        if errors:
            raise OSError(str(errors[0])) from errors[0]
        return written

    def prepare(self, saved: NativeReader) -> Restore:
        if saved.manifest.ranks != world_size():
            raise CheckpointError(
                f"ZeRO's shards are for {saved.manifest.ranks} ranks, not {world_size()}; use as "
                "many, or start a new run from these weights with weights_only=True"
            )
        tag = f"global_step{saved.step}"
        # The engine unpickles without limits, so each file passes our allow-list first.
        for path in matching(saved.folder / tag, "*.pt")[rank() :: world_size()]:
            load_archive(path)

        def restore() -> None:
            self.engine.load_checkpoint(str(saved.folder), tag)

        return restore


@contextmanager
def _replaced(owner: Any, name: str, function: Any) -> Iterator[None]:
    setattr(owner, name, function)
    try:
        yield
    finally:
        delattr(owner, name)
