"""The standard library's threads, futures and locks, used so that Ctrl-C cannot break them.

An exception from a signal handler inside `Thread.start` or a `Future` can leave a lock held, or a
thread running that nobody knows of. So the handlers are put off for the length of those calls.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from stepwell.errors import CheckpointError

T = TypeVar("T")
U = TypeVar("U")
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [each for each in signal.Signals if each.name in _NAMES]
_POLL = 0.05


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run only after the block, which must be short."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _SIGNALS if is_main and callable(h := signal.getsignal(n))}
    received: list[tuple[int, FrameType | None]] = []
    is_over = False

    def put_off(number: int, frame: FrameType | None) -> None:
        if is_over:  # another signal may cut the clean-up short
            handlers[signal.Signals(number)](number, frame)
        else:
            received.append((number, frame))

    try:
        for number in handlers:
            signal.signal(number, put_off)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arguments in received:
            put_off(*arguments)


def start(work: Callable[[], T], *, daemon: bool = False) -> Future[T]:
    """Do `work` in a new thread. Keep the result within `uninterrupted`, if it must not be lost.

    A `ThreadPoolExecutor` would take no work once the main thread has ended, while a background
    save goes on after that.
    """
    future: Future[T] = Future()
    run = partial(fulfil, future, work)
    with uninterrupted():
        try:
            threading.Thread(target=run, name="stepwell", daemon=daemon).start()
        except RuntimeError:  # the interpreter is ending, and starts no more threads
            run()
    return future


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # noqa: BLE001 (the future raises it)
        future.set_exception(error)


def is_done(future: Future[Any], timeout: float = 0) -> bool:
    with uninterrupted():
        return bool(futures.wait([future], timeout).done)


def finished(future: Future[T]) -> Future[T]:
    """`future`, once it has its result or its error."""
    while not is_done(future, _POLL):
        pass
    return future


def in_parallel(function: Callable[[T], U], items: Iterable[T], width: int = 8) -> list[U]:
    """`map` with `width` calls under way at once. None is still running when this returns."""
    if len(everything := list(items)) < 2:
        return [function(item) for item in everything]
    calls: list[Future[U]] = []
    try:
        for item in everything:
            if len(calls) >= width:
                finished(calls[-width]).result()
            with uninterrupted():
                calls.append(start(partial(function, item)))
    finally:
        for call in calls:
            finished(call)
    return [call.result() for call in calls]


def alone(lock: "threading.RLock") -> "threading.RLock":
    """`lock`, for a `with` block that must not begin inside another one of this thread."""
    if lock._is_owned():  # type: ignore[attr-defined]
        raise CheckpointError(
            "a save or a resume is under way in this thread, as when a signal handler interrupts "
            "one; use on_signal=True, which saves between two steps"
        )
    return lock
