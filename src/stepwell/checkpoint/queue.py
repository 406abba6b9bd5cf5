"""Saves to paths that a host chooses one by one, as Lightning does."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from stepwell.checkpoint.background import Background
from stepwell.checkpoint.discovery import checkpoints_in
from stepwell.checkpoint.hosted import HostedCheckpoints
from stepwell.checkpoint.native import is_native
from stepwell.checkpoint.save import Draft
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.urls import is_url, store_at
from stepwell.errors import CheckpointError, warn
from stepwell.threads import finished, start, uninterrupted


class _OfOneProcess(HostedCheckpoints):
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
            checkpoints = _OfOneProcess(draft.root, state, None, keep=keep, on_signal=False)
            ending.enter_context(checkpoints).adopt(step)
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


def _delete_run(root: Location) -> None:
    is_link = not is_url(root) and Path(str(root)).is_symlink()
    if not is_link and root.is_dir() and not any(map(is_native, checkpoints_in(root))):
        raise CheckpointError(f"{root} holds no checkpoint of stepwell's; check the path")
    for leftover, reason in store_at(root).delete_run().items():
        warn(f"cannot delete {leftover}: {reason}")
