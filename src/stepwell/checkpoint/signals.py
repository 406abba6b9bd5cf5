"""SIGTERM and SIGUSR1, with which clusters announce a job's end."""

import os
import signal
import threading
import time
import weakref
from itertools import count
from types import FrameType
from typing import Any

from stepwell.compat.loaders import WorkerShield
from stepwell.errors import CheckpointError

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1")]
_GRACE = 1.0
"""The seconds that a scheduler may take to get from a job's workers to its main process."""
_WATCHING: "weakref.WeakSet[Signals]" = weakref.WeakSet()
_TURNS = count(1)
_SHIELDS: "weakref.WeakSet[WorkerShield]" = weakref.WeakSet()


class Signals:
    """From `watch` until `close`, it notes the signals, so that the run can save between steps.

    A loader's workers start before the loop's first `save_if_due`, so they are prepared now.
    """

    def __init__(self, *, at_once: bool) -> None:
        if at_once and not _is_main_thread():
            raise CheckpointError("only the main thread can have on_signal; leave it out here")
        self._received: set[int] = set()
        self._answered: set[int] = set()
        self._earlier: dict[int, Any] = {}
        self._turns = (0, 0)
        self.is_ending = False
        """Whether a SIGTERM has come to any rank, and has not been answered with a checkpoint."""
        self._shield: WorkerShield | None = _shared_shield()
        if at_once:
            self.watch()

    def watch(self) -> None:
        """Only the main thread can have handlers, so in another this does nothing."""
        if self in _WATCHING or not _is_main_thread():
            return
        for number in _SIGNALS:
            if (earlier := signal.signal(number, self)) is not self:
                self._earlier[number] = signal.SIG_DFL if earlier is None else earlier
        _WATCHING.add(self)
        self._shield = _shared_shield()
        self._shield.cover(True)

    def take_turn(self) -> None:
        """At each step. Several may share a loop, and one may be left from an earlier loop."""
        self._turns = self._turns[1], next(_TURNS)

    def take(self) -> set[int]:
        received, self._received = self._received, set()
        return received

    def pass_on(self, received: set[int]) -> None:
        """Once all in this loop have saved, call the earlier handler. Else SIGTERM ends the run."""
        self.is_ending = signal.SIGTERM in self._received
        in_loop = [each for each in _WATCHING if each._turns[1] > self._turns[0]]
        for number in sorted(received):
            self._answered.add(number)
            for each in (waiting := [each for each in in_loop if number not in each._answered]):
                each._note(number)  # it may have come only to another rank
            if waiting:
                continue
            for each in {self, *_WATCHING}:
                each._answered.discard(number)
                each._received.discard(number)
                each.is_ending &= number != signal.SIGTERM
            if callable(earlier := self._handler_before(number)):
                earlier(number, None)
            elif number == signal.SIGTERM:
                raise SystemExit(128 + number)

    def close(self) -> None:
        """A handler that another has replaced since stays in that one's chain, and passes on."""
        _WATCHING.discard(self)
        if self._shield is not None:
            self._shield.cover(bool(_WATCHING))
            self._shield = None
        for number, earlier in self._earlier.items() if _is_main_thread() else ():
            if signal.getsignal(number) is self:
                signal.signal(number, earlier)

    def _note(self, number: int) -> None:
        self._received.add(number)
        self.is_ending |= number == signal.SIGTERM

    def _handler_before(self, number: int) -> Any:
        earlier = self._earlier.get(number)
        return earlier._handler_before(number) if isinstance(earlier, Signals) else earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self in _WATCHING:
            for each in _WATCHING:
                each._note(number)
        elif callable(earlier := self._earlier[number]):
            earlier(number, frame)
        else:
            signal.signal(number, earlier)
            signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _shared_shield() -> WorkerShield:
    _SHIELDS.add(shield := next(iter(_SHIELDS), None) or WorkerShield(_excuses))
    return shield


def _excuses(death: RuntimeError) -> bool:
    """A worker that was started before the shield may die first. The step still ends."""
    deadline = time.monotonic() + (_GRACE if _WATCHING and "Terminated" in str(death) else 0)
    while not any(each.is_ending for each in _WATCHING) and time.monotonic() < deadline:
        time.sleep(0.01)
    return any(each.is_ending for each in _WATCHING)


def _stop_watching_in_child() -> None:
    """A forked child, such as a pool's worker, must still end when it is told to."""
    watching = list(_WATCHING)
    _WATCHING.clear()
    for _ in watching:
        for each in watching:  # in whatever order they were chained
            for number, earlier in each._earlier.items():
                if signal.getsignal(number) is each:
                    signal.signal(number, earlier)


if os.name == "posix":
    os.register_at_fork(after_in_child=_stop_watching_in_child)
