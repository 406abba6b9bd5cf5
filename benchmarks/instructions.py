"""Registers and instructions of AdamW's GPU kernels, compiled for sm_90. It needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import stepwell
from benchmarks.harness import parameters, table
from stepwell.kernels import reference
from stepwell.kernels.gpu import backend, frames, kernels
from stepwell.kernels.gpu.tiles import Source
from stepwell.kernels.program import Pass

H100 = GPUTarget("cuda", 90, 32)
TYPES = {"base": "i32", "owners": "*i32", "noise_keys": "*i32", "coefficients": "*fp32"}
PRECISIONS = {
    "fp32": (torch.float32, 32, 32),
    "bf16, 32/32": (torch.bfloat16, 32, 32),
    "bf16, 8/24": (torch.bfloat16, 8, 24),
    "bf16, 4/16": (torch.bfloat16, 4, 16),
}


def passes_of(work: Callable[[], object]) -> list[Pass]:
    """The passes that `work` gives to the reference backend."""
    with mock.patch.object(reference, "_launch", wraps=reference._launch) as launch:
        work()
    return list(dict.fromkeys(call.args[0] for call in launch.call_args_list))


def compiled(kernel: Any, target: GPUTarget, warps: int, types: Sequence[str]) -> Any:
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    return triton.compile(source, target, backend.compiler_options(warps, target.warp_size))


def inspected(kernel: Any, warps: int) -> tuple[int, list[str]]:
    """Its registers, and its machine instructions up to the last exit."""
    types = [TYPES.get(argument, "*i64") for argument in kernel.arg_names]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(compiled(kernel, H100, warps, types).asm["cubin"])
        usage, code = (
            subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, path], text=True)
            for flag in ("-res-usage", "-sass")
        )
    names = re.findall(r"^\s+/\*\w{4}\*/\s+(?:@!?U?P\d )?([A-Z0-9_]+)", code, re.MULTILINE)
    last = max(index for index, name in enumerate(names) if name == "EXIT")
    return int(re.findall(r"REG:(\d+)", usage)[0]), names[: last + 1]


def one_branch(
    wanted: int, source: Source, addresses: Sequence[str], tiling: frames.Tiling
) -> Iterator[frames.Frame]:
    for index, frame in enumerate(frames.frames(source, addresses, tiling)):
        if index == wanted:
            yield frame
        else:
            source.line("pass")


def branch(job: Pass, width: int, *, masked: bool) -> tuple[float, list[str]]:
    """A thread's instructions for each element, finding its tile included, and their names."""
    tiling = kernels.tiling_for(job.program, width)
    with mock.patch.object(kernels, "frames", partial(one_branch, masked)):
        _, names = inspected(kernels.pass_kernel.__wrapped__(job.elements, tiling), tiling.warps)
    elements = frames.MASKED_ELEMENTS if masked else tiling.elements / (32 * tiling.warps)
    return len(names) / elements, names


def update_pass(dtype: torch.dtype, state_bits: int, master_bits: int) -> Pass:
    bits = {"state_bits": state_bits, "master_bits": master_bits}
    optimizer = stepwell.AdamW(parameters([(64, 64)], dtype), backend="reference", **bits)
    return passes_of(optimizer.step)[0]


def main() -> None:
    rows = []
    for name, precision in PRECISIONS.items():
        job = update_pass(*precision)
        tiling = kernels.tiling_for(job.program, 4096)
        registers, _ = inspected(kernels.pass_kernel(job.elements, tiling), tiling.warps)
        whole, names = branch(job, 4096, masked=False)
        narrow = (branch(job, width, masked=False)[0] for width in (16, 8))
        rows.append(
            [
                *(name, registers, names.count("BAR"), f"{whole:.0f}"),
                *(f"{each:.0f} ({each / whole:.2f}x)" for each in narrow),
                f"{branch(job, 4096, masked=True)[0]:.0f}",
            ]
        )
    print(f"sm_90; triton {triton.__version__}\n")
    table(["Precision", "Registers", "Barriers", "Aligned", "Rank 16", "Rank 8", "Masked"], rows)


if __name__ == "__main__":
    main()
