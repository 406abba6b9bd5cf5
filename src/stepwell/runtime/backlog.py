"""Counting skipped steps without waiting for the device."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from stepwell.runtime.gradients import Outcome

T = TypeVar("T")

_MAX_LAG = 8


class Backlog(Generic[T]):
    """Outcomes that have not been looked at yet, each with a note. On the CPU none ever waits."""

    def __init__(self) -> None:
        self._unread: deque[tuple[Outcome, T]] = deque()

    def add(self, outcome: Outcome, note: T) -> None:
        self._unread.append((outcome, note))

    def take(self, *, wait: bool) -> Iterator[tuple[Outcome, T]]:
        """In order, those that have arrived or are several steps old; with `wait`, all."""
        unread = self._unread
        while unread and (wait or len(unread) > _MAX_LAG or unread[0][0].ready):
            yield unread.popleft()
