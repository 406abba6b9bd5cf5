"""The manifest: what a checkpoint holds, and a hash of every byte of it."""

import json
from dataclasses import dataclass, replace
from typing import Literal

import xxhash
from pydantic import PositiveInt, TypeAdapter

from stepwell.checkpoint.stores.paths import (
    ChangedError,
    DamagedError,
    Location,
    StoreError,
    check_name,
)
from stepwell.checkpoint.stores.reading import read_limited, untrusted
from stepwell.errors import CheckpointError

NAME = "manifest.json"
VERSION = 3
MOST_BYTES = 64 * 2**20

# The manifest's own hash covers every byte after it. Every version keeps this opening, so that a
# newer checkpoint is never taken for a damaged one.
_OPENING = b'{\n  "hash": "'
HASH_END = len(_OPENING) + 32


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str
    chunks: str = ""
    """The length and hash of each stretch of the file, as `chunks.Recorder` packs them."""


Records = dict[str, FileRecord]


@dataclass(frozen=True)
class Ranking:
    """A run's `keep_best`, by which other programs find its best checkpoints."""

    metric: str
    mode: Literal["min", "max"]
    count: PositiveInt


@dataclass(frozen=True)
class Manifest:
    step: int
    metrics: dict[str, float | None]
    entries: dict[str, str]
    """Each entry of the state, and its kind."""
    files: Records
    ranks: PositiveInt = 1
    folder: str = ""
    """The subfolder that has the files, if they are not beside the manifest."""
    version: int = VERSION
    keep_best: Ranking | None = None
    not_finite: int = 0
    """How many of the modules' tensors hold NaN or infinity."""
    added: tuple[str, ...] = ()
    """Files that a trainer's callbacks wrote after the commit. They are deleted with the rest."""
    stage: tuple[str, ...] = ()
    """The marks of the latest resume with `restart` or `strict=False` that led to it."""

    def to_bytes(self, folder: str = "") -> bytes:
        """With the files in `folder`, or beside the manifest."""
        own = _ADAPTER.dump_python(replace(self, folder=folder), exclude_defaults=True)
        fields = {"hash": "0" * 32, "format": "stepwell", "version": self.version, **own}
        text = json.dumps({**fields, "ranks": self.ranks}, indent=2, allow_nan=False) + "\n"
        if len(text) > MOST_BYTES:
            raise CheckpointError(
                f"the manifest would have {len(text):,} bytes, over the limit of {MOST_BYTES:,}; "
                "save fewer metrics or files"
            )
        rest = text.encode()[HASH_END:]
        return _OPENING + xxhash.xxh3_128_hexdigest(rest).encode() + rest

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        raw = read_limited(path := folder / NAME, MOST_BYTES)
        if raw[:HASH_END] != _OPENING + xxhash.xxh3_128_hexdigest(raw[HASH_END:]).encode():
            raise DamagedError(f"{path} does not match its own hash")
        with untrusted(path):
            if (version := (fields := json.loads(raw))["version"]) > VERSION:
                raise CheckpointError(
                    f"{folder} has format version {version}, and this stepwell reads up to "
                    f"{VERSION}; upgrade stepwell"
                )
            manifest = _ADAPTER.validate_python(fields)
        for name in (*manifest.files, *manifest.entries, manifest.folder or "."):
            check_name(name, path)
        return manifest

    @classmethod
    def read_if_whole(cls, folder: Location) -> "Manifest | None":
        """None for a folder that is damaged, or that this version of stepwell did not write."""
        try:
            return cls.read(folder)
        except (StoreError, ChangedError):
            raise
        except CheckpointError:
            return None


_ADAPTER = TypeAdapter(Manifest)
