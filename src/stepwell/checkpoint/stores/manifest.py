"""The manifest: what a checkpoint holds, and a hash of every byte of it."""

import json
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from stepwell.checkpoint.format import limits
from stepwell.checkpoint.stores.paths import ChangedError, Location, StoreError
from stepwell.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "stepwell"
VERSION = 3

# The manifest's own hash covers every byte after it. Every version keeps this opening, so that a
# newer checkpoint is never taken for a damaged one.
_OPENING = b'{\n  "hash": "'
HASH_END = len(_OPENING) + 32


class DamagedError(CheckpointError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str
    chunks: str = ""
    """The length and hash of each stretch of the file, as `format.chunks` packs them."""


@dataclass(frozen=True)
class Manifest:
    step: int
    metrics: Mapping[str, float | None]
    entries: Mapping[str, str]
    """Each entry of the state, and its kind."""
    files: Mapping[str, FileRecord]
    ranks: int
    folder: str = ""
    """The subfolder that has the files, if they are not beside the manifest."""

    def to_bytes(self) -> bytes:
        files = {
            name: {key: value for key, value in vars(record).items() if value != ""}
            for name, record in self.files.items()
        }
        fields = {"hash": "0" * 32, "format": FORMAT, "version": VERSION}
        fields |= {key: value for key, value in vars(self).items() if value != ""}
        text = json.dumps({**fields, "files": files}, indent=2, allow_nan=False) + "\n"
        if len(text) > limits.MANIFEST_BYTES:
            raise CheckpointError(
                f"the manifest would have {len(text):,} bytes, over the limit of "
                f"{limits.MANIFEST_BYTES:,}; save fewer metrics or files"
            )
        rest = text.encode()[HASH_END:]
        return _OPENING + xxhash.xxh3_128_hexdigest(rest).encode() + rest

    @classmethod
    def read(cls, folder: Location) -> Self:
        return cls.parse(read_limited(folder / NAME, limits.MANIFEST_BYTES), folder)

    @classmethod
    def parse(cls, raw: bytes, folder: Location) -> Self:
        path = folder / NAME
        if raw[:HASH_END] != _OPENING + xxhash.xxh3_128_hexdigest(raw[HASH_END:]).encode():
            raise DamagedError(f"{path} does not match its own hash")
        try:
            fields: dict[str, Any] = json.loads(raw)
            if fields["version"] > VERSION:
                raise CheckpointError(
                    f"{folder} has format version {fields['version']}, and this stepwell reads up "
                    f"to {VERSION}; upgrade stepwell"
                )
            for name in [*fields["files"], fields.get("folder", ".")]:
                inside(folder, name, path)
            return cls(
                operator.index(fields["step"]),
                dict(fields["metrics"]),
                dict(fields["entries"]),
                {name: FileRecord(**record) for name, record in fields["files"].items()},
                operator.index(fields.get("ranks", 1)),
                fields.get("folder", ""),
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as cause:
            raise DamagedError(f"{path} is no valid manifest ({cause!r})") from cause

    @classmethod
    def read_if_whole(cls, folder: Location) -> Self | None:
        """None for a folder that is damaged, or that this version of stepwell did not write."""
        try:
            return cls.read(folder)
        except (StoreError, ChangedError):
            raise
        except CheckpointError:
            return None


def check_file(path: Location, record: FileRecord) -> None:
    try:
        if (size := path.stat().st_size) != record.size:
            raise DamagedError(f"{path} has {size:,} bytes, not {record.size:,}")
        if hash_of(path) != record.xxh3_128:
            raise DamagedError(f"{path} does not match its hash")
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause


def inside(folder: Location, name: object, index: Location) -> Location:
    """The file that `index` names. The Hub's cache links its files, so links are followed."""
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if not parts[0] or ".." in parts or ":" in parts[0] or "\0" in str(name):
        raise DamagedError(f"{index} lists {name!r}, which is outside the checkpoint")
    return folder.joinpath(*parts)


def hash_of(path: Location) -> str:
    digest, block = (
        xxhash.xxh3_128(),
        memoryview(bytearray(2**20 if isinstance(path, Path) else 2**25)),
    )
    file: Any
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


def read_exactly(path: Location, offset: int, buffer: memoryview) -> None:
    file: Any
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while buffer:
                if not (count := file.readinto(buffer)):
                    raise DamagedError(f"{path} is cut short")
                buffer = buffer[count:]
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause


def read_limited(path: Location, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            if (size := file.seek(0, os.SEEK_END)) > limit:
                raise DamagedError(f"{path} has {size:,} bytes, over the limit of {limit:,}")
            file.seek(0)
            return file.read(size)
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause


def load_json(path: Location, limit: int = limits.INDEX_BYTES, *, any_depth: bool = False) -> Any:
    """`any_depth` is for an entry's state, where one container may take three levels of JSON."""
    too_deep = f"{path} is nested too deeply: over {limits.NESTING} levels"
    try:
        data = json.loads(read_limited(path, limit))
    except ValueError as cause:
        raise DamagedError(f"{path} cannot be read as JSON ({cause})") from cause
    except RecursionError:
        raise DamagedError(too_deep) from None
    if not any_depth and _depth(data) > limits.NESTING:
        raise DamagedError(too_deep)
    return data


def _depth(data: object) -> int:
    depth, level = 0, [data]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth


def unreadable(path: Location, cause: OSError) -> str:
    if isinstance(cause, FileNotFoundError):
        return f"{path} is missing"
    return f"{path} cannot be read ({cause.strerror or cause})"
