"""Pickles, read through an allow-list. A class of a known tool becomes an inert `Record`."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import torch

from stepwell.checkpoint.format.lazy import InMemory, OnDisk
from stepwell.checkpoint.stores.manifest import DamagedError, unreadable
from stepwell.checkpoint.stores.paths import Location, RangeFile
from stepwell.compat.archives import offset_in_file
from stepwell.errors import CheckpointError

_INERT = (
    *("deepspeed.", "transformers.", "accelerate.", "torch.distributed.checkpoint.", "pathlib."),
    *("argparse.Namespace", "torch.serialization._get_layout", "torch.torch_version."),
)
_ARRAY = np.empty(0).__reduce__()[0]
_SCALAR = np.float64().__reduce__()[0]
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhiqlBHIQLefd"},
    *((_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_BROKEN = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, RuntimeError, EOFError, ValueError),
    *(LookupError, TypeError, AttributeError, AssertionError),
)
"""All that a parser raises on bytes that are not what it expects."""


class Record:
    """Keeps an object's fields, and has none of its class's code."""

    fields: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


def load_archive(path: Location, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote to a file or a stretch of one, with `LazyTensor` for its tensors."""
    with parsing(path, start, length) as file:
        lazily, names = zipfile.is_zipfile(file), []
        if lazily:
            with zipfile.ZipFile(file) as archive:
                lazily = not any(each.compress_type for each in archive.infolist())
            file.seek(0)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        numpys = {each[1] if isinstance(each, tuple) else "" for each in _NUMPY}
        names = [name for name in names if name not in {*numpys, "numpy.ndarray", "numpy.dtype"}]
        allowed = [*_NUMPY, *((_inert(name, path), name) for name in names)]
        file.seek(0)
        with torch.serialization.safe_globals(allowed):
            data = torch.load(file, "meta" if lazily else "cpu", weights_only=True)
        return _with_stored(data, path, start)


def load_pickle(path: Location) -> Any:
    """A bare pickle without tensors, such as the index of torch's distributed checkpoints."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            known = vars(torch).get(name) if module == "torch" else None
            is_plain = known is torch.Size or isinstance(known, torch.dtype)
            return known if is_plain else _inert(f"{module}.{name}", path)

    with parsing(path) as file:
        return Unpickler(file).load()


def check_archive(path: Location, start: int = 0, length: int | None = None) -> None:
    """torch writes a checksum for each record, and never reads it."""
    with parsing(path, start, length) as file:
        if file.read(2) == b"\x80\x02":  # the format before torch 1.6, which has no checksums
            load_archive(path, start, length)
            return
        with zipfile.ZipFile(file) as archive:
            for record in (each for each in archive.infolist() if each.CRC):
                with archive.open(record) as content:
                    while content.read(2**20):
                        pass


def _inert(name: str, path: Location) -> type:
    if not name.startswith(_INERT):
        raise CheckpointError(
            f"{path} refers to {name}, which is not on the allow-list, so it is not loaded; if you "
            "trust the file, load it with torch and save its tensors alone"
        )
    return type(name.rpartition(".")[2], (Record,), {})


def _with_stored(data: Any, path: Location, start: int) -> Any:
    if isinstance(data, dict):
        return {key: _with_stored(value, path, start) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_with_stored(item, path, start) for item in data)
    if not isinstance(data, torch.Tensor):
        return data
    if not data.is_meta:
        return InMemory(data.shape, data.dtype, data.detach())
    if (record := offset_in_file(data)) is None:
        raise CheckpointError(f"{path} holds a tensor without values; save it from a real device")
    offset = start + record + int(data.storage_offset()) * data.element_size()
    return OnDisk(
        data.shape, data.dtype, path, offset, None if data.is_contiguous() else data.stride()
    )


@contextmanager
def parsing(path: Location, start: int = 0, length: int | None = None) -> Iterator[BinaryIO]:
    """Open a file, or `length` bytes of it. A parser's error in the block is `DamagedError`."""

    def fill(offset: int, buffer: memoryview) -> None:
        file.seek(start + offset)
        if len(data := file.read(len(buffer))) < len(buffer):
            raise EOFError("it ends within an archive")
        buffer[:] = data

    try:
        with path.open("rb") as file:
            yield file if length is None else io.BufferedReader(RangeFile(length, fill))
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause
    except _BROKEN as cause:
        reason = str(cause).partition("\n")[0][:120]
        raise DamagedError(f"{path} is damaged, cut short, or holds code ({reason})") from cause
