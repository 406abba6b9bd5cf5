"""safetensors files, a piece at a time.

The safetensors library reads only local files. Its writer needs every tensor contiguous and on the
host at once, and gives no chance to hash what it writes. So the few lines of the format are here.
"""

import bisect
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import LazyTensor, OnDisk, as_copyable, memory_of
from stepwell.checkpoint.stores.chunks import SMALL
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.reading import opened, untrusted
from stepwell.distributed.shards import is_plain, local
from stepwell.errors import CheckpointError
from stepwell.kernels.layout import pieces
from stepwell.runtime.checks import check_memory

Files = dict[str, bytes | dict[str, Tensor]]
"""Contents by relative path: bytes, or the tensors of a safetensors file."""

AnyTensor = TypeVar("AnyTensor", Tensor, LazyTensor)

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}

HEADER_BYTES = 100_000_000
"""The most that the safetensors library reads."""
_PIECE = 2**21
_DIGITS = re.compile("[0-9]+")


class TensorFile(dict[str, AnyTensor]):
    """Tensors in the order in which they will be read, and metadata for their file's header."""

    def __init__(self, tensors: Mapping[str, AnyTensor], metadata: Mapping[str, str]) -> None:
        super().__init__()
        self.update(tensors)
        self.metadata = metadata


def check_storable(tensors: Mapping[str, Tensor], entry: str) -> None:
    for key, tensor in tensors.items():
        if tensor.dtype not in DTYPE_CODES:
            problem = f"safetensors has no {tensor.dtype}; keep it in another dtype"
        elif tensor.dtype is torch.float4_e2m1fn_x2 and not tensor.dim():
            problem = "safetensors has no scalar of packed fp4; give it a dimension"
        elif tensor.layout is not torch.strided or not is_plain(part := local(tensor)):
            problem = "it is sparse or wrapped; keep it as a plain tensor"
        elif lack := check_memory(part):
            problem = f"it {lack}"
        else:
            continue
        raise CheckpointError(f"cannot save {key} of {entry!r}: {problem}")


class Stream(NamedTuple):
    blocks: Iterable[bytes | memoryview]
    size: int
    """Rough. A bucket needs it to keep a huge file within its limit on parts."""


def stream_of(content: bytes | Mapping[str, Tensor | LazyTensor]) -> Stream:
    if isinstance(content, bytes):
        return Stream([content], len(content))
    return Stream(serialised(content), sum(tensor.nbytes for tensor in content.values()))


def serialised(tensors: Mapping[str, Tensor | LazyTensor]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file. The same tensors always give the same bytes."""
    is_ordered = isinstance(tensors, TensorFile)
    order = sorted(tensors, key=lambda key: _place("" if is_ordered else key, tensors[key]))
    metadata = tensors.metadata if isinstance(tensors, TensorFile) else {}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key in order:
        tensor = tensors[key]
        code, shape = DTYPE_CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":  # torch counts pairs, and safetensors values
            shape[-1] *= 2
        header[key] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_BYTES:
        raise CheckpointError(
            f"cannot save {len(order):,} tensors, such as {order[0]:.80}, in one file: its header "
            f"would pass the limit of {HEADER_BYTES:,} bytes; stack them into fewer tensors"
        )
    yield len(text).to_bytes(8, "little") + text
    for key in order:
        tensor = tensors[key]
        for part in tensor.blocks() if isinstance(tensor, LazyTensor) else [tensor]:
            yield from raw_blocks(part)


def _place(key: str, tensor: Tensor | LazyTensor) -> tuple[int, int, str, str]:
    """Wide dtypes come first, for alignment.

    Then small tensors stay together and layers in their order, so that a reader of a bucket finds
    what it needs next in what it has just fetched.
    """
    size_class = bisect.bisect_left((256, SMALL), tensor.nbytes)
    return -tensor.dtype.itemsize, size_class, _DIGITS.sub(lambda m: m[0].zfill(8), key), key


def raw_blocks(tensor: Tensor) -> Iterator[memoryview]:
    for (piece,) in pieces([as_copyable(tensor.detach())], _PIECE) if tensor.numel() else ():
        yield memory_of(piece.resolve_conj().resolve_neg().contiguous().cpu())


def read_tensors(path: Location) -> TensorFile[LazyTensor]:
    with opened(path, buffering=0) as file, untrusted(path):
        size, _ = file.seek(0, os.SEEK_END), file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, HEADER_BYTES):
            raise ValueError(f"its header would be {length:,} bytes long")
        header = json.loads(file.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        if unknown := {entry["dtype"] for entry in header.values()} - DTYPES.keys():
            raise CheckpointError(f"{path} holds {min(unknown)} tensors, which torch does not have")
        return TensorFile(_laid_out(header, path, 8 + length, size), metadata)


def checked_shape(sizes: Sequence[object]) -> torch.Size:
    """An empty tensor takes no bytes, so nothing else bounds its other sizes."""
    whole = [size for size in sizes if type(size) is int and size >= 0]
    if not len(whole) == len(sizes) <= 64 or math.prod(filter(None, whole)) >= 2**48:
        raise ValueError(f"{sizes!r:.80} is no valid shape")
    return torch.Size(whole)


def _laid_out(
    header: Mapping[str, Any], path: Location, start: int, size: int
) -> dict[str, LazyTensor]:
    """The tensors must fill the rest of the file, with no gap and no overlap."""
    tensors: dict[str, LazyTensor] = {}
    end = 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape, dtype = checked_shape(entry["shape"]), DTYPES[entry["dtype"]]
        if entry["dtype"] == "F4":
            shape = torch.Size([*shape[:-1], shape[-1] // 2])
        first, end = end, end + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [first, end]:
            raise ValueError(f"{key} is not where the header says")
        tensors[key] = OnDisk(shape, dtype, path, start + first)
    if start + end != size:
        raise ValueError(f"it has {size:,} bytes, and its header says {start + end:,}")
    return {key: tensors[key] for key in header}
