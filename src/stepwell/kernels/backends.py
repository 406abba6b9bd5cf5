"""Which backend runs on which device."""

from functools import cache
from importlib.util import find_spec

import torch

from stepwell.errors import OptimizerError, warn
from stepwell.jit import disk_cache  # noqa: F401  (it notes when stepwell is imported)
from stepwell.kernels.cpu import threads  # noqa: F401  (it must load before any fork)
from stepwell.kernels.protocol import Backend
from stepwell.kernels.reference import ReferenceBackend
from stepwell.kernels.trial import Tried


@cache
def backend_for(name: str, device: torch.device) -> Backend:
    """The backend called `name`, or for "auto" the fastest one that works on `device`."""
    if name == "reference":
        return ReferenceBackend()
    if name == "numba" or (name == "auto" and device.type == "cpu"):
        return _numba(device)
    if name == "triton":
        return _triton(device)
    return tried_triton_or_reference(device)


def tried_triton_or_reference(device: torch.device) -> Backend:
    try:
        return Tried(_triton(device), device)
    except OptimizerError as cause:
        reason = str(cause).partition(";")[0]
    warn(
        f"using the slower reference backend on {device}: {reason}. Pass backend='reference' to "
        "choose that, or backend='triton' to see the error"
    )
    return ReferenceBackend()


def _numba(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise OptimizerError(f"the CPU's kernels do not run on {device}; use backend='auto'")
    from stepwell.kernels.cpu.backend import CpuBackend  # loading LLVM is slow

    return CpuBackend()


def _triton(device: torch.device) -> Backend:
    elsewhere = OptimizerError(f"Triton's kernels do not run on {device}; use backend='auto'")
    if device.type not in ("cuda", "cpu"):
        raise elsewhere
    if find_spec("triton") is None:
        raise OptimizerError("Triton is not installed; run: pip install triton")
    from stepwell.kernels.gpu.backend import TritonBackend, runs_on_the_host

    if runs_on_the_host() and device.type == "cuda":
        raise OptimizerError(
            "Triton's interpreter cannot follow CUDA pointers; unset TRITON_INTERPRET"
        )
    if not runs_on_the_host() and device.type == "cpu":
        raise elsewhere
    return TritonBackend()
