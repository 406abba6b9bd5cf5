"""Writing a new folder of plain files, such as an export, on any store."""

import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stepwell.checkpoint.stores.client import Bucket
from stepwell.checkpoint.stores.disk import flush_folder, flush_tree, make_durably, write_within
from stepwell.checkpoint.stores.paths import Location, StoreError, StorePath, file_system_errors
from stepwell.errors import CheckpointError


class Output(Protocol):
    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> object:
        """`name` may have slashes."""


@file_system_errors()
def check_vacant(out: Location) -> None:
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise CheckpointError(f"{out} is there already; give a new or empty folder")


@contextmanager
def staged_folder(out: Location) -> Iterator[Output]:
    """After an error, nothing is left at `out`.

    On disk the folder appears at once, by a rename. A bucket has no rename, so there each file
    appears as it is finished: write last the file that readers look for first.
    """
    check_vacant(out)
    with _on_disk(out) if isinstance(out, Path) else _in_bucket(out) as output:
        yield output


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> object:
        return write_within(self._path, name, blocks)


class _Prefix:
    def __init__(self, bucket: Bucket, path: StorePath) -> None:
        self._bucket, self._path = bucket, path
        self.keys: list[str] = []

    def write(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        self.keys.append((self._path / name).key)
        self._bucket.write(self.keys[-1], blocks)


@contextmanager
def _on_disk(out: Path) -> Iterator[Output]:
    draft = out.with_name(f".{out.name}.staging-{secrets.token_hex(4)}")
    try:
        make_durably(draft)
        yield _Folder(draft)
        flush_tree(draft)
        draft.rename(out)
        flush_folder(out.parent)
    except OSError as cause:
        raise CheckpointError(f"cannot write {out}: {cause.strerror}; choose another") from cause
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _in_bucket(out: StorePath) -> Iterator[Output]:
    assert isinstance(out.source, Bucket)
    output = _Prefix(out.source, out)
    try:
        yield output
    except BaseException:
        with suppress(StoreError):  # the first error is the one to report
            out.source.delete(output.keys[::-1])
        raise
