"""Keeping a DataLoader's workers alive through a SIGTERM that is sent to all of a job's processes.

torch has each worker die of that signal, and then raises in the main process, in the middle of
whatever it is doing. It has no public way to change either.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torch.utils.data._utils import signal_handling

_LOOPS = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")
"""The modules whose `_worker_loop` a loader runs in each worker that it starts."""


class WorkerShield:
    """Workers that start while this lives ignore SIGTERM and SIGUSR1, as long as it covers them.

    Args:
        excuses: Says whether a worker's death is no error, as when the run has been told to end.
    """

    def __init__(self, excuses: Callable[[RuntimeError], bool]) -> None:
        self._is_up, self._pid = multiprocessing.RawValue("b", 0), os.getpid()
        self._originals: list[tuple[dict[str, Any], str, Any]] = []
        weakref.finalize(self, _restore, self._originals)
        if os.name != "posix":
            return
        for name in filter(sys.modules.__contains__, _LOOPS):
            self._replace(name, "_worker_loop", lambda _, n=name: partial(_loop, n, self._is_up))
        self._replace(
            signal_handling.__name__,
            "_error_if_any_worker_fails",
            lambda check: partial(_check_unless_excused, check, excuses),
        )
        # As a process exits, multiprocessing sends SIGTERM to its workers and waits for them.
        multiprocessing.util.Finalize(self, setattr, (self._is_up, "value", 0), exitpriority=0)

    def cover(self, is_up: bool) -> None:
        if os.getpid() != self._pid:  # a forked child shares the flag with its parent
            return
        self._is_up.value = is_up

    def _replace(self, module: str, name: str, wrap: Callable[..., Any]) -> None:
        namespace = vars(sys.modules[module])
        _FIRST.setdefault((module, name), namespace[name])
        self._originals.append((namespace, name, namespace[name]))
        namespace[name] = wrap(namespace[name])


_FIRST: dict[tuple[str, str], Any] = {}
"""torch's own functions. In a spawned worker this is empty, and nothing has been replaced."""


def _restore(originals: list[tuple[dict[str, Any], str, Any]]) -> None:
    for namespace, name, original in originals:
        namespace[name] = original


class _Watchdog:
    """torch's ends a worker with its parent, which may be a fork server that SIGTERM has ended."""

    def is_alive(self) -> bool:
        return (main := multiprocessing.parent_process()) is not None and main.is_alive()


def _check_unless_excused(
    check: Callable[[], None], excuses: Callable[[RuntimeError], bool]
) -> None:
    try:
        check()
    except RuntimeError as error:
        if not excuses(error):
            raise


def _loop(module: str, is_up: Any, *arguments: Any) -> None:
    """In a worker."""
    namespace = vars(signal_handling)
    set_handlers = namespace["_set_worker_signal_handlers"]

    def set_shielding_handlers() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        set_handlers()
        _ignore_signals_while(is_up)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    namespace["_set_worker_signal_handlers"] = set_shielding_handlers
    loop = _FIRST.get((module, "_worker_loop")) or vars(import_module(module))["_worker_loop"]
    if (main := multiprocessing.parent_process()) is not None and main.pid != os.getppid():
        loop.__globals__["ManagerWatchdog"] = _Watchdog
    loop(*arguments)


def _ignore_signals_while(is_up: Any) -> None:
    """A thread decides, so that a worker that is stuck in native code can still be ended."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: None)

    def watch() -> None:
        while received := os.read(reading, 64):
            if signal.SIGTERM in received and not is_up.value:
                os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
