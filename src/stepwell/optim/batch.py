"""Parameters that one launch updates, and the passes over them that a rule asks for."""

import math
from collections.abc import Callable, MutableMapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_not
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.kernels.program import Extent, Pass, Result
from stepwell.kernels.protocol import Arguments, Backend, Columns, widest_float
from stepwell.optim.state import Layout, State
from stepwell.rules.base import Input, Options, Spread, Statistics
from stepwell.storage.fields import as_matrix, to_blocks
from stepwell.storage.rounding import Dither, Noise, nearest, step_keys

States = MutableMapping[Tensor, State]

GRAD, _DTYPE, _LAYOUT, _NBYTES = map(attrgetter, ("grad", "dtype", "layout", "nbytes"))


class Batch:
    """Its parameters have one program, and for a shaped rule one shape: those of `layout`."""

    def __init__(
        self, layout: Layout, backend: Backend, keys: dict[Tensor, int], states: States
    ) -> None:
        """`keys` has the parameters, whose state is ready, and the key of each one's noise."""
        self.layout, self.params = layout, list(keys)
        device, program = self.params[0].device, layout.program
        self.keys = torch.tensor(list(keys.values()), dtype=torch.int32, device=device)
        sizes = [max(1, param.numel()) for param in keys]
        self.sizes = torch.tensor(sizes, dtype=widest_float(device), device=device)
        # Each count is a view of one vector, which a single operation reads or advances.
        self.steps = torch.stack([states[param]["step"] for param in keys])
        self._step_views = self.steps.unbind()
        for param, step in zip(keys, self._step_views, strict=True):
            states[param]["step"] = step
        others = [name for store in layout.statistics.values() for name in store.fields]
        self._names = [*program.state, *others]
        self._columns = self._gather(states)
        self.launch = backend.prepare(program, self.columns)
        self._fingerprint = _fingerprint(self._columns)

    @property
    def columns(self) -> Columns:
        """This step's tensors for the program's fields."""
        return self._columns[: len(self.layout.program.fields)]

    def column(self, name: str) -> Sequence[Tensor]:
        return self._columns[2 + self._names.index(name)]

    def refresh(self, states: States) -> bool:
        """Fetch this step's tensors, and say whether the launch still fits them."""
        self._columns = self._gather(states)
        return bool(self._columns) and _fingerprint(self._columns) == self._fingerprint

    def let_go(self) -> None:
        self._columns = []

    def update(self, options: Options, factor: Tensor, skip: Tensor) -> None:
        skip = skip.to(self.steps.device)
        scaling = (
            (-factor if options["maximize"] else factor),
            options["max_grad_value"] or math.inf,
        )
        self.layout.program.rule.apply(_Passes(self, scaling, skip), options)
        self.steps.add_(~skip)

    def _gather(self, states: States) -> Columns:
        own: list[State] = list(map(states.get, self.params, repeat({})))
        steps, *state = (list(map(dict.get, own, repeat(name))) for name in ("step", *self._names))
        grads = list(map(GRAD, self.params))
        intact = (
            not any(map(is_not, steps, self._step_views))
            and all(map(isinstance, chain(*state), repeat(Tensor)))
            and set(map(_LAYOUT, grads)) == {torch.strided}
        )
        return cast(Columns, [grads, self.params, *state]) if intact else []


