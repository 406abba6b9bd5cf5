"""The manifest: what a checkpoint holds, and a hash of every byte of it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from stepwell.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "stepwell"
VERSION = 1

# The manifest's own hash covers every byte after it. Every version keeps this opening, so that a
# newer checkpoint is never taken for a damaged one.
_OPENING = b'{\n  "hash": "'
_HASH_END = len(_OPENING) + 32


class DamagedError(CheckpointError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    step: int
    metrics: Mapping[str, float | None]
    entries: Mapping[str, str]
    """Each entry of the state, and its kind."""
    files: Mapping[str, FileRecord]
    ranks: int

    def to_bytes(self) -> bytes:
        fields = {"hash": "0" * 32, "format": FORMAT, "version": VERSION, **asdict(self)}
        rest = (json.dumps(fields, indent=2, allow_nan=False) + "\n").encode()[_HASH_END:]
        return _OPENING + xxhash.xxh3_128_hexdigest(rest).encode() + rest

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / NAME
        try:
            raw = path.read_bytes()
        except OSError as cause:
            raise DamagedError(unreadable(path, cause)) from cause
        if raw[:_HASH_END] != _OPENING + xxhash.xxh3_128_hexdigest(raw[_HASH_END:]).encode():
            raise DamagedError(f"{path} does not match its own hash")
        fields: dict[str, Any] = json.loads(raw)
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format version {fields['version']}, and this stepwell reads up to "
                f"{VERSION}; upgrade stepwell"
            )
        for name in fields["files"]:
            inside(folder, name, path)
        files = {name: FileRecord(**record) for name, record in fields["files"].items()}
        return cls(
            fields["step"], fields["metrics"], fields["entries"], files, fields.get("ranks", 1)
        )

    @classmethod
    def read_if_whole(cls, folder: Path) -> Self | None:
        """None for a folder that is damaged, or that this version of stepwell did not write."""
        try:
            return cls.read(folder)
        except CheckpointError:
            return None


def check_file(path: Path, record: FileRecord) -> None:
    try:
        if (size := path.stat().st_size) != record.size:
            raise DamagedError(f"{path} has {size:,} bytes, not {record.size:,}")
        if hash_of(path) != record.xxh3_128:
            raise DamagedError(f"{path} does not match its hash")
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause


def inside(folder: Path, name: object, index: Path) -> Path:
    """The file that `index` names. The Hub's cache links its files, so links are followed."""
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if not parts[0] or ".." in parts or ":" in parts[0] or "\0" in str(name):
        raise DamagedError(f"{index} lists {name!r}, which is outside the checkpoint")
    return folder.joinpath(*parts)


def hash_of(path: Path) -> str:
    digest, block = xxhash.xxh3_128(), memoryview(bytearray(2**20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


def unreadable(path: Path, cause: OSError) -> str:
    if isinstance(cause, FileNotFoundError):
        return f"{path} is missing"
    return f"{path} cannot be read ({cause.strerror or cause})"
