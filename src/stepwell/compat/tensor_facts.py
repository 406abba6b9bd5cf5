"""The address, dtype and size of thousands of tensors, in one native call.

Before every launch, an optimizer checks that each tensor is still what its tables say. From Python
each fact costs over 100 ns, which on small tensors is more than the update. torch's stable C
interface (`aoti_torch_*`) gives the same facts in a few nanoseconds each. Its handle is the address
of a `TensorImpl` pointer, and each Python tensor holds such a pointer: the private `Tensor._cdata`.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Fact(IntEnum):
    """The columns of a row of facts. Those from `LAYOUT` to `DATA_PTR` are named as torch's are."""

    TYPE = 0
    LAYOUT = 1
    DTYPE = 2
    DEVICE_INDEX = 3
    NUMEL = 4
    IS_CONTIGUOUS = 5
    STORAGE_OFFSET = 6
    STORAGE_SIZE = 7
    DATA_PTR = 8


EMPTY = 16
"""The address of a gradient without elements. Address 0 says that there is no gradient."""

_ROW = f"[{len(Fact)} x i64]"


def _cell(name: str, table: str, fact: Fact) -> str:
    return (
        f"%{name}.at = getelementptr {_ROW}, ptr %{table}, i64 %row, i64 {fact.value}\n"
        f"  %{name} = load i64, ptr %{name}.at"
    )


# read: for each object, note its type. If that is the expected type, and so a tensor's, call each
# getter on it, but stop after a layout other than strided, for which the others would fail.
#
# locate: for each row, write 0 if the object was None. Otherwise return false unless the facts
# before STORAGE_OFFSET are as expected and the storage holds every element, and write the address.
_SOURCE = f"""
define void @read(ptr %objects, ptr %expected, ptr %found, i64 %count, ptr %getters,
                  i64 %type_place, i64 %handle_place) {{
entry:
  br label %rows
rows:
  %row = phi i64 [0, %entry], [%next_row, %row_done]
  %more_rows = icmp slt i64 %row, %count
  br i1 %more_rows, label %row_begun, label %done
row_begun:
  %object.at = getelementptr ptr, ptr %objects, i64 %row
  %object = load ptr, ptr %object.at
  %handle = getelementptr i8, ptr %object, i64 %handle_place
  %type.at = getelementptr i8, ptr %object, i64 %type_place
  %type = load i64, ptr %type.at
  %cells = getelementptr {_ROW}, ptr %found, i64 %row
  store i64 %type, ptr %cells
  {_cell("wanted", "expected", Fact.TYPE)}
  %is_tensor = icmp eq i64 %type, %wanted
  br i1 %is_tensor, label %columns, label %row_done
columns:
  %column = phi i64 [1, %row_begun], [%next_column, %columns]
  %getter.at = getelementptr ptr, ptr %getters, i64 %column
  %getter = load ptr, ptr %getter.at
  %cell = getelementptr i64, ptr %cells, i64 %column
  store i64 0, ptr %cell
  call i32 %getter(ptr %handle, ptr %cell)
  %next_column = add i64 %column, 1
  %more_columns = icmp slt i64 %next_column, {len(Fact)}
  {_cell("layout", "found", Fact.LAYOUT)}
  %is_strided = icmp eq i64 %layout, 0
  %go_on = and i1 %more_columns, %is_strided
  br i1 %go_on, label %columns, label %row_done
row_done:
  %next_row = add i64 %row, 1
  br label %rows
done:
  ret void
}}

define i64 @locate(ptr %expected, ptr %found, i64 %count, ptr %itemsizes, ptr %addresses,
                   i64 %none_type) {{
entry:
  br label %rows
rows:
  %row = phi i64 [0, %entry], [%next_row, %row_done]
  %more_rows = icmp slt i64 %row, %count
  br i1 %more_rows, label %row_begun, label %done
row_begun:
  {_cell("type", "found", Fact.TYPE)}
  %is_missing = icmp eq i64 %type, %none_type
  br i1 %is_missing, label %row_done, label %check
check:
  %wanted.at = getelementptr {_ROW}, ptr %expected, i64 %row
  %wanted = load i{64 * Fact.STORAGE_OFFSET}, ptr %wanted.at, align 8
  %kind = load i{64 * Fact.STORAGE_OFFSET}, ptr %type.at, align 8
  %is_alike = icmp eq i{64 * Fact.STORAGE_OFFSET} %kind, %wanted
  {_cell("numel", "found", Fact.NUMEL)}
  {_cell("offset", "found", Fact.STORAGE_OFFSET)}
  {_cell("room", "found", Fact.STORAGE_SIZE)}
  {_cell("data", "found", Fact.DATA_PTR)}
  %itemsize.at = getelementptr i64, ptr %itemsizes, i64 %row
  %itemsize = load i64, ptr %itemsize.at
  %start = mul i64 %offset, %itemsize
  %length = mul i64 %numel, %itemsize
  %end = add i64 %start, %length
  %is_inside = icmp sle i64 %end, %room
  %is_not_null = icmp sgt i64 %data, %start
  %has_memory = and i1 %is_inside, %is_not_null
  %is_empty = icmp eq i64 %numel, 0
  %is_readable = or i1 %has_memory, %is_empty
  %fits = and i1 %is_alike, %is_readable
  %place = select i1 %is_empty, i64 {EMPTY}, i64 %data
  br i1 %fits, label %row_done, label %refuse
row_done:
  %address = phi i64 [0, %row_begun], [%place, %check]
  %address.at = getelementptr i64, ptr %addresses, i64 %row
  store i64 %address, ptr %address.at
  %next_row = add i64 %row, 1
  br label %rows
refuse:
  ret i64 0
done:
  ret i64 1
}}
"""


