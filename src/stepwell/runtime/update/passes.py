"""One step of a batch, as `stepwell.rule.Batch` describes it to a rule."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.program import Extent, InputKind, Pass, Result, widest_float
from stepwell.kernels.protocol import Arguments, Backend, Columns, Launch
from stepwell.kernels.reference import coefficients
from stepwell.kernels.uploads import addresses_of
from stepwell.precision.fields import as_matrix
from stepwell.rule import BroadcastInput, Input, Rule, Update
from stepwell.runtime.state.layout import Layout
from stepwell.runtime.update.owners import Transform, among_replicas, on_matrices
from stepwell.runtime.update.tracing import (
    NUMBER,
    UNWRAPPED,
    Kind,
    RuleOptions,
    Wrapping,
    gradient_factor,
    traced,
)


class Progress:
    """Whether an update has begun to write and has not finished."""

    unfinished = False
    writes = 0

    def begin_write(self) -> None:
        self.unfinished = True
        self.writes += 1


@dataclass(slots=True)
class Launcher:
    """What stays the same from one step of a batch to the next."""

    layout: Layout
    backend: Backend
    launch: Launch
    elements: Tensor
    """How many each whole parameter has."""
    jobs: dict[Hashable, Pass]
    replicas: Topology | None
    """The ranks that are known to make this same update, if there are others."""


@dataclass(slots=True)
class Passes:
    launcher: Launcher
    rule: Rule
    options: RuleOptions
    wrapping: Wrapping
    arguments: Arguments
    """With the wrapping's numbers and inputs, but not yet the rule's."""
    columns: Columns
    small_state: Mapping[str, Tensor | Sequence[Tensor]]
    """Statistics and the sketch's moments. A statistic of one number is a vector for the batch."""
    progress: Progress
    seed: int
    group_state: Mapping[str, Tensor]
    next_group_state: Mapping[str, Tensor]
    monitored: bool = False
    outputs: Sequence[Tensor] | None = None
    """The update's, once it has been made."""

    @property
    def step(self) -> Tensor:
        return self.arguments.steps.to(self.launcher.elements.dtype) + 1

    @property
    def shape(self) -> torch.Size:
        return self.launcher.layout.shape

    def update(self, function: Callable[..., Update], /, **inputs: Input) -> None:
        result = Result.MONITORED if self.monitored else Result.STORED
        self.outputs = self._run(result, function, inputs)

    def sum(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        return self._run(Result.TOTAL, function, inputs)[0]

    def mean(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        return self.sum(function, **inputs) / self.launcher.elements

    def means(self, function: Callable[..., Tensor], /, **inputs: Input) -> tuple[Tensor, Tensor]:
        along, down = self._margins(function, inputs)
        return along / self.shape[-1], down / self.shape[-2]

    def values(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        (values,) = self._run(Result.VALUES, function, inputs)
        return values.view(len(values), *self.launcher.layout.block)

    def map_matrices(
        self,
        function: Callable[..., Tensor],
        transform: Transform,
        /,
        *,
        stack_dims: int = 0,
        rough: bool = False,
    ) -> BroadcastInput:
        values = Passes.values(self, function)  # only this rank's blocks
        narrow = rough and values.is_cuda and values.dtype == torch.float32
        dtype, matrices = torch.bfloat16 if narrow else values.dtype, values.flatten(0, stack_dims)
        results = self._shared(partial(on_matrices, transform, dtype), dtype, stack_dims, matrices)
        return BroadcastInput(results.reshape(values.shape))

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        layout, device = self.launcher.layout, self.arguments.steps.device
        dtype = exact = layout.program.weights.dtype
        if rough and exact == torch.float32 and has_fast_bf16(device):
            dtype = torch.bfloat16
        graph = gradient_factor(self.rule, layout.program, self.wrapping)
        factors, limit = coefficients(graph, self.arguments).to(exact), self.arguments.numbers[0]
        matrices = matrices.to(device, dtype).expand(len(factors), -1, -1)
        size = len(matrices), matrices.shape[1], layout.block[not transposed]
        products = matrices.new_zeros(size, dtype=exact)
        cast = matrices.new_empty(layout.block)  # reused, as fresh memory is slow to touch
        for index, grad in enumerate(self.columns[0]):
            if grad is not None:
                if self.wrapping.clamped:
                    grad = (grad.to(exact) * factors[index]).clamp(-limit, limit)
                grad = grad if grad.dtype == dtype else cast.copy_(grad)
                products[index] = matrices[index] @ (grad.mT if transposed else grad)
        if self.wrapping.clamped:
            return products
        return products.nan_to_num_(0).mul_(factors[..., None])  # huge gradients can overflow it

    def read(self, statistic: str) -> Tensor:
        stored = self.small_state[statistic]
        return stored.clone() if isinstance(stored, Tensor) else torch.stack(list(stored))

    def write(self, statistic: str, value: Tensor) -> None:
        stored, old = self.small_state[statistic], self.read(statistic)
        moving = self.arguments.moving().view(-1, *[1] * (old.dim() - 1))
        new = value.to(old).where(moving, old)
        self.progress.begin_write()
        if isinstance(stored, Tensor):
            stored.copy_(new)
        else:
            torch._foreach_copy_(list(stored), new.unbind())

    def sketch(self, values: Tensor) -> "Passes":
        layout, own = self.launcher.layout.sketch, self.arguments
        if layout is None or values.shape[1:] != layout.shape:
            raise TypeError(f"the rule declares no sketch of shape {list(values.shape[1:])}")
        weights = values.to(layout.program.weight_dtype).contiguous().unbind()
        state: list[Any] = [self.small_state[name] for name in layout.program.state]
        pairs = zip(weights, self.columns[0], strict=True)
        grads = [None if grad is None else weight for weight, grad in pairs]
        launch = self.launcher.backend.prepare(layout.program, [weights, weights, *state])
        elements = torch.full_like(self.launcher.elements, layout.shape.numel())
        keys = torch.stack([~own.keys[:, 0], torch.zeros_like(own.keys[:, 1])], dim=1)
        addresses, (wrapping, numbers) = addresses_of(grads, values.device), UNWRAPPED
        return Passes(
            replace(self.launcher, layout=layout, launch=launch, elements=elements, jobs={}),
            self.rule,
            self.options,
            wrapping,
            Arguments(addresses, own.sizes[own.rows], 0, own.decision, own.steps, keys, numbers),
            [grads, weights, *state],
            self.small_state,
            self.progress,
            self.seed,
            self.group_state,
            self.next_group_state,
        )

    def _shared(
        self, work: Transform, dtype: torch.dtype, stack_dims: int, matrices: Tensor
    ) -> Tensor:
        if (ranks := self.launcher.replicas) is None:
            return work(matrices)
        return among_replicas(work, ranks.gather, ranks.rank, ranks.size, matrices)

    def _margins(
        self, function: Callable[..., Tensor], inputs: Mapping[str, Input]
    ) -> Sequence[Tensor]:
        """The sums over the last dimension, and over the one before it."""
        if len(self.shape) == 2:
            return self._run(Result.MARGINS, function, inputs)
        values = Passes.values(self, function, **inputs)  # a kernel's rows are the first dimension
        return values.sum(dim=-1), values.sum(dim=-2)

    def _run(
        self, result: Result, function: Callable[..., Any], given: Mapping[str, Input]
    ) -> Sequence[Tensor]:
        if not isinstance(function, MethodType) or not isinstance(rule := function.__self__, Rule):
            raise OptimizerError(f"a pass takes a method of a rule, not {function!r}")
        options = self.options if rule is self.rule else RuleOptions.of(rule)
        launcher, own = self.launcher, self.arguments
        broadcasts: list[Tensor] = []
        numbers, inputs = [*own.numbers, *options.numbers], [*own.inputs, *options.tensors]
        kinds: tuple[tuple[str, Kind], ...] = ()
        for name, value in given.items():
            kinds += ((name, self._sorted(name, value, numbers, inputs, broadcasts)),)
        key = function.__func__, options.signature, self.wrapping, result, kinds
        if (job := launcher.jobs.get(key)) is None:
            program = launcher.layout.program
            if not program.shaped and (broadcasts or result in (Result.MARGINS, Result.VALUES)):
                raise OptimizerError("only a shaped rule has rows and columns; set shaped = True")
            job = traced(function.__func__, rule, program, self.wrapping, result, kinds)
            launcher.jobs[key] = job
        if self.outputs is not None and own.advance:
            raise OptimizerError(f"{type(rule).__name__} made a pass after its update; update last")
        if stores := result.stores:
            self.progress.begin_write()
        arguments = Arguments(*own[:6], numbers, inputs, broadcasts, stores and own.advance)
        return launcher.launch(job, self.columns, arguments)

    def _sorted(
        self,
        name: str,
        value: Input,
        numbers: list[float],
        inputs: list[Tensor],
        broadcasts: list[Tensor],
    ) -> Kind:
        """Add an input to the list for its kind. Kernels read it unchecked, so it must fit."""
        count, device = len(self.arguments.steps), self.arguments.steps.device
        if isinstance(value, BroadcastInput):
            extent, matrices = self._as_matrices(value.values)
            dtype = self.launcher.layout.program.weights.dtype
            broadcasts.append(matrices.to(device, dtype).contiguous())
            return extent
        if not isinstance(value, Tensor):
            numbers.append(float(value))
            return NUMBER
        if value.shape not in ((), (count,)):
            raise OptimizerError(
                f"the input {name} has shape {list(value.shape)}; give one number, one for each "
                f"of the {count} parameters, or a BroadcastInput"
            )
        inputs.append(value := value.to(device, widest_float(device)).contiguous())
        return InputKind(value.dtype, per_parameter=value.dim() == 1)

    def _as_matrices(self, values: Tensor) -> tuple[Extent, Tensor]:
        count, block = len(self.arguments.steps), self.launcher.layout.block
        rows, columns = as_matrix(block)
        if len(self.shape) == 2 and values.shape == (count, rows, 1):
            return Extent.ROW, values
        if len(self.shape) == 2 and values.shape == (count, 1, columns):
            return Extent.COLUMN, values
        return Extent.ELEMENT, values.expand(count, *block).reshape(count, rows, columns)


def has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
