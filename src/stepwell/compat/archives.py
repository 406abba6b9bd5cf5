"""The zip file that `torch.save` writes, a tensor at a time and with none of a pickle's code."""

import collections
import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import torch

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
}

MakeTensor = Callable[[int, torch.dtype, Sequence[int], Sequence[int]], object]
"""Takes a tensor's position in the file, its dtype, its shape and its strides."""


@dataclass(frozen=True, eq=False)
class Streamed:
    """Stands for a contiguous tensor whose bytes are made only as they are written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Callable[[], Iterable[bytes | memoryview]]


def streamed_archive(data: object) -> Iterator[bytes]:
    """The bytes of a file that `torch.load` reads as `data`, with a tensor for each `Streamed`."""
    tensors: list[Streamed] = []
    kinds = {dtype: name for name, dtype in reversed(_STORAGES.items()) if name in vars(torch)}

    class Storage(int):
        pass

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if not isinstance(value, Streamed):
                return NotImplemented
            tensors.append(value)
            stride = torch.empty(value.shape, device="meta").stride()
            place = Storage(len(tensors) - 1), 0, tuple(value.shape), stride
            return torch._utils._rebuild_tensor_v2, (*place, False, collections.OrderedDict())

        def persistent_id(self, value: object) -> object:
            if not isinstance(value, Storage):
                return None
            tensor = tensors[value]
            kind = vars(torch)[kinds[tensor.dtype]]
            return "storage", kind, str(int(value)), "cpu", prod(tensor.shape)

    Pickler(index := io.BytesIO(), protocol=2).dump(data)
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        small = {"data.pkl": index.getvalue(), "byteorder": sys.byteorder, "version": "3\n"}
        for name, content in small.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for number, tensor in enumerate(tensors):
            record = zipfile.ZipInfo(f"archive/data/{number}")
            record.file_size = prod(tensor.shape) * tensor.dtype.itemsize
            with archive.open(record, "w") as file:
                for block in tensor.blocks():
                    file.write(block)
                    yield from pipe.drained()
    yield from pipe.drained()


def offset_in_file(tensor: torch.Tensor) -> int | None:
    """Where the storage lies of a tensor that `torch.load` put on the meta device, if anywhere."""
    offset: int | None = vars(tensor.untyped_storage()).get("_checkpoint_offset")
    return offset


def index_of(file: BinaryIO, limit: int) -> bytes | None:
    """An archive's pickle. None unless this is an uncompressed zip file that has a small one."""
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        found = [each for each in records if each.filename.partition("/")[2] == "data.pkl"]
        if not found or found[0].file_size > limit or any(each.compress_type for each in records):
            return None
        return archive.read(found[0])


def load_inertly(file: BinaryIO, index: bytes, make_tensor: MakeTensor) -> Any:
    """An archive's containers, numbers and tensors. Any other object becomes an `Inert`."""
    with zipfile.ZipFile(file) as archive:
        records = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def rebuild(storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> object:
        record, dtype = storage
        dtype = next((each for each in rest if isinstance(each, torch.dtype)), dtype)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        is_inside = not prod(shape) or (offset + span) * dtype.itemsize <= record.file_size
        if min(0, offset, *shape, *stride) < 0 or not is_inside:
            raise ValueError(f"a tensor lies outside {record.filename}")
        file.seek(record.header_offset + 26)
        start = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return make_tensor(start + offset * dtype.itemsize, dtype, shape, stride)

    known: dict[str, Any] = {
        **{f"torch.{name}": dtype for name, dtype in _STORAGES.items()},
        **{str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)},
        "torch.storage.UntypedStorage": torch.uint8,
        "torch._utils._rebuild_tensor_v2": rebuild,
        "torch._utils._rebuild_tensor_v3": rebuild,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "collections.OrderedDict": collections.OrderedDict,
        "collections.Counter": collections.Counter,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return known.get(f"{module}.{name}", Inert)

        def persistent_load(self, place: Any) -> Any:
            return records[f"data/{place[2]}"], place[1]

    return Unpickler(io.BytesIO(index)).load()


class Inert:
    """Takes whatever a pickle does to build an object, and keeps none of it."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore(self, *_: object) -> "Inert":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def write(self, block: Any) -> int:
        self._blocks.append(bytes(block))
        return len(self._blocks[-1])

    def drained(self) -> list[bytes]:
        blocks, self._blocks = self._blocks, []
        return blocks
