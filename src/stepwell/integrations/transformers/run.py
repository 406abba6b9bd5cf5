"""What one call of `train` works with, and which checkpoint it goes on from."""

import json
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepwell.checkpoint.host import (
    HostedCheckpoints,
    Location,
    NativeRun,
    SavedRun,
    download,
    find_checkpoint,
    is_in_run,
    is_url,
)
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError
from stepwell.integrations.transformers.position import Position
from stepwell.logs import history

ORIGIN = "resume_from_checkpoint"
"""The key among the saved arguments for the other run's checkpoint that this run began from."""


@dataclass
class Run:
    root: Location
    options: dict[str, Any]
    """The user's, for `checkpoints`."""
    ranks: Ranks
    scratch: Path
    closing: ExitStack
    source: Location | bool
    """A checkpoint or a run's folder to resume from; True for the newest in `root`, if any."""
    restart: Collection[str]
    saved: SavedRun | None = None
    origin: str | None = None
    is_verified: bool = True
    """False while some of the files of `saved` have not been compared with their hashes."""
    checkpoints: HostedCheckpoints | None = None
    """Made once the Trainer has wrapped the model and made the optimizer."""
    entries: dict[str, Any] = field(default_factory=dict)
    """The state of `checkpoints`."""
    position: Position = field(default_factory=Position)
    step: int = 0
    """The latest that the loop has finished."""

    def find(self, *, verify: bool, whole: bool) -> str | None:
        """Choose `saved`, and give a local folder from which the Trainer can read its progress.

        Without `verify`, a bucket's large files are left to be checked as they are loaded. Unless
        the `whole` checkpoint is wanted, the folder has only the JSON files at its top.
        """
        if self.source is False or (saved := self._choose(verify=verify)) is None:
            return None
        self.saved, self.is_verified = saved, verify or not is_url(saved.path)
        return str(download(saved, self.scratch, None if whole else saved.folder.glob("*.json")))

    def _choose(self, *, verify: bool) -> SavedRun | None:
        """A job that branched from another run goes on from its own checkpoint once it has one."""

        def newest(place: Location, *, is_root: bool) -> SavedRun | None:
            return find_checkpoint(
                place, "copy" if verify else "resume", self.ranks, is_root=is_root
            )

        source = self.root if isinstance(self.source, bool) else self.source
        if source.resolve() == self.root.resolve() or is_in_run(source, self.root):
            saved = newest(source, is_root=self.source is True)
            self.origin = None if saved is None else _origin_of(saved)
            return saved
        self.origin = str(source.resolve())
        if (own := newest(self.root, is_root=True)) is None:
            return newest(source, is_root=False)
        if _origin_of(own) != self.origin:
            raise CheckpointError(
                f"{self.root} holds {own.path.name} of a run that did not begin from {source}; "
                "pass resume_from_checkpoint=True to go on with that run, or use another folder"
            )
        return own


def _origin_of(saved: SavedRun) -> str | None:
    if not (isinstance(saved, NativeRun) and (path := saved.folder / history.ARGUMENTS).is_file()):
        return None
    origin = json.loads(path.read_bytes()).get(ORIGIN)
    return origin if isinstance(origin, str) else None