class Facts:
    """What some tensors were when this was made, to compare others with. It keeps none alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._native, self._count = _native(), len(tensors)
        self.expected = array("q", [0]) * (len(Fact) * len(tensors))
        self.expect(Fact.TYPE, [id(type(tensor)) for tensor in tensors])
        self._found = self.expected[:]
        self._tables = self.expected.buffer_info()[0], self._found.buffer_info()[0], self._count
        self._types = set(map(type, tensors))  # so that no other class takes one's address
        self._read(tuple(tensors))
        self.expected[:] = self._found

    def column(self, fact: Fact) -> "array[int]":
        return self.expected[fact :: len(Fact)]

    def expect(self, fact: Fact, values: Sequence[int]) -> None:
        if values:
            self.expected[fact :: len(Fact)] = array("q", values)

    def hold_for(self, objects: tuple[Any, ...]) -> bool:
        """Whether `objects` are tensors with every fact the same, their addresses included."""
        self._read(objects)
        return self._found == self.expected

    def addresses_of(
        self, objects: tuple[Any, ...], itemsizes: "array[int]"
    ) -> "array[int] | None":
        """Where `objects` are, if each is None or is like its tensor and has memory behind it."""
        self._read(objects)
        addresses = itemsizes[:]
        places = itemsizes.buffer_info()[0], addresses.buffer_info()[0]
        return addresses if self._native.locate(*self._tables, *places, _NONE_TYPE) else None

    def _read(self, objects: tuple[Any, ...]) -> None:
        if len(objects) != self._count:
            raise ValueError(f"there are {len(objects)} objects, but facts of {self._count}")
        native = self._native
        native.read(id(objects) + native.items_place, *self._tables, *native.constants)


_NONE_TYPE = id(type(None))


class _Native(NamedTuple):
    read: Callable[..., None]
    locate: Callable[..., int]
    items_place: int
    constants: tuple[int, int, int]
    getters: object
    """Their table's address does not keep it alive."""


@cache
def _native() -> _Native:
    from stepwell.jit.llvm import loaded  # loading LLVM is slow

    libraries = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    library = ctypes.CDLL(str(next(p for p in libraries if p.suffix in (".so", ".dylib", ".dll"))))
    getters = array("q", [0])
    for fact in list(Fact)[1:]:
        name = f"aoti_torch_{'' if fact is Fact.IS_CONTIGUOUS else 'get_'}{fact.name.lower()}"
        getters.append(ctypes.cast(library[name], ctypes.c_void_p).value or 0)

    address_of = loaded(_SOURCE, lambda: _SOURCE)
    read, locate = (  # as Python's own functions do, these keep the interpreter's lock
        ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(address_of(name))
        for name, count in (("read", 7), ("locate", 6))
    )
    sample = torch.empty(0, device="cpu")
    places = _place(sample, id(Tensor)), _place(sample, sample._cdata)
    constants = getters.buffer_info()[0], *places
    return _Native(read, locate, _place((sample,), id(sample)), constants, getters)


def _place(holder: object, pointer: int) -> int:
    """Where in objects of this kind that pointer lies. It is looked for, not assumed."""
    size = type(holder).__basicsize__ + type(holder).__itemsize__
    words = list((ctypes.c_int64 * (size // 8)).from_address(id(holder)))
    if words.count(pointer) != 1:
        raise RuntimeError(
            f"stepwell cannot read tensors under this Python and torch {torch.__version__}; "
            "upgrade stepwell, or use a version of torch that its README names"
        )
    return 8 * words.index(pointer)
