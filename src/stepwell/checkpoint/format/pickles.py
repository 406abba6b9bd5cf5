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

from stepwell.checkpoint.format.lazy_tensor import InMemory, OnDisk
from stepwell.checkpoint.format.manifest import DamagedError, unreadable
from stepwell.checkpoint.stores.paths import Location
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
    with _opened(path, start, length) as file:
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

    with _opened(path) as file:
        return Unpickler(file).load()


def check_archive(path: Location, start: int = 0, length: int | None = None) -> None:
    """torch writes a checksum for each record, and never reads it."""
    with _opened(path, start, length) as file:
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
    if (record := vars(data.untyped_storage()).get("_checkpoint_offset")) is None:
        raise CheckpointError(f"{path} holds a tensor without values; save it from a real device")
    offset = start + record + int(data.storage_offset()) * data.element_size()
    return OnDisk(
        data.shape, data.dtype, path, offset, None if data.is_contiguous() else data.stride()
    )


@contextmanager
def _opened(path: Location, start: int = 0, length: int | None = None) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file if length is None else io.BufferedReader(_Stretch(file, start, length))
    except OSError as cause:
        raise DamagedError(unreadable(path, cause)) from cause
    except _BROKEN as cause:
        reason = str(cause).partition("\n")[0][:120]
        raise DamagedError(f"{path} is damaged, cut short, or holds code ({reason})") from cause


class _Stretch(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(0, min(len(buffer), self._length - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
