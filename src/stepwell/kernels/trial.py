"""Each kernel runs on small tensors beside the reference, before it is trusted with a model.

Compilers and drivers differ from one machine to the next, and a wrong kernel would spoil a run
without a sign. A trial waits for the device, and happens once for each kernel in a process.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.distributed.shards import world_size
from stepwell.errors import OptimizerError, warn
from stepwell.kernels.decision import Limits
from stepwell.kernels.pinned import ALIGNMENT, Slab
from stepwell.kernels.program import Extent, Pass, Program
from stepwell.kernels.protocol import Arguments, Backend, Columns, Launch, Measure
from stepwell.kernels.reference import ReferenceBackend
from stepwell.kernels.uploads import addresses_of, is_capturing
from stepwell.precision.fields import BLOCK, NARROW_WIDTHS, as_matrix
from stepwell.precision.rounding import nearest

_SHAPES = ((91, 96), (67, 75))  # whole tiles and a part of one; rows that end within a block
_REFERENCE = ReferenceBackend()


class Tried:
    """`backend` where its kernel has passed a trial, and else the reference, with a warning."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self._device = backend, device
        self._verdicts: dict[Hashable, bool] = {}

    def prepare_measure(self, grads: Sequence[Tensor], dtype: torch.dtype) -> Measure:
        return self._measuring(dtype).prepare_measure(grads, dtype)

    def decide(self, sizes: Tensor, limits: Limits) -> Tensor:
        return self._measuring(torch.float32).decide(sizes, limits)

    def prepare(self, program: Program, columns: Columns) -> Launch:
        launches = _REFERENCE.prepare(program, columns), self.backend.prepare(program, columns)
        widths = {as_matrix(weight.shape)[1] for weight in columns[1]}
        narrow = (
            sorted(widths.intersection(NARROW_WIDTHS)) if program.blocked or program.shaped else []
        )
        shapes = (*_SHAPES, *((6000 // width, width) for width in narrow))
        offloaded = any(column[0].device != self._device for column in columns[2:])

        def launch(job: Pass, columns: Columns, arguments: Arguments) -> Sequence[Tensor]:
            if (key := (job, shapes, offloaded)) not in self._verdicts:
                trial = partial(_pass_results, job, arguments.numbers, shapes, offloaded)
                self._judge(key, f"a kernel for {program.weight_dtype} weights", trial)
            return launches[self._verdicts[key]](job, columns, arguments)

        return launch

    def _measuring(self, dtype: torch.dtype) -> Backend:
        if dtype not in self._verdicts:
            self._judge(dtype, f"the norm of {dtype} gradients", partial(_measure_results, dtype))
        return self.backend if self._verdicts[dtype] else _REFERENCE

    def _judge(
        self, key: Hashable, what: str, trial: Callable[[Backend, torch.device], list[Tensor]]
    ) -> None:
        if is_capturing(self._device):
            raise OptimizerError("a kernel is new to this process; run one step before capturing")
        expected, reason = trial(_REFERENCE, self._device), "disagreed with the reference"
        try:
            passed = all(map(_agrees, trial(self.backend, self._device), expected))
        except Exception as cause:  # compilers, drivers and ptxas share no base class
            if isinstance(cause, MemoryError) or "out of memory" in str(cause).lower():
                raise  # no fault of the kernel's, which is tried again at the next step
            passed, reason = False, f"failed ({type(cause).__name__}: {cause})"
        if not passed and world_size() > 1:  # backends round differently, so replicas would drift
            raise OptimizerError(
                f"in a trial of {what} on {self._device}, Triton's {reason}; pass "
                "backend='reference' on all ranks"
            )
        self._verdicts[key] = passed
        if not passed:
            warn(
                f"using the slower reference backend for {what} on {self._device}: in a trial, "
                f"Triton's {reason}. Pass backend='reference' to choose that, or backend='triton' "
                "to skip the trial"
            )


def _agrees(ours: Tensor, expected: Tensor) -> bool:
    """A last-place difference now and then tips a stochastic rounding, or the sign of a sum."""
    scale = expected.double().nan_to_num(0, 0, 0).abs().mean().item()
    close = torch.isclose(ours.double(), expected.double(), 1e-3, 1e-3 * scale, equal_nan=True)
    return close.double().mean().item() > 0.98


def _wave(shape: Sequence[int], pace: float, device: torch.device) -> Tensor:
    """From -1 to 1, with no use of torch's generator."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float32, device=device) * pace).sin().view(*shape)


def _measure_results(dtype: torch.dtype, backend: Backend, device: torch.device) -> list[Tensor]:
    grads = [_wave(shape, 1, device).to(dtype) for shape in _SHAPES]
    sizes = backend.prepare_measure(grads, dtype)(grads, addresses_of(grads, device))
    number = sizes.new_full((), 4, dtype=torch.float32)
    return [sizes, *backend.decide(sizes, Limits(1.0, number, None, number))[:4]]


def _pass_results(
    job: Pass,
    numbers: Sequence[float],
    shapes: Sequence[tuple[int, int]],
    offloaded: bool,
    backend: Backend,
    device: torch.device,
) -> list[Tensor]:
    program, results = job.program, list[Tensor]()
    dtype = program.weights.dtype
    for shape in shapes:
        grad = (_wave(shape, 1, device) / 8).to(program.grad_dtype)
        weights = program.weights.store(_wave(shape, 2, device).to(dtype) / 1024, nearest)
        before = program.weights.load(weights).clone()
        moments = {
            moment.name: (_wave(shape, pace, device) + (0 if moment.signed else 2)).to(dtype) / 64
            for pace, moment in enumerate(program.moments, 3)
        }
        state = [*weights[1:], *(program.store.pack(moments).values() if moments else ())]
        state = [tensor.contiguous() for tensor in state]
        if offloaded:
            with Slab(sum(tensor.nbytes + ALIGNMENT for tensor in state)) as slab:
                state = [slab.zeros(t.shape, t.dtype, user=device).copy_(t) for t in state]
        columns = [[tensor] for tensor in (grad, weights[0], *state)]
        results += backend.prepare(program, columns)(job, columns, _arguments(job, numbers, grad))
        if job.result.stores:
            state = [tensor.to(device) for tensor in state]
            hidden, stored = len(weights) - 1, dict(zip(program.state, state, strict=True))
            after = program.weights.load([weights[0], *state[:hidden]])
            # A change of a few last places is all rounding, so the weight's size gives the scale.
            results += [after - before * (63 / 64), *program.store.unpack(stored, shape).values()]
    return results


def _arguments(job: Pass, numbers: Sequence[float], grad: Tensor) -> Arguments:
    (rows, columns), device, dtype = grad.shape, grad.device, job.program.weights.dtype
    sizes = {Extent.ROW: (rows, 1), Extent.COLUMN: (1, columns), Extent.ELEMENT: (rows, columns)}
    ones = torch.ones(1, 2, dtype=torch.float64, device=device)
    return Arguments(
        addresses_of([grad], device),
        ones,
        0,
        _REFERENCE.decide(ones, Limits(0.5)),
        torch.full((1,), 3.0, dtype=torch.float32, device=device),
        torch.full((1, 2), BLOCK, dtype=torch.int32, device=device),
        numbers,
        [ones.new_full((1,) * each, 0.5, dtype=kind) for kind, each in job.inputs],
        [_wave((1, *sizes[each]), 5, device).to(dtype) + 2 for each in job.elements.extents],
    )
