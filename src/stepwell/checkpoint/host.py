"""What a trainer's integration needs of checkpoints. Integrations import nothing else of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from stepwell.checkpoint.background import Background
from stepwell.checkpoint.discovery import candidates, checkpoints_in, find_checkpoint
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.object import Generators
from stepwell.checkpoint.entries.state import bare, topology_of
from stepwell.checkpoint.export.model import read_model, with_ema
from stepwell.checkpoint.foreign import lightning
from stepwell.checkpoint.foreign.trainer import logged_at
from stepwell.checkpoint.format.text import load_json
from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.hosted import CheckpointOptions, HostedCheckpoints, checked_options
from stepwell.checkpoint.hub import check_private
from stepwell.checkpoint.manager import Checkpoints
from stepwell.checkpoint.native import NativeRun, is_native
from stepwell.checkpoint.policy import IS_BEST, Best
from stepwell.checkpoint.save import Draft
from stepwell.checkpoint.saved import SavedRun
from stepwell.checkpoint.stores.paths import DamagedError, Location, matching, name_within
from stepwell.checkpoint.stores.reading import streamed, untrusted
from stepwell.checkpoint.stores.urls import Address, is_in_run, locate, scheme_of, store_at
from stepwell.errors import CheckpointError, warn
from stepwell.logs import history
from stepwell.threads import finished, start, uninterrupted

__all__ = [
    "IS_BEST",
    "LIGHTNING_AVERAGES",
    "LIGHTNING_ENTRY",
    "LIGHTNING_NAMES",
    "Address",
    "BesideCheckpoints",
    "Best",
    "CheckpointOptions",
    "Checkpoints",
    "DamagedError",
    "Generators",
    "HostedCheckpoints",
    "Location",
    "NativeRun",
    "SaveQueue",
    "SavedRun",
    "averages_in",
    "bare",
    "candidates",
    "check_private",
    "checked_options",
    "checkpoints_in",
    "download",
    "find_checkpoint",
    "is_in_run",
    "is_native",
    "is_storable",
    "is_url",
    "lightning_weights_key",
    "locate",
    "logged_at",
    "matching",
    "save_step",
    "scheme_of",
    "untrusted",
    "upload",
    "watch_frozen",
]
LIGHTNING_ENTRY, LIGHTNING_NAMES = lightning.ENTRY, lightning.NAMES
LIGHTNING_AVERAGES, lightning_weights_key = lightning.AVERAGES, lightning.weights_key


class BesideCheckpoints(HostedCheckpoints):
    """For a host that also saves to paths of its own, and loads every checkpoint by itself.

    Args:
        alone: The run is this one process, even if there is a process group.
        claims: Lock the folder from the start. Without that, only a save makes the folder.
    """

    def __init__(self, *given: Any, alone: bool, claims: bool, **options: Any) -> None:
        self._ALONE, self._claims = alone, claims
        super().__init__(*given, **options)

    @property
    def is_ending(self) -> bool:
        """Whether the run has had SIGTERM."""
        return self._loop.is_ending()

    def begin_at(self, step: int, *, goes_on: bool) -> None:
        """With `goes_on`, the folder's checkpoints are this run's, as is their log up to `step`."""
        if goes_on:
            found = self._ranks.first(lambda: self._writer.store.survey().committed)
            self._writer.adopt(found)
            self._step = max((each for each in found if each <= step), default=None)
            self._overwrite = False
            self._journal.go_on_from(step)
            self._history.restore(self._ranks.first(self._saved_log))
        self._policy.restart(step)
        if self._overwrite and self._ranks.first(self.root.exists):
            self._clear_once()
        self._claimed = not self._claims
        self._begin()
        self._loop.begin()

    def _saved_log(self) -> object:
        if self._step is None:
            return None
        try:
            file = NativeRun.at(self._path(self._step)).file(history.NAME)
            return load_json(file, is_state=True).get("log_history")
        except DamagedError as damage:
            warn(f"{damage}, so the log history starts afresh")
            return None


class _OfOneProcess(Checkpoints):
    _ALONE = True
    after: Future[None] | None = None
    """The job that has to succeed before this one commits."""

    def _commit_and_prune(self, draft: Draft, scores: Mapping[int, float | None]) -> None:
        if self.after is not None:
            finished(self.after).result()
        super()._commit_and_prune(draft, scores)


class SaveQueue:
    """One process's saves and deletions, in order, for a host that takes any folder for whole.

    So a new folder appears only with its checkpoint in it, in place of any file or link of that
    name. After a background job has failed, those behind it do nothing.
    """

    def __init__(self) -> None:
        self._last: Future[None] | None = None
        self._step, self._roots, self._doomed = 0, list[Location](), list[Location]()
        """What the jobs under way save, and what they delete."""
        self._copies = defaultdict[int, Background](Background)
        """One for each of a step's saves, so that their memory is reused."""

    def save(
        self, root: Location, state: Mapping[str, object], step: int, *, keep: int, background: bool
    ) -> None:
        if not background or step != self._step or root in (*self._roots, *self._doomed):
            self.wait()
        with ExitStack() as ending:
            draft = ending.enter_context(store_at(root).staged(replace=True))
            checkpoints = _OfOneProcess(draft.root, state, keep=keep, on_signal=False)
            ending.enter_context(checkpoints)._go_on_from(step)
            if background:
                checkpoints._background = self._copies[len(self._roots)]
                checkpoints.after = self._last
            checkpoints.save(step)
            if background:
                with uninterrupted():
                    self._last = start(ending.pop_all().close)
                    self._step, self._roots = step, [*self._roots, root]

    def delete(self, root: Location) -> None:
        """Delete a folder of stepwell's checkpoints, or a file or a link that has its name."""
        if (before := self._last) is None:
            return _delete_run(root)

        def delete_after() -> None:
            finished(before).result()
            _delete_run(root)

        with uninterrupted():
            self._last, self._doomed = start(delete_after), [*self._doomed, root]

    def settle(self) -> None:
        if self._last is not None:
            finished(self._last)

    def wait(self) -> None:
        """`settle`, and raise the error of a job that has failed."""
        self.settle()
        job, self._last, self._roots, self._doomed = self._last, None, [], []
        if job is not None:
            job.result()

    def release(self) -> None:
        """`wait`, and free the copies' memory."""
        self._copies.clear()
        self.wait()


