"""Makes the Triton backend take CPU tensors, and run its kernels on the PTX executor."""

import os
from functools import cache

import torch

from ptx.machine import run
from ptx.parser import parse
from ptx.signature import type_of

os.environ["TRITON_INTERPRET"] = "0"  # before Triton is imported


def pytest_configure():
    from stepwell.kernels.gpu import backend

    backend.launch, backend.runs_on_the_host = launch, lambda: True


def launch(kernel, programs, warps, *arguments):
    code = compiled(kernel, tuple(map(type_of, arguments)), warps)
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    for program in range(programs):
        run(code, program, 32 * warps, values)


@cache
def compiled(kernel, types, warps):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from stepwell.kernels.gpu.backend import compiler_options

    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    return parse(
        triton.compile(source, GPUTarget("cuda", 90, 32), compiler_options(warps)).asm["ptx"]
    )
