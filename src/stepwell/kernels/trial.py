"""A backend's trial run on a device, beside the reference, before it is trusted with a model."""

import math

import torch
from torch import Tensor

from stepwell.kernels.program import Extent, Pass, Program, Result
from stepwell.kernels.protocol import Arguments, Backend
from stepwell.kernels.reference import ReferenceBackend
from stepwell.rules.adam import AdamRule

_SHAPE = (91, 96)  # whole tiles, and a part of one
_SCALARS = (0.5, math.inf, 0.99, 0.1, 3.0, 1e-8, 0.9, 0.1, 0.99, 0.01)


def agrees_with_reference(backend: Backend, device: torch.device) -> bool:
    """On the norm, and on two AdamW updates of a bf16 weight. This waits for the device."""
    ours, expected = (_results(each, device) for each in (backend, ReferenceBackend()))
    return all(
        torch.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in zip(ours, expected, strict=True)
    )


def _results(backend: Backend, device: torch.device) -> list[Tensor]:
    program = Program(AdamRule(), torch.bfloat16, torch.bfloat16)
    job = Pass(program, AdamRule._update, Result.STORED, (Extent.PARAMETER,) * len(_SCALARS))
    wave = torch.arange(math.prod(_SHAPE), dtype=torch.float32, device=device).view(_SHAPE)
    state = [torch.zeros_like(wave, dtype=field.dtype) for field in program.state.values()]
    grad, *stored = wave.sin().bfloat16(), wave.cos().bfloat16(), *state
    columns = [[tensor] for tensor in (grad, *stored)]
    arguments = Arguments(
        wave.new_tensor([_SCALARS]), [], None, wave.new_zeros((), dtype=torch.bool)
    )
    launch = backend.prepare(program, columns)
    for _ in range(2):
        launch(job, columns, arguments)
    return [backend.prepare_measure([grad])([grad]), program.weights.load(stored), *stored[2:]]
