"""From LLVM's code to functions in this process."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import llvmlite
import torch
from llvmlite import binding as llvm

from stepwell.jit.disk_cache import cached

_LEFT_OUT = {"AVX2": "-avx512f", "DEFAULT": "-sse3", "NO AVX": "-sse3"}
"""What x86 code may not use at each of torch's capabilities. Later extensions go with it."""

_engines: list[object] = []  # a function pointer does not keep its code alive


class Target(NamedTuple):
    triple: str
    processor: str
    features: str
    converts_fp16: bool


@cache
def target() -> Target:
    """This processor, with the vectors that torch uses, so `ATEN_CPU_CAPABILITY` limits both."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, processor = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not triple.startswith("x86"):
        return Target(triple, processor, "", converts_fp16=True)
    found = llvm.get_host_cpu_features()
    left_out = _LEFT_OUT.get(torch.backends.cpu.get_cpu_capability(), "")
    features = ",".join(filter(None, [found.flatten(), left_out]))
    return Target(triple, processor, features, found["f16c"] and left_out != "-sse3")


def loaded(work: object, code: Callable[[], str]) -> Callable[[str], int]:
    """A module, as its functions' addresses by name. The repr of `work` must fix its `code`."""
    key = repr((work, target(), llvmlite.__version__, llvm.llvm_version_info))
    machine_code = cached(key, lambda: _compiled(code()))
    engine = llvm.create_mcjit_compiler(_parsed(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    _engines.append(engine)
    return cast(Callable[[str], int], engine.get_function_address)


def _machine() -> Any:
    triple, processor, features, _ = target()
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, 3, jit=True)


def _parsed(code: str) -> Any:
    module = llvm.parse_assembly(code, llvm.create_context())
    module.triple = target().triple
    return module


def _compiled(code: str) -> bytes:
    machine, module = _machine(), _parsed(code)
    module.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
