"""Running a kernel on as many threads as torch uses.

After a backward pass torch's OpenMP threads spin for some milliseconds, and threads of our own
would fight them for the cores. So kernels run on those very threads. Plain threads serve where
there is no OpenMP, and after a fork, which its threads do not survive.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import torch

Kernel = Callable[[int], None]
"""A C function of one address. It returns when it finds nothing left to do."""

_IMPORTED_BY = os.getpid()


def run_together(kernel: Kernel, job: int, useful: int) -> None:
    """Call `kernel(job)` on torch's number of threads, or only the `useful` ones, and wait."""
    if useful == 1 or (threads := min(useful, torch.get_num_threads())) == 1:
        kernel(job)
        return
    if os.getpid() == _IMPORTED_BY and (parallel := _openmp_parallel()):
        parallel(kernel, job, torch.get_num_threads(), 0)  # a smaller team would end the others
        return
    helpers = [threading.Thread(target=kernel, args=[job]) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        kernel(job)
    finally:
        for helper in helpers:
            if helper.is_alive():
                helper.join()


@cache
def _openmp_parallel() -> Callable[[Kernel, int, int, int], None] | None:
    """The entry to a parallel region in the OpenMP library that torch is linked with."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__)["GOMP_parallel"]
    except AttributeError:  # a runtime without GCC's interface, such as Microsoft's
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel
