"""The address, dtype and size of thousands of tensors, in one native call.

Before every launch, an optimizer checks that each tensor is still what its tables say. From Python
each fact costs about 100 ns, which on small tensors is more than the update. torch's stable C
interface (`aoti_torch_*`) gives the same facts in a few nanoseconds each. Its handle is a pointer
to a `TensorImpl` pointer, and the private `Tensor._cdata` is that `TensorImpl` pointer.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GETTERS = (
    "get_layout",
    "get_dtype",
    "get_device_type",
    "get_device_index",
    "get_numel",
    "is_contiguous",
    "get_storage_offset",
    "get_storage_size",
    "get_data_ptr",
)
KIND = slice(0, 6)
"""The columns that are the same for two tensors of one dtype, device, size and contiguity."""
DTYPE, NUMEL, OFFSET, STORAGE_BYTES, ADDRESS = 1, 4, 6, 7, 8

# for each handle that is not null:
#     for each getter: getter(&handle, &cell), but stop after a layout other than strided
_LOOP = f"""
define void @read(ptr %handles, i64 %count, ptr %getters, ptr %cells) {{
entry:
  br label %rows
rows:
  %row = phi i64 [0, %entry], [%next_row, %row_done]
  %more_rows = icmp slt i64 %row, %count
  br i1 %more_rows, label %row_begun, label %done
row_begun:
  %handle = getelementptr i64, ptr %handles, i64 %row
  %first = getelementptr [{len(_GETTERS)} x i64], ptr %cells, i64 %row
  %tensor = load i64, ptr %handle
  %absent = icmp eq i64 %tensor, 0
  br i1 %absent, label %row_done, label %columns
columns:
  %column = phi i64 [0, %row_begun], [%next_column, %columns]
  %slot = getelementptr ptr, ptr %getters, i64 %column
  %getter = load ptr, ptr %slot
  %cell = getelementptr i64, ptr %first, i64 %column
  call i32 %getter(ptr %handle, ptr %cell)
  %next_column = add i64 %column, 1
  %more_columns = icmp slt i64 %next_column, {len(_GETTERS)}
  %layout = load i64, ptr %first
  %strided = icmp eq i64 %layout, 0
  %go_on = and i1 %more_columns, %strided
  br i1 %go_on, label %columns, label %row_done
row_done:
  %next_row = add i64 %row, 1
  br label %rows
done:
  ret void
}}
"""
_HANDLE = attrgetter("_cdata")
_engines: list[object] = []  # a function pointer does not keep its code alive


def facts_of(tensors: Iterable[Tensor]) -> NDArray[np.int64]:
    """A row for each tensor. None of them may be a subclass that overrides dispatch."""
    return _read(array("q", list(map(_HANDLE, tensors))))


def facts_of_some(tensors: Sequence[Tensor | None]) -> NDArray[np.int64]:
    """The same, with a row of zeros for each None."""
    return _read(array("q", [0 if tensor is None else tensor._cdata for tensor in tensors]))


def _read(handles: "array[int]") -> NDArray[np.int64]:
    loop, getters = _compiled()
    cells = array("q", [0]) * (len(_GETTERS) * len(handles))
    loop(*handles.buffer_info(), getters.buffer_info()[0], cells.buffer_info()[0])
    return np.ndarray((len(handles), len(_GETTERS)), np.int64, cells)


@cache
def _compiled() -> tuple[Callable[..., None], "array[int]"]:
    import llvmlite.binding as llvm

    libraries = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    path = next(each for each in libraries if each.suffix in (".so", ".dylib", ".dll"))
    library = ctypes.CDLL(str(path))
    getters = (ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p) for name in _GETTERS)

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(_LOOP), machine))
    engine.finalize_object()
    prototype = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)  # it keeps the interpreter's lock
    return prototype(engine.get_function_address("read")), array(
        "q", [g.value or 0 for g in getters]
    )