def is_url(address: Address) -> bool:
    """Whether it is in a bucket."""
    return scheme_of(address) not in (None, "file")


def is_storable(value: object) -> bool:
    try:
        encode(value, "")
    except CheckpointError:
        return False
    return True


def watch_frozen(modules: Mapping[str, Any]) -> None:
    """A save leaves out a frozen tensor only if it is as it was now, before the first step."""
    for name, module in modules.items():
        ModuleEntry(name, module, topology=topology_of(modules)).watch(has_begun=False)


def save_step(root: Address, state: Mapping[str, object], step: int, **options: Any) -> None:
    """Save as the run that the checkpoints in `root` belong to, for a host that resumes by itself.

    Args:
        options: Those of `Checkpoints`.
    """
    with Checkpoints(root, state, **options) as checkpoints:
        checkpoints._go_on_from(step)
        checkpoints.save(step)


def averages_in(path: Location) -> dict[str, Tensor]:
    """A checkpoint's weights by name, with its optimizer's averages for the trained ones."""
    saved = find_checkpoint(path, "weights")
    assert saved is not None
    with untrusted(saved.path, CheckpointError):
        tensors, aliases = with_ema(read_model(saved, None)).tensors, saved.weights().aliases
        averages = {name: tensor.read() for name, tensor in tensors.items()}
        return averages | {name: averages[first] for name, first in aliases.items()}


def _delete_run(root: Location) -> None:
    is_link = not is_url(root) and Path(str(root)).is_symlink()
    if not is_link and root.is_dir() and not any(map(is_native, checkpoints_in(root))):
        raise CheckpointError(f"{root} holds no checkpoint of stepwell's; check the path")
    for leftover, reason in store_at(root).delete_run().items():
        warn(f"cannot delete {leftover}: {reason}")


def download(saved: SavedRun, to: Path, files: Iterable[Location] | None = None) -> Path:
    """A local folder with the checkpoint's `files`, or all of them: its own, or else `to`."""
    if not is_url(saved.path):
        return Path(str(saved.path))
    for file in saved.files() if files is None else files:
        target = to / name_within(file, saved.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            copy.writelines(streamed(file))
    return to


def upload(folder: Path, to: Location) -> None:
    """Copy all the files under `folder`. Configs go last, as readers start there."""
    store, files = store_at(to), (path for path in folder.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: path.name.endswith("config.json")):
        store.write("", name_within(path, folder), streamed(path), path.stat().st_size)
