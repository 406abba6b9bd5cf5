"""One writer where there are no locks: a small object that its holder keeps rewriting.

A lease is taken and renewed by conditional puts. A newcomer watches it: if it changes, its holder
is alive, and if it stays the same for its whole term, its holder is dead. So no two clocks need to
agree.
"""

import json
import os
import secrets
import socket
import threading
import time
import weakref
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol

from stepwell.checkpoint.stores.client import Version
from stepwell.checkpoint.stores.paths import Location, StoreError
from stepwell.errors import CheckpointError
from stepwell.threads import start

NAME = ".lease"
SECONDS, LONGEST_TERM = 30.0, 3600.0

_RENEWALS = 10
"""In one term."""
_CLOCK_ERROR = timedelta(minutes=20)
"""The stores refuse a request whose clock is 15 minutes off."""
_LONGEST = 4096
_PROCESS = secrets.token_hex(8)
_HELD: "weakref.WeakValueDictionary[object, Lease]" = weakref.WeakValueDictionary()


class Objects(Protocol):
    """As `Bucket` has these."""

    top: str

    @property
    def identity(self) -> object: ...

    def read_small(self, key: str, limit: int) -> tuple[bytes, Version] | None: ...

    def swap(self, key: str, content: bytes, expected: Version | None) -> Version | None: ...

    def delete(self, keys: list[str]) -> None: ...


class Lease:
    """It is renewed while anything refers to it, and given up afterwards."""

    def __init__(self, holder: "_Holder") -> None:
        self._holder = holder
        self.touched: set[str] = set()
        """The checkpoints that this process has begun to write or to delete."""
        weakref.finalize(self, holder.give_up)

    @property
    def follows_a_kill(self) -> bool:
        """Whether the last writer ended without giving it up."""
        return self._holder.took_over

    @property
    def is_lost(self) -> bool:
        return self._holder.is_lost

    @property
    def lapses(self) -> int:
        """How often it was renewed after its term, when another writer may have come and gone."""
        return self._holder.lapses

    def confirm(self) -> None:
        """Raise unless the lease is still ours, with most of a term to run."""
        if not self._holder.renew(unless_within=self._holder.seconds / 3):
            raise CheckpointError(
                f"this run lost its lease on {self._holder.root}, and another may be saving there; "
                "stop one of them, and resume() before saving again"
            )


def leased(bucket: Objects, root: Location, key: str, seconds: float) -> Lease:
    """Within a process the lease is shared. This may wait for a dead writer's term to end."""
    if (lease := _HELD.get((bucket.identity, key))) is None or lease.is_lost:
        lease = Lease(holder := _Holder(bucket, root, key, seconds))
        try:
            holder.acquire()
        except BaseException:
            holder.give_up()
            raise
        _HELD[bucket.identity, key] = lease
    return lease


class _Holder:
    def __init__(self, bucket: Objects, root: Location, key: str, seconds: float) -> None:
        self.root, self.seconds, self.is_lost = root, seconds, False
        self.lapses = 0
        self._bucket, self._key = bucket, f"{key}/{NAME}".lstrip("/")
        self._id, self._pid = secrets.token_hex(8), os.getpid()
        self._renewed, self._may_hold, self.took_over = -float("inf"), False, False
        self._lock, self._stop = threading.RLock(), threading.Lock()

    def acquire(self) -> None:
        other, version = self._read()
        since = time.monotonic()
        while version is not None and not _is_dead(other, version, time.monotonic() - since):
            time.sleep(min(0.25, _term(other) / _RENEWALS))
            other, latest = self._read()
            if latest is not None and latest.e_tag != version.e_tag:
                raise self._refusal(other)
            version = latest
        self._may_hold, self.took_over = True, version is not None
        if not self._put(version):
            raise self._refusal(self._read()[0])
        if self._bucket.swap(self._key, self._content(), None) is not None:
            raise CheckpointError(
                f"{self._bucket.top} ignores conditional puts, so two writers could overwrite each "
                "other; use a store that has them, such as S3 or a MinIO from 2025 on"
            )
        self._stop.acquire()
        start(self._keep_alive, daemon=True)

    def renew(self, unless_within: float = 0) -> bool:
        with self._lock:
            if not self.is_lost:
                # Some stores let a conditional put succeed on an object that has been deleted.
                holder, version = self._read()
                is_fresh = time.monotonic() - self._renewed < unless_within
                self.is_lost = not (
                    holder.get("id") == self._id and (is_fresh or self._put(version))
                )
            return not self.is_lost

    def give_up(self) -> None:
        if self._pid != os.getpid() or not self._may_hold:
            return
        with suppress(CheckpointError):  # a lease that stays behind expires
            try:
                if self.renew(unless_within=self.seconds / 3):
                    with self._lock:
                        self.is_lost = True
                        self._bucket.delete([self._key])
            finally:
                self.is_lost = True
                with suppress(RuntimeError):
                    self._stop.release()

    def _keep_alive(self) -> None:
        while not self.is_lost and not self._stop.acquire(timeout=self.seconds / _RENEWALS):
            with suppress(StoreError):  # a save confirms the lease for itself
                self.renew()

    def _put(self, expected: Version | None) -> bool:
        began = time.monotonic()
        if succeeded := self._bucket.swap(self._key, self._content(), expected) is not None:
            self.lapses += time.monotonic() - self._renewed > self.seconds
            self._renewed = began
        return succeeded

    def _content(self) -> bytes:
        who = {"host": socket.gethostname(), "pid": self._pid, "machine": _machine()}
        ids = {"process": _PROCESS, "id": self._id, "put": secrets.token_hex(8)}
        return json.dumps({**who, **ids, "seconds": self.seconds}).encode()

    def _read(self) -> tuple[dict[str, Any], Version | None]:
        """A damaged lease belongs to nobody, and expires as any other does."""
        raw, version = self._bucket.read_small(self._key, _LONGEST) or (b"", None)
        try:
            holder = json.loads(raw)
        except (ValueError, RecursionError):
            holder = None
        return holder if isinstance(holder, dict) else {"seconds": self.seconds}, version

    def _refusal(self, other: dict[str, Any]) -> CheckpointError:
        who = f" (process {other['pid']} on {other.get('host')})" if "pid" in other else ""
        return CheckpointError(
            f"another process is saving to {self.root}{who}; stop it or close() its Checkpoints, "
            "or use another folder"
        )


def _term(holder: dict[str, Any]) -> float:
    seconds = holder.get("seconds")
    return seconds if isinstance(seconds, int | float) and 0 < seconds <= LONGEST_TERM else SECONDS


def _is_dead(holder: dict[str, Any], version: Version, watched: float) -> bool:
    term, pid = _term(holder), holder.get("pid")
    if watched >= term or (holder.get("process"), pid) == (_PROCESS, os.getpid()):
        return True
    now = datetime.now(UTC)
    if now - (version.modified or now) > _CLOCK_ERROR + timedelta(seconds=term):
        return True
    is_here = holder.get("machine") == (_machine() or "unknown")
    return is_here and isinstance(pid, int) and not _is_running(pid)


def _machine() -> str | None:
    """Equal only for processes that share their process ids. None where the system cannot say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except (ProcessLookupError, OverflowError):
        return False
    return True
