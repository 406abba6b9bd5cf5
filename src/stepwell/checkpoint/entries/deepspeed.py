"""A DeepSpeed engine's own shards, within our commit. They are the only pickles that we write."""

import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from stepwell.checkpoint.entries.base import Entry, Restore
from stepwell.checkpoint.format.pickles import load_archive
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.stores.base import Store
from stepwell.checkpoint.stores.manifest import Records
from stepwell.checkpoint.stores.paths import StorePath, matching
from stepwell.checkpoint.stores.snapshot import Snapshot
from stepwell.compat import zero
from stepwell.errors import CheckpointError
from stepwell.runtime.resume import Rules, resumed_options

_CLASSES = re.compile(r"deepspeed\.[\w.]+\.(\w*LossScale\w*|\w+Enum|fragment_address)")
"""All that the engine may build as it unpickles its shards."""


class EngineFiles(NamedTuple):
    snapshot: Snapshot
    tag: str


@dataclass(frozen=True)
class ZeroEntry(Entry):
    kind: ClassVar[str] = "zero"

    rank: int
    ranks: int

    def collect(self) -> Files:
        return {}

    def write(self, store: Store, key: str, step: int) -> Records:
        """Every rank calls this. It gives the files that this rank wrote."""
        written: list[Path] = []
        errors: list[Exception] = []

        def save(state_dict: object, path: str) -> None:
            try:
                torch.save(state_dict, path)
            except (OSError, RuntimeError) as error:  # the other ranks wait at the engine's barrier
                errors.append(error)
            written.append(Path(path))

        with store.local_folder(key) as folder, zero.saving_through(self.target, save):
            with suppress(OSError):  # `save` reports it, and goes on to the barrier
                (folder / f"global_step{step}").mkdir(exist_ok=True)
            self.target.save_checkpoint(str(folder), f"global_step{step}", save_latest=False)
            if errors:
                raise OSError(str(errors[0])) from errors[0]
            names = [path.relative_to(folder).as_posix() for path in written]
            records = {name: store.adopt(key, name, folder) for name in names}
        if not self.rank:  # DeepSpeed's own tools look for this
            records["latest"] = store.write(key, "latest", [b"global_step%d" % step])
        return records

    def prepare(self, state: EngineFiles) -> Restore:
        (snapshot, tag), stack = state, ExitStack()
        if snapshot.manifest.ranks != self.ranks:
            raise CheckpointError(
                f"ZeRO's shards are for {snapshot.manifest.ranks} ranks, not {self.ranks}; use as "
                "many, or start a new run from these weights with weights_only=True"
            )
        # The engine wants to see the other ranks' optimizer shards, but does not read them.
        shards = [f"{tag}/{each.name}" for each in matching(StorePath(snapshot, tag), "*.pt")]
        own = list(filter(self._reads, shards))
        folder = stack.enter_context(snapshot.on_disk(own, shards))
        for name in own:  # the engine unpickles without limits, so each passes our allow-list first
            load_archive(folder / name, allowed=_CLASSES)

        def restore() -> None:
            optimizer = self.target.basic_optimizer
            built = list(map(dict, optimizer.param_groups))
            with stack:
                self.target.load_checkpoint(str(folder), tag)
            for group, options in zip(optimizer.param_groups, built, strict=True):
                group.update(resumed_options(group, options, Rules())[0])

        return restore

    def _reads(self, name: str) -> bool:
        owner = re.search(r"zero_pp_rank_(\d+)_.*optim_states", name)
        return owner is None or int(owner[1]) % self.ranks == self.rank
