"""Compiles every kernel that optimizers launch, without a GPU, and prints what came of each.

Triton either interprets or compiles, as it is told at import, so this needs a process of its own.
"""

import json
import re
import sys
from unittest import mock

import torch
from matrix import CASES, build, small_weights
from ptx.signature import type_of
from support import run
from triton.backends.compiler import GPUTarget

from benchmarks.instructions import compiled
from stepwell.kernels import backends
from stepwell.kernels.gpu import backend
from stepwell.kernels.reference import ReferenceBackend

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}
SAMPLE = [
    ("AdamW", torch.float32, 32, 32),
    ("AdamW", torch.bfloat16, 32, 32),
    ("AdamW", torch.bfloat16, 24, 8),
    ("AdamW", torch.float16, 32, 16),
    ("CAME", torch.bfloat16, 16, 4),
    ("SGD", torch.float64, 32, 32),
]
PATTERNS = {
    "loads": r"ld\.global\.(?:v4\.b32|v2\.b64)|(?:global|buffer)_load_(?:dwordx4|b128)",
    "stores": r"st\.global\.(?:v4\.b32|v2\.b64)|(?:global|buffer)_store_(?:dwordx4|b128)",
    "long divisions": r"(?:div|rem)\.[su]64",
}


class Shadowed:
    """Asks Triton's backend for each launch too, but goes on with the reference's results."""

    def __init__(self):
        self.backends = backend.TritonBackend(), ReferenceBackend()

    def prepare_measure(self, *given):
        return both([each.prepare_measure(*given) for each in self.backends])

    def decide(self, *given):
        return both([each.decide for each in self.backends])(*given)

    def prepare(self, *given):
        return both([each.prepare(*given) for each in self.backends])


def both(functions):
    return lambda *given: [function(*given) for function in functions][-1]


def launches_of(rule, dtype, master_bits, state_bits):
    params = small_weights(dtype, [(80, 96), (4099,)])
    bits = {"state_bits": state_bits, "master_bits": master_bits}
    with mock.patch.object(backend, "launch") as launch:
        run(build(rule, params, backend="triton", **bits), [0])
    for kernel, _, warps, *arguments in (call.args for call in launch.call_args_list):
        yield kernel, warps, tuple(map(type_of, arguments))


def main(target, cases):
    torch.version.hip = "7.0" if target.backend == "hip" else None
    backends._triton = lambda _: Shadowed()
    seen = set()
    for case in cases:
        for kernel, warps, types in launches_of(*case):
            if (kernel.src, types) in seen:
                continue
            seen.add((kernel.src, types))
            result = compiled(kernel, target, warps, types)
            text = result.asm["amdgcn" if target.backend == "hip" else "ptx"]
            report = {name: len(re.findall(pattern, text)) for name, pattern in PATTERNS.items()}
            report["name"] = "{} {} {} {}/{}".format(kernel.__name__, *case)
            report["threads"] = result.metadata.num_warps * target.warp_size
            print(json.dumps({**report, "bytes": len(result.kernel)}))


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]], SAMPLE + CASES if sys.argv[2] == "all" else SAMPLE)
