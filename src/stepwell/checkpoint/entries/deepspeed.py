"""A DeepSpeed engine's own shards, within our commit. They are the only pickles that we write."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from stepwell.checkpoint.entries.base import Restore
from stepwell.checkpoint.format.pickles import load_archive
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.native import NativeReader
from stepwell.checkpoint.stores.base import Staging
from stepwell.checkpoint.stores.manifest import FileRecord
from stepwell.checkpoint.stores.paths import Location, matching, streamed
from stepwell.compat import zero
from stepwell.errors import CheckpointError
from stepwell.runtime.resume import Rules, resumed_options


@dataclass(frozen=True)
class ZeroEntry:
    kind: ClassVar[str] = "zero"
    per_rank: ClassVar[bool] = False
    engine: Any
    rank: int
    ranks: int

    def files(self) -> Files:
        return {}

    def write(self, staging: Staging, step: int) -> dict[str, FileRecord]:
        """Every rank calls this. It gives the files that this rank wrote."""
        written: list[Path] = []
        errors: list[Exception] = []

        def save(state_dict: object, path: str) -> None:
            try:
                torch.save(state_dict, path)
            except (OSError, RuntimeError) as error:  # the other ranks wait at the engine's barrier
                errors.append(error)
            written.append(Path(path))

        with staging.local_folder() as folder, zero.saving_through(self.engine, save):
            with suppress(OSError):  # `save` reports it, and goes on to the barrier
                (folder / f"global_step{step}").mkdir(exist_ok=True)
            self.engine.save_checkpoint(str(folder), f"global_step{step}", save_latest=False)
            if errors:
                raise OSError(str(errors[0])) from errors[0]
            names = [path.relative_to(folder).as_posix() for path in written]
            records = {name: staging.adopt(folder, name) for name in names}
        if not self.rank:  # DeepSpeed's own tools look for this
            records["latest"] = staging.write("latest", [b"global_step%d" % step])
        return records

    def prepare(self, saved: NativeReader) -> Restore:
        if saved.manifest.ranks != self.ranks:
            raise CheckpointError(
                f"ZeRO's shards are for {saved.manifest.ranks} ranks, not {self.ranks}; use as "
                "many, or start a new run from these weights with weights_only=True"
            )
        tag = f"global_step{saved.step}"
        shards = matching(saved.folder / tag, "*.pt")
        # The engine unpickles without limits, so each file passes our allow-list first.
        if isinstance(saved.path, Path):
            folder, scratch = saved.path / saved.manifest.folder, None
            checked = shards[self.rank :: self.ranks]
        else:
            scratch = tempfile.TemporaryDirectory(prefix="stepwell-")
            checked = self._download(shards, (folder := Path(scratch.name)) / tag)
        for path in checked:
            load_archive(path)

        def restore() -> None:
            optimizer = self.engine.basic_optimizer
            built = list(map(dict, optimizer.param_groups))
            with scratch or saved.unchanged():
                self.engine.load_checkpoint(str(folder), tag)
            for group, own in zip(optimizer.param_groups, built, strict=True):
                group.update(resumed_options(group, own, Rules())[0])

        return restore

    def _download(self, shards: list[Location], folder: Path) -> list[Location]:
        """The engine wants to see the other ranks' optimizer shards, but does not read them."""
        folder.mkdir()
        copies: list[Location] = []
        for shard in shards:
            owner = re.search(r"zero_pp_rank_(\d+)_.*optim_states", shard.name)
            with (folder / shard.name).open("wb") as copy:
                if owner is None or int(owner[1]) == self.rank:
                    copy.writelines(streamed(shard))
                    copies.append(folder / shard.name)
        return copies
