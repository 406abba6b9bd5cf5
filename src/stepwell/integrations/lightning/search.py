"""Which checkpoint a `ckpt_path` stands for.

Lightning looks for files, by their times and names. So it misses a folder in a bucket, and the
run's own folder, and it takes a save that was killed for a checkpoint.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell.checkpoint.host import (
    LIGHTNING_ENTRY,
    Address,
    Location,
    NativeRun,
    candidates,
    checkpoints_in,
    is_native,
    is_url,
    locate,
    matching,
    untrusted,
)
from stepwell.compat.lightning.packages import Trainer, beside, savers
from stepwell.integrations.lightning.contents import SAVED_AT

RUN = "stepwell_run"
"""The name of a run's own folder, and the key for what the callback adds to a checkpoint."""
_REQUEUED = re.compile(r"hpc_ckpt_([0-9]+)\.ckpt")


@dataclass(frozen=True)
class Search:
    trainer: Trainer
    storage_options: Mapping[str, Any] | None
    root: Location | None = None
    """The run's own folder."""

    def choose(self, asked: Address | None, stock: Callable[[], Address | None]) -> Address | None:
        """`stock` gives Lightning's own choice, with its warning or error if there is none."""
        found = self.trainer.is_global_zero and self._newest(self._meant_by(asked))
        chosen: str | None = self.trainer.strategy.broadcast(str(found) if found else None)
        if chosen is None and asked is None and _REQUEUED.search(str(stock())):
            return None  # Lightning has found only a save that was killed
        return chosen or stock()

    def _is_requeue(self, asked: Address | None) -> bool:
        slurm = beside(self.trainer, "plugins.environments", "SLURMEnvironment")
        return asked == "hpc" or (asked is None and self._is_fit() and slurm.detect())

    def _is_fit(self) -> bool:
        return self.trainer.state.fn == "fit"

    def _meant_by(self, asked: Address | None) -> list[Location]:
        own = [self.root] if self.root is not None and _holds_any(self.root) else []
        if asked == "last":
            return [*own, *self._last()]
        if self._is_requeue(asked):
            return [*own, *self._requeued()]
        if asked in (None, "best") or not (own and self._is_fit()):
            return []
        assert asked is not None
        if _read(own[0]).get(RUN, {}).get("origin") != str(place := self._locate(asked)):
            return []
        # The job began from `asked`, and has been started again. Its own saves may go there too.
        is_own = _holds_any(place) and _read(place).get(RUN, {}).get("folder") == str(self.root)
        return [*own, place] if is_own else own

    def _last(self) -> Iterable[Location]:
        for saver in savers(self.trainer):
            folder = self._locate(saver.dirpath or self.trainer.default_root_dir)
            found = _saved(folder, f"{saver.CHECKPOINT_NAME_LAST}*{saver.FILE_EXTENSION}")
            if not found and saver.save_last == "link":  # killed before it had made the new link
                found = _saved(folder, f"*{saver.FILE_EXTENSION}")
            yield from found
        kind = beside(self.trainer, "callbacks", "OnExceptionCheckpoint")
        for each in self.trainer.checkpoint_callbacks:
            if isinstance(each, kind) and _holds_any(place := self._locate(each.ckpt_path)):
                yield place

    def _requeued(self) -> list[Location]:
        found = _saved(self._locate(self.trainer.default_root_dir), "hpc_ckpt_*.ckpt")
        numbered = {int(m[1]): path for path in found if (m := _REQUEUED.fullmatch(path.name))}
        return [numbered[max(numbered)]] if numbered else []

    def _newest(self, places: list[Location]) -> Location | None:
        return max(places, key=_age) if len(places) > 1 else next(iter(places), None)

    def _locate(self, address: Address) -> Location:
        return locate(address, self.storage_options)


def _saved(folder: Location, pattern: str) -> list[Location]:
    return list(filter(_holds_any, matching(folder, pattern)))


def _holds_any(place: Location) -> bool:
    return place.is_file() or (place.is_dir() and bool(checkpoints_in(place) or is_native(place)))


def _age(place: Location) -> tuple[float, int]:
    """Lightning's own files, and an earlier release's folders, have only the disk's time."""
    content = _read(place)
    on_disk = 0.0 if is_url(place) else Path(str(place)).stat().st_mtime
    return content.get(SAVED_AT, on_disk), content.get("global_step", 0)


def _read(place: Location) -> dict[str, Any]:
    """Lightning's dict without its tensors, if stepwell saved it."""
    for candidate in () if place.is_file() else candidates(place, "weights"):
        with candidate:
            saved = candidate.open()
            if not isinstance(saved, NativeRun) or LIGHTNING_ENTRY not in saved.entries:
                break
            with untrusted(saved.path):
                return dict(saved.state(f"state/{LIGHTNING_ENTRY}", lazily=True))
    return {}
