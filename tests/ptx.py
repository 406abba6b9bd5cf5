"""Compiles the kernels that optimizers ask for, without a GPU, and prints what came of each.

Triton either interprets or compiles, as it is told at import, so this needs a process of its own.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from matrix import CASES, build, small_weights
from support import DTYPES, run
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stepwell.kernels import reference
from stepwell.kernels.gpu import kernels
from stepwell.kernels.program import Result

POINTERS = {"owners": "*i32", "keys": "*i32", "skip": "*u1"} | dict.fromkeys(
    ["geometry", "grads", "addresses"], "*i64"
)


def passes(cases):
    found, launch = {}, reference._launch

    def record(job, *arguments):
        found[replace(job, result=Result.VALUES) if job.result is Result.MARGINS else job] = None
        return launch(job, *arguments)

    reference._launch = record
    for rule, dtype, master_bits, state_bits in cases:
        bits = {"state_bits": state_bits, "master_bits": master_bits}
        run(
            build(rule, small_weights(dtype, [(80, 96), (4099,)]), backend="reference", **bits), [0]
        )
    return list(found)


def report(name, kernel, arch, results="*fp64", numbers="*fp64"):
    types = {**POINTERS, "results": results}
    signature = {argument: types.get(argument, numbers) for argument in kernel.arg_names}
    target, options = GPUTarget("cuda", arch, 32), {"num_warps": kernels.WARPS}
    code = triton.compile(ASTSource(kernel, signature), target=target, options=options).asm
    wide = re.findall(r"(ld|st)\.global\.(?:v4\.b32|v2\.b64)", code["ptx"])
    counts = {"loads": wide.count("ld"), "stores": wide.count("st"), "bytes": len(code["cubin"])}
    print(json.dumps({"name": name, **counts}))


def main(arch, every):
    sample = [("AdamW", dtype, 32, 32) for dtype in (torch.float32, torch.bfloat16)]
    sample += [("AdamW", torch.bfloat16, 24, 8), ("AdamW", torch.float16, 32, 16)]
    sample += [(rule, torch.bfloat16, 16, 4) for rule in dict.fromkeys(case[0] for case in CASES)]
    report("totals", kernels.totals_kernel(), arch)
    for dtype in DTYPES:
        report(f"measure {dtype}", kernels.measure_kernel(dtype), arch)
    for job in passes(CASES if every else sample):
        program = job.program
        numbers = "*fp64" if program.weights.dtype == torch.float64 else "*fp32"
        results = {Result.STORED: "*i64", Result.TOTAL: "*fp64", Result.VALUES: numbers}[job.result]
        rule = type(program.rule).__name__ + "(amsgrad)" * vars(program.rule).get("amsgrad", False)
        name = f"{rule} {program.weight_dtype} {program.state_bits}/{program.master_bits}"
        report(name, kernels.pass_kernel(job), arch, results, numbers)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "all")
