"""A device of torch's own kind, "lean", with the faults of Apple's GPUs and of Intel's Arc A.

Its tensors are plain ones in host memory, and the CPU's kernels do its work. It has no float64, not
even for the far end of a copy. It refuses to mix with the host's tensors, scalars apart, and a copy
that does not block gives rubbish. Importing this changes torch for the rest of the process.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("lean")
DEVICE, CPU = torch.device("lean", 0), torch.device("cpu")
aten, _AS_CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _alias(tensor, device, alias=None):
    """The same memory, on `device`. An empty tensor gets its own on the host, which can grow."""
    if tensor.dtype == torch.float64:
        raise TypeError("this device has no float64")
    if device == CPU and not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.owner = memory
    if device == CPU:
        alias = torch.empty(0, dtype=tensor.dtype)
    elif alias is None:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, alias, storage, *place)
    return alias


def _is_here(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _run(operation, *args, **named):
    originals = {}

    def to_host(value):
        if _is_here(value):
            originals[id(alias := _alias(value, CPU))] = value
            return alias
        if isinstance(value, torch.Tensor) and value.dim() and operation is not aten.index.Tensor:
            raise RuntimeError(f"{operation} got tensors on two devices")
        return CPU if isinstance(value, torch.device) else value

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = originals.get(id(value))
        is_kept = original is not None and original.shape == value.shape
        return original if is_kept else _alias(value, DEVICE, original)

    args, named = tree_map(to_host, (args, named))
    given = zip(operation._schema.arguments, args, strict=False)
    if any(str(each.type) == "Tensor" and not torch.is_tensor(value) for each, value in given):
        operation = operation.overloadpacket  # torch has unwrapped a number
    return tree_map(back, operation(*args, **named))


def _copy(target, source, non_blocking=False):
    if _is_here(source) and target.dtype == torch.float64:
        raise TypeError("this device has no float64 to convert to")
    to, values = (_alias(each, CPU) if _is_here(each) else each for each in (target, source))
    if non_blocking and _is_here(target) != _is_here(source):
        to.zero_()
    else:
        to.copy_(values)
    return target


_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_library = torch.library.Library("aten", "IMPL")
_library.impl("copy_", _copy, "PrivateUse1")
for _name in torch._C._dispatch_get_all_op_names():
    _space, _, _short = _name.partition("::")
    _base, _, _overload = _short.partition(".")
    if _space != "aten" or not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CPU"):
        continue
    _operation = getattr(getattr(aten, _base), _overload or "default")
    if _base in _VIEWS or _base == "set_":
        _kernel = partial(_operation.redispatch, _AS_CPU)
    else:
        _kernel = partial(_run, _operation)
    _library.impl(_short, _kernel, "PrivateUse1")
