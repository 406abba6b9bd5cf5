"""One step of a batch, as `rules.base.Batch` describes it to a rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.program import Extent, Pass, Result
from stepwell.kernels.protocol import Arguments, Backend, Columns, Launch
from stepwell.precision.fields import as_matrix
from stepwell.precision.rounding import step_keys
from stepwell.rule import Input, Spread
from stepwell.runtime.state import Layout


@dataclass(frozen=True, kw_only=True)
class Passes:
    layout: Layout
    backend: Backend
    launch: Launch
    columns: Columns
    state: Mapping[str, Sequence[Tensor]]
    """Every state tensor of each parameter, also those that are not in `columns`."""
    step: Tensor
    sizes: Tensor
    keys: Tensor
    starts: Tensor | None
    """Each shard's first index in its parameter."""
    scaling: tuple[Tensor | float, float]
    """The gradient's factor and its limit."""
    skip: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    def update(self, function: Callable[..., Sequence[Tensor]], *inputs: Input) -> None:
        self._run(Result.STORED, function, inputs)

    def mean(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        return self._run(Result.TOTAL, function, inputs)[0] / self.sizes

    def means(self, function: Callable[..., Tensor], *inputs: Input) -> tuple[Tensor, Tensor]:
        along, down = self._margins(function, inputs)
        return along / self.shape[-1], down / self.shape[-2]

    def values(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        return self._run(Result.VALUES, function, inputs)[0].view(
            len(self.step), *self.layout.block
        )

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        (factor, limit), program = self.scaling, self.layout.program
        dtype = exact = program.weights.dtype
        if rough and exact == torch.float32 and _has_fast_bf16(self.step.device):
            dtype = torch.bfloat16
        factor = torch.as_tensor(factor).to(self.step.device, exact)
        matrices = matrices.to(self.step.device, dtype).expand(len(self.step), -1, -1)
        size = len(matrices), matrices.shape[1], self.layout.block[not transposed]
        products = matrices.new_empty(size, dtype=exact)
        cast = matrices.new_empty(self.layout.block)  # reused, as fresh memory is slow to touch
        for product, matrix, grad in zip(products, matrices, self.columns[0], strict=True):
            if program.clamp:
                grad = (grad.to(exact) * factor).clamp(-limit, limit)
            grad = grad if grad.dtype == dtype else cast.copy_(grad)
            product.copy_(matrix @ (grad.mT if transposed else grad))
        return products if program.clamp else products.mul_(factor)

    def read(self, statistic: str) -> Tensor:
        return torch.stack(list(self.state[statistic]))

    def write(self, statistic: str, value: Tensor) -> None:
        kept = self.read(statistic).where(self.skip, value)
        torch._foreach_copy_(list(self.state[statistic]), kept.unbind())

    def sketch(self, values: Tensor) -> "Passes":
        if (layout := self.layout.sketch) is None or values.shape[1:] != layout.shape:
            raise TypeError(f"the rule declares no sketch of shape {list(values.shape[1:])}")
        each = values.to(layout.program.weight_dtype).contiguous().unbind()
        columns = [each, each, *(self.state[name] for name in layout.program.state)]
        return Passes(
            layout=layout,
            backend=self.backend,
            state=self.state,
            step=self.step,
            skip=self.skip,
            starts=None,
            launch=self.backend.prepare(layout.program, columns),
            columns=columns,
            sizes=torch.full_like(self.sizes, layout.shape.numel()),
            keys=~self.keys,
            scaling=(1.0, math.inf),
        )

    def _margins(
        self, function: Callable[..., Tensor], inputs: Sequence[Input]
    ) -> Sequence[Tensor]:
        """The sums over the last dimension, and over the last but one."""
        if len(self.shape) == 2:
            return self._run(Result.MARGINS, function, inputs)
        values = Passes.values(self, function, *inputs)  # a kernel's rows are the first dimension
        return values.sum(dim=-1), values.sum(dim=-2)

    def _run(
        self, result: Result, function: Callable[..., Any], inputs: Sequence[Input]
    ) -> Sequence[Tensor]:
        program, scalars, spreads, extents = self.layout.program, [], [], []
        if not isinstance(function, MethodType) or function.__self__ != program.rule:
            raise TypeError(f"a pass takes a method of the rule, not {function!r}")
        if not program.rule.shaped and result in (Result.MARGINS, Result.VALUES):
            raise TypeError("only a shaped rule can ask for means or values; set shaped = True")
        for value in (*self.scaling, *inputs):
            if isinstance(value, Spread):
                extent, matrices = self._as_matrices(value.values)
                extents.append(extent)
                spreads.append(matrices.to(program.weights.dtype).contiguous())
            else:
                extents.append(Extent.PARAMETER)
                scalars.append(value)
        noisy = program.noisy and result is Result.STORED
        keys = step_keys(self.keys, self.step, self.starts) if noisy else None
        arguments = Arguments(self._table(scalars), spreads, keys, self.skip)
        job = Pass(program, function.__func__, result, tuple(extents))
        return self.launch(job, self.columns, arguments)

    def _as_matrices(self, values: Tensor) -> tuple[Extent, Tensor]:
        if not self.layout.program.rule.shaped:
            raise TypeError("only a shaped rule can pass a Spread; set shaped = True")
        count, (rows, columns) = len(self.step), as_matrix(self.layout.block)
        if len(self.shape) == 2 and values.shape == (count, rows, 1):
            return Extent.ROW, values
        if len(self.shape) == 2 and values.shape == (count, 1, columns):
            return Extent.COLUMN, values
        return Extent.ELEMENT, values.expand(count, *self.layout.block).reshape(
            count, rows, columns
        )

    def _table(self, numbers: Sequence[Tensor | float]) -> Tensor:
        """A column for each number, and a row for each parameter."""
        plain = [0.0 if isinstance(number, Tensor) else number for number in numbers]
        first = torch.tensor(plain, dtype=self.layout.program.weights.dtype, device="cpu")
        table = first.to(self.step.device, non_blocking=True).expand(len(self.step), -1).clone()
        for index, number in enumerate(numbers):
            if isinstance(number, Tensor):
                table[:, index] = number
        return table


def _has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())
