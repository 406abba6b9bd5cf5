"""One bucket of S3, GCS or Azure. Every request to an object store is made here, by obstore."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from itertools import chain
from typing import Any, TypeVar

from stepwell.checkpoint.stores.paths import ChangedError, Listing, RangeFile, StoreError
from stepwell.errors import CheckpointError
from stepwell.threads import finished, in_parallel, start

T = TypeVar("T")

_RANGE = 2**23
_PART, _MOST_PARTS, _PARTS_AT_ONCE = 2**24, 9_000, 8
_ATTEMPTS = 3
_SECRET = re.compile(r"key|secret|token|password|signature|sas|credential|header|proxy", re.I)
_ENDPOINT = re.compile(r"(?<!metadata_)(?<!msi_)endpoint|base_url", re.I)
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")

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
            raise CheckpointError(f"{url} needs obstore; run: pip install 'stepwell[cloud]'")
        from obstore.store import from_url

        self.top, self.options = url, dict(options)
        given = dict(options)
        if any(_ENDPOINT.search(n) and v.startswith("http://") for n, v in _settings(options)):
            given["client_options"] = {"allow_http": True, **(given.get("client_options") or {})}
        self._client: Any = self._request("open", "", lambda: from_url(url, **given))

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
            "write", key, lambda: self._client.put(key, chain(first, remaining), **options)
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
        self, verb: str, key: str, send: Callable[[], T], *, may_be_absent: bool = False
    ) -> T | Any:
        """Call `send`. A failure becomes `StoreError`, without any credentials that it quotes."""
        from obstore.exceptions import BaseError, PreconditionError

        global _first_user
        if (_first_user := _first_user or os.getpid()) != os.getpid():
            raise StoreError(
                f"cannot {verb} {self.top}: this process was forked from one that had used an "
                "object store, which obstore does not survive; start it with the 'spawn' method"
            )
        try:
            if (thread := threading.get_ident()) in _REQUESTING:
                return finished(start(send)).result()
            try:
                _REQUESTING.add(thread)
                return send()
            finally:
                _REQUESTING.discard(thread)
        except (FileNotFoundError, PreconditionError) as error:
            if may_be_absent and not re.search("NoSuchBucket|ContainerNotFound", str(error)):
                return None
            reason = self._without_secrets(error)
        except (BaseError, OSError, ValueError, TypeError, NotImplementedError) as error:
            reason = self._without_secrets(error)
        # Raised out here, so that the original is not even the new error's context.
        raise StoreError(
            f"cannot {verb} {f'{self.top}/{key}'.rstrip('/')}: {reason}. Check the bucket, the "
            "credentials and the storage options"
        )

    def _without_secrets(self, error: Exception) -> str:
        text = str(error).partition("\n\nDebug source")[0]
        secrets = [v for name, v in _settings(self.options) if _SECRET.search(name) and len(v) > 3]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        # A server's XML quotes the key and what was signed; a URL's query may be a signature.
        details = re.findall(r"<(?:Code|Message)>([^<\n]*)", text)
        text = re.split(r"<\?xml|<Error|<html|\n", text)[0]
        text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
        return " ".join([text.strip(), ": ".join(details)]).strip(" :.")[:600]


def _settings(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Every text that obstore is configured with, by the name of its option or variable."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    pending = [*options.items(), *variables.items()]
    for name, value in pending:
        if isinstance(value, Mapping):
            pending += [(f"{name}.{inner}", each) for inner, each in value.items()]
        elif isinstance(value, str):
            yield name, value


def _version(meta: Mapping[str, Any]) -> Version:
    return Version(meta["size"], meta["e_tag"], meta["version"], meta["last_modified"])
