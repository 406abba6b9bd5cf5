"""Threads and turns that stay consistent wherever a KeyboardInterrupt is raised.

An interrupt inside `Thread.start`, `Future.result` or `Condition.__enter__` can leave a lock held,
or a thread running that nobody knows of. Nothing here keeps such state in the calling thread.
"""

import _thread
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from stepwell.errors import CheckpointError

T = TypeVar("T")
U = TypeVar("U")

_POLL = 0.02


class Job(Generic[T]):
    """Work for a thread of its own. Keep a reference to the job before you start it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._fate: dict[str, bool] = {}
        self._result: T | None = None
        self._running = threading.Lock()
        self.error: BaseException | None = None
        self.done = False

    def start(self, *, outlive_main: bool = False) -> "Job[T]":
        """With `outlive_main`, the interpreter waits for the job before it exits."""
        self._running.acquire()
        _thread.start_new_thread(self._launch if outlive_main else self._run, ())
        self._fate.setdefault("runs", True)
        while outlive_main and "began" not in self._fate:
            time.sleep(0.0001)
        return self

    def wait(self) -> None:
        """A job whose start was interrupted has either run to its end, or never will run."""
        if not self._fate.setdefault("runs", False):
            self.done = True
        while not self.done:
            self._running.acquire(timeout=_POLL)

    def result(self) -> T:
        self.wait()
        if self.error is not None:
            raise self.error
        return cast(T, self._result)

    def _launch(self) -> None:
        try:
            threading.Thread(target=self._run, name="stepwell-save", daemon=False).start()
        except RuntimeError:  # the interpreter is ending, and starts no more threads
            self._run()

    def _run(self) -> None:
        self._fate["began"] = True
        try:
            if self._fate.setdefault("runs", True) and self._work is not None:
                self._result = self._work()
        except BaseException as error:  # noqa: BLE001 (`result` raises it)
            self.error = error
        self._work, self.done = None, True
        self._running.release()


def in_parallel(function: Callable[[T], U], items: Iterable[T], width: int = 8) -> list[U]:
    """`map` with `width` calls under way at once. None is still running when this returns."""
    if len(everything := list(items)) < 2:
        return [function(item) for item in everything]
    jobs = [Job(partial(function, item)) for item in everything]
    try:
        for index, job in enumerate(jobs):
            if index >= width:
                jobs[index - width].result()
            job.start()
        return [job.result() for job in jobs]
    finally:
        for job in jobs:
            job.wait()


class Turns:
    """A mutex that cannot be left locked.

    Each turn runs inside a generator, and lasts exactly while the interpreter says that the
    generator is running.
    """

    def __init__(self) -> None:
        self._queue: list[tuple[Any, int]] = []

    def run(self, work: Callable[[], T]) -> T:
        def take() -> Generator[T, None, None]:
            self._queue.append(ticket)
            while (earlier := self._first_running()) is not ticket:
                if earlier[1] == ticket[1]:
                    raise CheckpointError(
                        "a save or a resume is under way in this thread, as when a signal handler "
                        "interrupts one; use on_signal=True, which saves between two steps"
                    )
                time.sleep(0.002)
            yield work()

        ticket = take(), threading.get_ident()
        try:
            return next(ticket[0])
        finally:
            with suppress(ValueError):
                self._queue.remove(ticket)

    def _first_running(self) -> tuple[Any, int]:
        return next(ticket for ticket in list(self._queue) if ticket[0].gi_running)
