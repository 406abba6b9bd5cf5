"""Which backend runs on which device."""

from functools import cache

import torch

from stepwell.errors import OptimizerError
from stepwell.kernels.cpu import threads  # noqa: F401  (it must load before any fork)
from stepwell.kernels.protocol import Backend
from stepwell.kernels.reference import ReferenceBackend

BACKENDS = ("auto", "reference", "numba")


@cache
def backend_for(name: str, device: torch.device) -> Backend:
    """The backend called `name`, or for "auto" the fastest one that runs on `device`."""
    if name == "reference" or (name == "auto" and device.type != "cpu"):
        return ReferenceBackend()
    if device.type != "cpu":
        raise OptimizerError(
            f"backend='numba' runs on the CPU, but a parameter is on {device}; use backend='auto'"
        )
    from stepwell.kernels.cpu.backend import NumbaBackend  # importing Numba is slow

    return NumbaBackend()
