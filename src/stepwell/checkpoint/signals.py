"""SIGTERM and SIGUSR1, with which clusters announce a job's end."""

import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any

from stepwell.compat.loaders import WorkerShield
from stepwell.errors import CheckpointError

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1")]
_GRACE = 1.0
"""The seconds that a scheduler may take to get from a job's workers to its main process."""
_OPEN: "list[weakref.ref[Signals]]" = []


class Signals:
    """Notes the signals, so that the run can save between two steps."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("only the main thread can have on_signal; leave it out here")
        self._received: set[int] = set()
        self._told_to_end = False
        self._earlier: dict[int, Any] = {each: signal.signal(each, self._note) for each in _SIGNALS}
        self._shield = WorkerShield(self._excuses) if os.name == "posix" else None
        _OPEN.append(weakref.ref(self))

    @property
    def is_ending(self) -> bool:
        """Whether a SIGTERM has come, and has not been answered with a checkpoint."""
        return self._told_to_end

    def take(self) -> set[int]:
        received, self._received = self._received, set()
        return received

    def pass_on(self, received: set[int]) -> None:
        """Call the handlers that were there before. Without one, SIGTERM ends the run."""
        self._told_to_end = signal.SIGTERM in self._received
        for number in sorted(received):
            if callable(earlier := self._earlier[number]):
                earlier(number, None)
            elif number == signal.SIGTERM:
                raise SystemExit(128 + number)

    def close(self) -> None:
        _OPEN[:] = [each for each in _OPEN if each() not in (self, None)]
        if self._shield is not None:
            self._shield.close()
        self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, earlier in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
        self._told_to_end |= number == signal.SIGTERM

    def _excuses(self, death: RuntimeError) -> bool:
        """A worker that was started before the shield may die first. The step still ends."""
        deadline = time.monotonic() + (_GRACE if "Terminated" in str(death) else 0)
        while not self._told_to_end and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._told_to_end


def _restore_in_child() -> None:
    """A forked child, such as a pool's worker, must still end when it is told to."""
    while _OPEN:
        if (signals := _OPEN.pop()()) is not None:
            signals.restore_handlers()


if os.name == "posix":
    os.register_at_fork(after_in_child=_restore_in_child)