class _Passes:
    """One step of a batch, as `rules.base.Batch` describes it to a rule."""

    def __init__(self, batch: Batch, scaling: tuple[Tensor, float], skip: Tensor) -> None:
        self._batch, self._scaling, self._skip = batch, scaling, skip
        self._program, self.shape = batch.layout.program, batch.layout.shape
        self.step = batch.steps.to(batch.sizes.dtype) + 1

    def update(self, function: Callable[..., Sequence[Tensor]], *inputs: Input) -> None:
        self._run(Result.STORED, function, inputs)

    def mean(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        return self._run(Result.TOTAL, function, inputs)[0] / self._batch.sizes

    def means(self, function: Callable[..., Tensor], *inputs: Input) -> tuple[Tensor, Tensor]:
        if len(self.shape) != 2:  # a kernel's rows are slices of the first dimension
            values = self.values(function, *inputs)
            return values.mean(dim=-1), values.mean(dim=-2)
        along, down = self._run(Result.MARGINS, function, inputs)
        return along / self.shape[1], down / self.shape[0]

    def values(self, function: Callable[..., Tensor], *inputs: Input) -> Tensor:
        return self._run(Result.VALUES, function, inputs)[0].view(-1, *self.shape)

    def read(self, statistics: Statistics) -> list[Tensor]:
        store = self._batch.layout.statistics[statistics]
        stacked = {name: torch.stack(list(self._batch.column(name))) for name in store.fields}
        return store.unpack(stacked, statistics.shape)

    def write(self, statistics: Statistics, *values: Tensor) -> None:
        if self._skip.is_cpu and self._skip:
            return
        store = self._batch.layout.statistics[statistics]
        noise: Noise = nearest
        if store.bits < 32:
            index = torch.arange(math.prod(statistics.shape), device=self.step.device).int()
            keys = ~step_keys(self._batch.keys, self.step).view(-1, 1, 1, 1)
            noise = Dither(keys, to_blocks(index.view(as_matrix(statistics.shape))))
        for name, new in store.pack(values, noise).items():
            column = list(self._batch.column(name))
            if not self._skip.is_cpu:
                new = torch.stack(column).where(self._skip, new)
            torch._foreach_copy_(column, new.unbind())

    def _run(
        self, result: Result, function: Callable[..., Any], inputs: Sequence[Input]
    ) -> Sequence[Tensor]:
        program, scalars, spreads, extents = self._program, [], [], []
        if not isinstance(function, MethodType) or function.__self__ != program.rule:
            raise TypeError(f"a pass takes a method of the rule, not {function!r}")
        if not program.rule.shaped and result in (Result.MARGINS, Result.VALUES):
            raise TypeError("only a shaped rule can ask for means or values; set shaped = True")
        for value in (*self._scaling, *inputs):
            if isinstance(value, Spread):
                extent, matrices = self._as_matrices(value.values)
                extents.append(extent)
                spreads.append(matrices.to(program.weights.dtype).contiguous())
            else:
                extents.append(Extent.PARAMETER)
                scalars.append(value)
        noisy = program.noisy and result is Result.STORED
        keys = step_keys(self._batch.keys, self.step) if noisy else None
        arguments = Arguments(self._table(scalars), spreads, keys, self._skip)
        job = Pass(program, function.__func__, result, tuple(extents))
        return self._batch.launch(job, self._batch.columns, arguments)

    def _as_matrices(self, values: Tensor) -> tuple[Extent, Tensor]:
        if not self._program.rule.shaped:
            raise TypeError("only a shaped rule can pass a Spread; set shaped = True")
        count, (rows, columns) = len(self.step), as_matrix(self.shape)
        if len(self.shape) == 2 and values.shape == (count, rows, 1):
            return Extent.ROW, values
        if len(self.shape) == 2 and values.shape == (count, 1, columns):
            return Extent.COLUMN, values
        return Extent.ELEMENT, values.expand(count, *self.shape).reshape(count, rows, columns)

    def _table(self, numbers: Sequence[Tensor | float]) -> Tensor:
        """A column for each number, and a row for each parameter."""
        plain = [0.0 if isinstance(number, Tensor) else number for number in numbers]
        first = torch.tensor(plain, dtype=self._program.weights.dtype, device="cpu")
        table = first.to(self.step.device, non_blocking=True).expand(len(self.step), -1).clone()
        for index, number in enumerate(numbers):
            if isinstance(number, Tensor):
                table[:, index] = number
        return table


def _fingerprint(columns: Columns) -> list[list[object]]:
    """All that a launch assumes. Gradients may move, but not to address 0 (no memory)."""
    grads, params, *state = columns
    seen, fixed = [*grads, *params], list(chain(params, *state))
    return [
        list(map(_DTYPE, seen)),
        list(map(Tensor.stride, seen)),
        list(map(bool, map(Tensor.data_ptr, grads))),
        list(map(Tensor.data_ptr, fixed)),
        list(map(_NBYTES, chain(grads, fixed))),
    ]
