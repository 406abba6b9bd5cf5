"""Reading files that may be missing, damaged or forged. Whatever is wrong is a `DamagedError`."""

import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.errors import CheckpointError, StepwellError

_MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, struct.error, EOFError),
    *(ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError),
    *(RuntimeError, MemoryError, StopIteration),
)
"""All that code raises when it trusts the form of its input."""


@contextmanager
def untrusted(path: object, error: type[CheckpointError] = DamagedError) -> Iterator[None]:
    """For a block that takes what it reads from `path` to have the documented form."""
    try:
        yield
    except (StepwellError, torch.OutOfMemoryError):
        raise
    except _MALFORMED as cause:
        reason = f"{type(cause).__name__}: {cause}".partition("\n")[0][:160]
        raise error(f"{path} is damaged, cut short or malformed ({reason})") from cause


@contextmanager
def opened(path: Location, buffering: int = 2**16) -> Iterator[BinaryIO]:
    """Open a regular file. A pipe or a device could keep a reader waiting for ever."""
    try:
        if isinstance(path, Path) and not path.is_file():
            path.stat()
            raise DamagedError(f"{path} is not a regular file")
        with path.open("rb", buffering) as file:
            yield file
    except FileNotFoundError as cause:
        raise DamagedError(f"{path} is missing") from cause
    except OSError as cause:
        raise DamagedError(f"{path} cannot be read ({cause.strerror or cause})") from cause


def read_exactly(path: Location, offset: int, buffer: memoryview) -> None:
    with opened(path, buffering=0) as file:
        file.seek(offset)
        while buffer:
            if not (count := file.readinto(buffer)):  # type: ignore[attr-defined]
                raise DamagedError(f"{path} is cut short")
            buffer = buffer[count:]


def read_limited(path: Location, limit: int) -> bytes:
    with opened(path) as file:
        if (size := file.seek(0, os.SEEK_END)) > limit:
            raise DamagedError(f"{path} has {size:,} bytes, over the limit of {limit:,}")
        file.seek(0)
        return file.read(size)


def streamed(path: Location, size: int = 2**24) -> Iterator[bytes]:
    """The file's bytes, `size` at a time."""
    with opened(path) as file:
        while block := file.read(size):
            yield block
