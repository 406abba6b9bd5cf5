"""Turning what a user gives, a path or a URL, into a location and its store."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from stepwell.checkpoint.stores.base import SAVE, Store
from stepwell.checkpoint.stores.bucket import BucketStore
from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.disk import DiskStore, is_being_replaced
from stepwell.checkpoint.stores.lease import SECONDS
from stepwell.checkpoint.stores.paths import (
    ChangedError,
    Location,
    StoreError,
    StorePath,
    file_system_errors,
)
from stepwell.errors import CheckpointError

Address = str | os.PathLike[str] | StorePath
StorageOptions = Mapping[str, Any]

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
# `Path("s3://bucket")` keeps only one slash. One letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]+(.*)", re.DOTALL)


def scheme_of(address: Address) -> str | None:
    """None for a local path."""
    url = _URL.fullmatch(_text(address))
    return url[1].lower() if url else None


def locate(address: Address, storage_options: StorageOptions | None = None) -> Location:
    """An absolute `Path`, or a path in a bucket. The options apply only to a bucket."""
    if isinstance(address, StorePath):
        return address if isinstance(top := address.source.top, str) else top / address.key
    if (url := _URL.fullmatch(text := _text(address))) is None:
        return _reachable(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (~name may be a folder)
    scheme, (bucket, *parts) = url[1].lower(), url[2].split("/")
    if scheme == "file" and urlsplit(text).netloc in ("", "localhost"):
        return _reachable(Path(url2pathname(urlsplit(text).path)))
    if scheme not in _SCHEMES:  # the rest of the URL may hold a password
        raise CheckpointError(
            f"stepwell cannot use {scheme}:// URLs; give a folder, or an s3://, gs:// or az:// URL"
        )
    if "?" in text or ":" in bucket or ("@" in url[2] and ":" in url[2].rpartition("@")[0]):
        raise CheckpointError(
            f"this {scheme}:// URL has a password, a port or a query; give only the bucket and the "
            "path, and put credentials and the endpoint in storage_options or the environment"
        )
    if not bucket or {".", ".."} & {*parts}:
        raise CheckpointError(f"{text} is no place in a bucket; write {scheme}://bucket/path")
    source = Bucket(f"{scheme}://{bucket}", storage_options or {})
    return StorePath(source).joinpath(*parts)


def store_at(root: Location, lease_seconds: float = SECONDS) -> Store:
    return (
        DiskStore(root, lease_seconds)
        if isinstance(root, Path)
        else BucketStore(root, lease_seconds)
    )


def check_exists(path: Location) -> None:
    if not path.exists():
        if isinstance(path, Path) and is_being_replaced(path):
            raise ChangedError.at(path)
        raise CheckpointError(f"{path} is not a folder; name a checkpoint or a run's folder")


def check_folder(root: Location) -> None:
    paths = (root, *root.parents) if isinstance(root, Path) else ()
    if blocker := next((path for path in paths if path.is_file()), None):
        raise CheckpointError(f"{blocker} is a file; give a folder for the checkpoints")


def is_url(address: Address) -> bool:
    """Whether it is in a bucket."""
    return scheme_of(address) not in (None, "file")


def is_within(path: Location, root: Location) -> bool:
    return Path(str(root.resolve())) in Path(str(path.resolve())).parents


def is_in_run(checkpoint: Location, root: Location) -> bool:
    """Whether it is in the run's own folder, even if it was set aside there."""
    folder = checkpoint.parent if SAVE.fullmatch(checkpoint.name) else checkpoint
    return folder.parent.resolve() == root.resolve()


def _reachable(path: Path) -> Path:
    """A path that does not exist passes: the caller makes it, or says that it is missing."""
    if "\0" in str(path):
        raise StoreError(f"cannot reach {str(path)!r}, which has a NUL character; check the path")
    with file_system_errors(), suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
    return path


def _text(address: Address) -> str:
    return str(address) if isinstance(address, StorePath) else os.fspath(address)
