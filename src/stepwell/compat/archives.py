"""The inner parts of pickles, and of the zip file that `torch.save` writes."""

import collections
import io
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import torch

STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
}


@dataclass(frozen=True, eq=False)
class Streamed:
    """Stands for a contiguous tensor whose bytes are made only as they are written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Callable[[], Iterable[bytes | memoryview]]


def streamed_archive(data: object) -> Iterator[bytes]:
    """The bytes of a file that `torch.load` reads as `data`, with a tensor for each `Streamed`."""
    tensors: list[Streamed] = []
    kinds = {dtype: name for name, dtype in reversed(STORAGES.items()) if name in vars(torch)}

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


class BoundedUnpickler(pickle._Unpickler):
    """An unpickler whose time and memory are bounded by the `size` of its input.

    The one in C allocates whatever a memo's index asks for, and hashes a tuple that holds another
    twice, forty levels deep, for ever. A subclass decides what `find_class` gives, and what
    `build` does with an object's state.
    """

    stack: list[Any]
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, file: BinaryIO, size: int) -> None:
        super().__init__(file, encoding="latin1")
        self._size, self._budget = size, 16 * size + 100_000
        self._tuples: dict[int, tuple[int, int]] = {}
        """By id: how many items a tuple has at all levels, and how many levels."""

    def spend(self, items: int) -> None:
        """Count the items of a copy. A pickle can ask for any number of copies of one object."""
        self._budget -= items
        if self._budget < 0:
            raise pickle.UnpicklingError("it unfolds to far more than its size")

    def build(self, instance: object, state: object) -> None:
        raise NotImplementedError

    def _load_build(self) -> None:
        state = self.stack.pop()
        self.build(self.stack[-1], state)

    def _weigh_tuple(self) -> None:
        items = self.stack[-1]
        inner = [self._tuples.get(id(each), (0, 0)) for each in items if type(each) is tuple]
        weight = len(items) + sum(each for each, _ in inner)
        depth = 1 + max((each for _, each in inner), default=0)
        if weight > self._size or depth > 100:
            raise pickle.UnpicklingError("its tuples are nested too deeply")
        self._tuples[id(items)] = weight, depth


def _weighing(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_weigh(unpickler: BoundedUnpickler) -> None:
        load(unpickler)
        unpickler._weigh_tuple()

    return load_and_weigh


_DISPATCH: Any = BoundedUnpickler.dispatch
_DISPATCH[pickle.BUILD[0]] = BoundedUnpickler._load_build
for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
    _DISPATCH[_code] = _weighing(_DISPATCH[_code])
for _code in pickle.BYTEARRAY8 + pickle.EXT1 + pickle.EXT2 + pickle.EXT4:
    del _DISPATCH[_code]


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def write(self, block: Any) -> int:
        self._blocks.append(bytes(block))
        return len(self._blocks[-1])

    def drained(self) -> list[bytes]:
        blocks, self._blocks = self._blocks, []
        return blocks
