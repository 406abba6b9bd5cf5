"""Compiles the kernels that optimizers ask for, without a GPU, and prints what came of each.

Triton either interprets or compiles, as it is told at import, so this needs a process of its own.
"""

import json
import re
import sys

import torch
from matrix import CASES, build, small_weights
from support import DTYPES, run

from benchmarks.instructions import compiled, passes_of
from stepwell.kernels.gpu import kernels, statistics
from stepwell.kernels.program import Result


def report(name, kernel, arch, warps=4, **types):
    code = compiled(kernel, arch, warps, **types).asm
    wide = re.findall(r"(ld|st)\.global\.(?:v4\.b32|v2\.b64)", code["ptx"])
    counts = {"loads": wide.count("ld"), "stores": wide.count("st"), "bytes": len(code["cubin"])}
    divisions = len(re.findall(r"(?:div|rem)\.[su]64", code["ptx"]))
    print(json.dumps({"name": name, "long divisions": divisions, **counts}))


def main(arch, every):
    sample = [("AdamW", dtype, 32, 32) for dtype in (torch.float32, torch.bfloat16)]
    sample += [("AdamW", torch.bfloat16, 24, 8), ("AdamW", torch.float16, 32, 16)]
    sample += [("CAME", torch.bfloat16, 16, 4)]
    report("totals", statistics.totals_kernel(), arch)
    for dtype in DTYPES:
        tiling = kernels.MEASURE_TILING
        report(f"measure {dtype}", kernels.measure_kernel(dtype), arch, tiling.warps)
    seen = set()
    for rule, dtype, master_bits, state_bits in CASES if every else sample:
        params = small_weights(dtype, [(80, 96), (4099,)])
        bits = {"state_bits": state_bits, "master_bits": master_bits}
        optimizer = build(rule, params, backend="reference", **bits)
        for job in passes_of(lambda optimizer=optimizer: run(optimizer, [0])):
            result = Result.VALUES if job.result is Result.MARGINS else job.result
            if (elements := job.elements._replace(result=result)) in seen:
                continue
            seen.add(elements)
            numbers = "*fp64" if job.program.weights.dtype == torch.float64 else "*fp32"
            results = {Result.STORED: "*i64", Result.VALUES: numbers}.get(result, "*fp64")
            tiling = kernels.tiling_for(job.program, 96)
            name, kernel = (
                f"{rule} {dtype} {state_bits}/{master_bits}",
                kernels.pass_kernel(elements, tiling),
            )
            report(name, kernel, arch, tiling.warps, results=results, floats=numbers)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "all")
