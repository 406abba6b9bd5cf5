"""One bucket of S3, GCS or Azure. Every request to an object store is made here, by obstore."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib.util import find_spec
from itertools import chain, count
from typing import Any, TypeVar

from stepwell.checkpoint.stores.options import completed, without_secrets
from stepwell.checkpoint.stores.paths import ChangedError, Listing, RangeFile, StoreError
from stepwell.errors import CheckpointError
from stepwell.threads import finished, in_parallel, start

T = TypeVar("T")

_RANGE = 2**23
_PART, _MOST_PARTS, _PARTS_AT_ONCE = 2**24, 9_000, 8
_ATTEMPTS = 3
RETRY_SECONDS = 330
"""How long a request is repeated. A signature holds for 15 minutes, and some keys for less."""
_PASSING = re.compile(r"status code: (5\d\d|408|429)|HTTP error")
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=15), "base": 2}
_REQUESTING: set[int] = set()
"""The threads that are inside obstore. An upload's blocks may come from a download, which then
needs another thread."""
_first_user: int | None = None
"""The process in which obstore started its threads. A forked child would wait for them for ever."""


@dataclass(frozen=True)
class Version:
    """One version of an object."""

    size: int
    e_tag: str | None
    generation: str | None
    modified: datetime | None = None


class Bucket:
    """A `Source`, with the requests that write."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if find_spec("obstore") is None:
            raise CheckpointError(f"{url} needs obstore; run: pip install obstore")
        from obstore.store import from_url

        self.top, self._options = url, (given := completed(url, options))
        self._has_answered = False
        self._client: Any = self._request("open", "", lambda: from_url(url, **given))
        # The parts of an upload share the link, and only obstore can send one of them again.
        limit = timedelta(seconds=RETRY_SECONDS)
        retries = {"max_retries": 1000, "retry_timeout": limit, "backoff": _BACKOFF}
        slow = {"timeout": timedelta(minutes=14), **(options.get("client_options") or {})}
        patient = {
            "retry_config": retries,
            **given,
            "client_options": given["client_options"] | slow,
        }
        self._uploader: Any = self._request("open", "", lambda: from_url(url, **patient))

    @property
    def identity(self) -> tuple[str, str]:
        """The endpoint and the bucket's URL, since two servers may have buckets of one name."""
        return str(self._client.config.get("endpoint")), self.top

    def head(self, key: str) -> Version | None:
        meta = self._request("read", key, lambda: self._client.head(key), may_be_absent=True)
        return None if meta is None else _version(meta)

    def size(self, key: str) -> int | None:
        """Some stores and tools keep an empty object for a folder, which is no file."""
        version = self.head(key)
        is_file = version is not None and (version.size or not any(self.children(key)))
        return version.size if version and is_file else None

    def children(self, key: str) -> Listing:
        found = self._request("list", key, lambda: self._client.list_with_delimiter(key or None))
        files = (meta["path"] for meta in found["objects"] if meta["path"] != key)
        return Listing(
            *([p.rpartition("/")[2] for p in ps] for ps in (found["common_prefixes"], files))
        )

    def sizes(self, key: str) -> dict[str, int]:
        """Of every object under `key`, by its path from there."""
        found = self._request("list", key, lambda: self._client.list(key or None).collect())
        start = len(key) + 1 if key else 0
        return {meta["path"][start:]: meta["size"] for meta in found if meta["path"] != key}

    def open(self, key: str) -> RangeFile:
        if (version := self.head(key)) is None:
            raise FileNotFoundError(2, "No such file", f"{self.top}/{key}")

        def fill(offset: int, buffer: memoryview) -> None:
            def fetch(start: int) -> None:
                part = buffer[start : start + _RANGE]
                if (data := self.read(key, offset + start, len(part), version)) is None:
                    raise ChangedError.at(f"{self.top}/{key}")
                part[:] = data

            in_parallel(fetch, range(0, len(buffer), _RANGE))

        return RangeFile(version.size, fill)

    def read(
        self, key: str, start: int, length: int, version: Version | None = None
    ) -> memoryview | None:
        """None if the object is gone, or is no longer that `version`."""
        options: dict[str, Any] = {"range": (start, start + length)}
        if version is not None and version.e_tag:
            options["if_match"] = version.e_tag

        def get() -> memoryview:
            return memoryview(self._client.get(key, options=options).bytes())

        return self._request("read", key, get, may_be_absent=True)

    def read_small(self, key: str, limit: int) -> tuple[bytes, Version] | None:
        """The object and its version, in one request. Past `limit` the bytes are left out."""

        def get() -> tuple[bytes, Version]:
            version = _version((result := self._client.get(key)).meta)
            return bytes(result.bytes()) if version.size <= limit else b"", version

        return self._request("read", key, get, may_be_absent=True)

    def write(self, key: str, blocks: Iterable[bytes | memoryview], size: int = 0) -> None:
        """`size`, which may be rough, keeps a huge file within the store's limit on parts."""
        remaining, first, held = iter(blocks), [], 0
        for block in remaining:
            first.append(block)
            if (held := held + len(block)) > _PART:
                break
        else:
            self._request(
                "write", key, lambda: self._client.put(key, b"".join(first), use_multipart=False)
            )
            return
        options = {"chunk_size": max(_PART, size // _MOST_PARTS), "max_concurrency": _PARTS_AT_ONCE}
        self._request(
            "write",
            key,
            lambda: self._uploader.put(key, chain(first, remaining), **options),
            once=True,
        )

    def swap(self, key: str, content: bytes, expected: Version | None) -> Version | None:
        """Write only over the `expected` version, or if that is None, where there is no object.

        None means that another writer came first. `content` must be unique to this call: after an
        error the object is read back, since the reply to a put that succeeded can be lost.
        """
        mode: Any = "create"
        if expected is not None:
            known = {"e_tag": expected.e_tag, "version": expected.generation}
            mode = {name: value for name, value in known.items() if value is not None}
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                put = self._request("write", key, lambda: self._client.put(key, content, mode=mode))
            except StoreError:
                found, version = self.read_small(key, len(content)) or (None, None)
                if found == content:
                    return version
                if (version and version.e_tag) != (expected and expected.e_tag):
                    return None
                if not attempts_left:
                    raise
            else:
                break
        return Version(len(content), put["e_tag"], put["version"])

    def delete(self, keys: Sequence[str]) -> None:
        def delete() -> bool:
            self._client.delete(keys)
            return True

        # Some stores stop at a key that is gone already.
        if keys and not self._request("delete", keys[0], delete, may_be_absent=True):
            in_parallel(lambda key: self.delete([key]), keys if len(keys) > 1 else ())

    def _request(
        self,
        verb: str,
        key: str,
        send: Callable[[], T],
        *,
        may_be_absent: bool = False,
        once: bool = False,
    ) -> T | Any:
        """Call `send`, again after an error that may pass. Credentials stay out of the error.

        obstore itself repeats a request for only a few seconds, and not if its reply is cut short.
        A store that has never answered is taken to have a wrong address, and is not waited for.
        """
        began = time.monotonic()
        for attempt in count(1):
            result, error = self._send(send, may_be_absent=may_be_absent)
            self._has_answered |= verb != "open" and (not error or "status code" in error)
            if error is None:
                return result
            if "retry_config" in self._options or not self._has_answered:
                goes_on = "body" in error and attempt < _ATTEMPTS
            else:
                goes_on = time.monotonic() - began < RETRY_SECONDS
            if once or not (goes_on and _PASSING.search(error)):
                break
            time.sleep(min(0.05 * 2**attempt, 10))
        raise StoreError(
            f"cannot {verb} {f'{self.top}/{key}'.rstrip('/')}: {error}. Check the bucket, the "
            "credentials and the storage options"
        )

    def _send(self, send: Callable[[], T], *, may_be_absent: bool) -> tuple[T | None, str | None]:
        """The result, or the text of the error, whose object would still hold the credentials."""
        from obstore.exceptions import BaseError, PreconditionError

        global _first_user
        if (_first_user := _first_user or os.getpid()) != os.getpid():
            raise StoreError(
                f"cannot use {self.top}: this process was forked from one that had used an "
                "object store, which obstore does not survive; start it with the 'spawn' method"
            )
        try:
            if (thread := threading.get_ident()) in _REQUESTING:
                return finished(start(send)).result(), None
            try:
                _REQUESTING.add(thread)
                return send(), None
            finally:
                _REQUESTING.discard(thread)
        except (FileNotFoundError, PreconditionError) as error:
            is_absent = may_be_absent and not re.search(
                "NoSuchBucket|ContainerNotFound", str(error)
            )
            return None, None if is_absent else without_secrets(error, self._options)
        except (BaseError, OSError, ValueError, TypeError, NotImplementedError) as error:
            return None, without_secrets(error, self._options)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # which cannot be imported
                raise
            return None, without_secrets(error, self._options)


def _version(meta: Mapping[str, Any]) -> Version:
    return Version(meta["size"], meta["e_tag"], meta["version"], meta["last_modified"])
