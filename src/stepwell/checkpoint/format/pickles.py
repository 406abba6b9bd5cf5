"""The one reader of pickles and of `torch.save`'s files. It imports nothing, and calls no code.

Containers and numbers come back as they are, and tensors as `LazyTensor`. An object of any other
class becomes a `Record`, if its name is on the caller's allow-list.
"""

import io
import re
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from stepwell.checkpoint.format.lazy import Computed, LazyTensor, OnDisk
from stepwell.checkpoint.format.tensors import checked_shape
from stepwell.checkpoint.format.text import INDEX_BYTES, NESTING
from stepwell.checkpoint.stores.paths import Location, RangeFile
from stepwell.checkpoint.stores.reading import opened, untrusted
from stepwell.compat.archives import STORAGES, BoundedUnpickler
from stepwell.distributed.regions import Region
from stepwell.errors import CheckpointError

ANY_CLASS = re.compile(".*", re.DOTALL)
_TOOLS = re.compile(
    r"(deepspeed|transformers|accelerate|pathlib|torch\.distributed\.checkpoint)\..*"
    r"|argparse\.Namespace|torchao\.optim\..*"
)
_UNDERSTOOD = re.compile(
    r"torch\._utils\._rebuild_(tensor_v[23]|parameter(_with_state)?|meta_tensor_no_storage)"
    r"|torch\._utils\._rebuild_wrapper_subclass"
    r"|torch\.(Tensor|device|_tensor\._rebuild_from_type_v2|nn\.parameter\.Parameter)"
    r"|torch\.(serialization\._get_layout|torch_version\.TorchVersion)"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))"
)
_DTYPES: dict[str, torch.dtype] = {
    **{f"torch.{name}": dtype for name, dtype in STORAGES.items()},
    **{f"torch.{n}": each for n, each in vars(torch).items() if isinstance(each, torch.dtype)},
    "torch.storage.UntypedStorage": torch.uint8,
}
_COPIES: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.bytes": bytes,
    "builtins.bytearray": bytearray,
    "torch.Size": torch.Size,
    "_codecs.encode": lambda text: str.encode(text, "latin1"),
}
_OLD_FORMAT = b"\x80\x02\x8a\x0a"
"""How the files of torch 1.5 and earlier begin: with a pickle of their ten-byte mark."""


class Record:
    """Keeps what a pickle gives an object, and has none of its class's code."""

    name = ""
    arguments: tuple[Any, ...] = ()
    fields: Any = None

    def __new__(cls, *arguments: object, **_: object) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def _ignore(self, *_: object) -> "Record":
        return self

    __call__ = __setitem__ = append = extend = add = _ignore


class _Storage(NamedTuple):
    size: int
    place: int | Callable[[], torch.Tensor]
    """Where it begins in the file, or how to decompress it."""


class _Unpickler(BoundedUnpickler):
    def __init__(self, file: BinaryIO, size: int, path: Location, allowed: re.Pattern[str]) -> None:
        super().__init__(file, size)
        self._path, self._allowed = path, allowed
        self.dtypes: dict[str, torch.dtype] = {}
        """Of each storage that the pickle refers to."""

    def find_class(self, module: str, name: str) -> Any:
        name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if name in _DTYPES:
            return _DTYPES[name]
        if name in _COPIES:
            return partial(self._copy, _COPIES[name])
        if not (_UNDERSTOOD.fullmatch(name) or self._allowed.fullmatch(name)):
            raise CheckpointError(
                f"{self._path} refers to {name:.200}, which is not on the allow-list, so it is not "
                "loaded; if you trust the file, load it with torch and save its tensors alone"
            )
        self.spend(16)
        return type("Record", (Record,), {"name": name})

    def persistent_load(self, place: Any) -> Any:
        self.dtypes[place[2]] = place[1]
        return place[2], place[1]

    def build(self, instance: object, state: object) -> None:
        if isinstance(instance, Record):
            instance.fields = state

    def _copy(self, kind: Callable[..., object], *arguments: Any) -> object:
        self.spend(sum(map(len, arguments[:1])))
        return kind(*arguments[:1])

    def resolved(self, data: Any, storages: Mapping[str, _Storage], depth: int = 0) -> Any:
        """With tensors and NumPy's values in place of their records."""
        self.spend(1)
        if depth > NESTING:
            raise ValueError(f"it is nested over {NESTING} levels deep")
        if isinstance(data, dict):
            items = {key: self.resolved(each, storages, depth + 1) for key, each in data.items()}
            return Counter(items) if type(data) is Counter else items
        if type(data) in (list, tuple):
            return type(data)([self.resolved(each, storages, depth + 1) for each in data])
        match isinstance(data, Record) and data.name.rpartition(".")[2]:
            case "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return self._tensor(storages, *data.arguments)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self.resolved(data.arguments[0], storages, depth + 1)
            case "_rebuild_from_type_v2":
                rebuild, kind, arguments, fields = data.arguments
                if rebuild.name.endswith("_wrapper_subclass"):  # its values are in its fields
                    (record := kind()).fields = self.resolved(fields, storages, depth + 1)
                    return record
                return self.resolved(rebuild(*arguments), storages, depth + 1)
            case "_rebuild_meta_tensor_no_storage":
                raise CheckpointError(
                    f"{self._path} holds a tensor without values; save it from a real device"
                )
            case "_reconstruct" | "scalar" if data.name.startswith("numpy."):
                return self._array(data)
        return data

    def _tensor(
        self, storages: Mapping[str, _Storage], storage: Any, first: int, *rest: Any
    ) -> LazyTensor:
        (size, place), shape = storages[storage[0]], checked_shape(rest[0])
        dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage[1])
        region = Region(tuple(shape), tuple(checked_shape([n])[0] for n in rest[1]), first)
        # An expanded tensor has more elements than its storage, but no real one has very many.
        is_absurd = shape.numel() * dtype.itemsize > max(size, 2**28) or first < 0
        if is_absurd or (shape.numel() and region.end * dtype.itemsize > size):
            raise ValueError("a tensor lies outside its storage")
        if not isinstance(place, int):
            return Computed(shape, dtype, lambda: region.within(place().view(dtype)))
        stride = None if region.stride == Region.whole(shape).stride else region.stride
        return OnDisk(shape, dtype, self._path, place + first * dtype.itemsize, stride)

    def _array(self, record: Record) -> Any:
        if record.fields is None:
            shape, by_columns, (kind, raw) = None, False, record.arguments
        else:
            _, shape, kind, by_columns, raw = record.fields
        if not isinstance(raw, bytes):  # an array of objects
            return record
        self.spend(len(raw))
        flat = np.frombuffer(raw, np.dtype(kind.fields[1] + kind.arguments[0])).copy()
        return flat[0] if shape is None else flat.reshape(shape, order="F" if by_columns else "C")


def load_archive(
    path: Location, start: int = 0, length: int | None = None, allowed: re.Pattern[str] = _TOOLS
) -> Any:
    """What `torch.save` wrote to a file, or to `length` bytes of it."""
    with parsing(path, start, length) as file:
        if _is_old_format(file):
            return _load_old_format(file, start, partial(_Unpickler, path=path, allowed=allowed))
        with zipfile.ZipFile(file) as archive:
            index = _index_of(archive)
            records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        unpickler = _Unpickler(io.BytesIO(index), len(index), path, allowed)
        data, storages = unpickler.load(), {}
        inflate = lru_cache(maxsize=1)(partial(_inflated, path, start, length))
        for key in unpickler.dtypes:
            if (record := records[f"data/{key}"]).compress_type:
                storages[key] = _Storage(record.file_size, partial(inflate, record.filename))
            else:
                file.seek(record.header_offset + 26)
                skipped = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                if skipped + record.file_size > file.seek(0, io.SEEK_END):
                    raise EOFError(f"it ends within {record.filename}")
                storages[key] = _Storage(record.file_size, start + skipped)
        return unpickler.resolved(data, storages)


def load_pickle(path: Location) -> Any:
    """A bare pickle without tensors, such as the index of torch's distributed checkpoints."""
    with parsing(path) as file:
        size, _ = file.seek(0, io.SEEK_END), file.seek(0)
        return _Unpickler(file, size, path, _TOOLS).load()


def check_archive(path: Location, start: int = 0, length: int | None = None) -> None:
    """torch writes a checksum for each record, and never reads it. Its old format has none."""
    with parsing(path, start, length) as file:
        if _is_old_format(file):
            load_archive(path, start, length)
            return
        with zipfile.ZipFile(file) as archive:
            _index_of(archive)
            for record in (each for each in archive.infolist() if each.CRC):
                with archive.open(record) as content:
                    while content.read(2**20):
                        pass


def mentions(path: Location, word: str) -> bool:
    """Whether the file is a zip archive whose pickle has `word` in it."""
    with parsing(path) as file:
        if file.read(2) != b"PK":
            return False
        with zipfile.ZipFile(file) as archive:
            return word.encode() in _index_of(archive)


@contextmanager
def parsing(path: Location, start: int = 0, length: int | None = None) -> Iterator[BinaryIO]:
    """Open a file, or `length` bytes of it. A parser's error in the block is `DamagedError`."""

    def fill(offset: int, buffer: memoryview) -> None:
        file.seek(start + offset)
        if len(data := file.read(len(buffer))) < len(buffer):
            raise EOFError("it ends within an archive")
        buffer[:] = data

    with opened(path) as file, untrusted(path):
        yield file if length is None else io.BufferedReader(RangeFile(length, fill))


def _is_old_format(file: BinaryIO) -> bool:
    opening, _ = file.read(len(_OLD_FORMAT)), file.seek(0)
    return opening == _OLD_FORMAT


def _load_old_format(file: BinaryIO, start: int, make: Callable[..., _Unpickler]) -> Any:
    """Three pickles about the format, the data, the storages' keys, and then the storages."""
    size, _ = file.seek(0, io.SEEK_END), file.seek(0)
    unpicklers = [make(file, min(size, 2**19)) for _ in range(5)]
    *_, data, keys = (each.load() for each in unpicklers)
    storages = {}
    for key in keys:
        length = int.from_bytes(file.read(8), "little") * unpicklers[3].dtypes[key].itemsize
        storages[key] = _Storage(length, start + file.tell())
        if file.seek(length, io.SEEK_CUR) > size:
            raise EOFError("it ends within a tensor")
    return unpicklers[3].resolved(data, storages)


def _index_of(archive: zipfile.ZipFile) -> bytes:
    """The archive's pickle. Records that overlap, or inflate beyond reason, are refused."""
    records = archive.infolist()
    assert archive.fp is not None
    if sum(each.file_size for each in records) > 100 * archive.fp.seek(0, io.SEEK_END) + 2**28:
        raise ValueError("it unfolds to far more than its size")
    (record,) = (each for each in records if each.filename.partition("/")[2] == "data.pkl")
    if record.file_size > INDEX_BYTES:
        raise ValueError(f"its pickle is over the limit of {INDEX_BYTES:,} bytes")
    return archive.read(record)


def _inflated(path: Location, start: int, length: int | None, name: str) -> torch.Tensor:
    with parsing(path, start, length) as file, zipfile.ZipFile(file) as archive:
        return torch.frombuffer(bytearray(archive.read(name) or bytes(16)), dtype=torch.uint8)
