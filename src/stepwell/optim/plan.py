"""A step's tensors, checked and sorted into launches once, for as long as they stay the same.

Checking a parameter costs more than updating a small one. So later steps only compare a
fingerprint, which is gathered a whole column at a time. A plan keeps no gradient or state tensor
alive, so that they can be freed or offloaded between steps.
"""

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from stepwell.kernels.backends import backend_for
from stepwell.kernels.program import Columns, Program, widest_float
from stepwell.optim.checks import check_pair
from stepwell.optim.gradients import Meter, Reading
from stepwell.optim.state import State, conformed, misfit
from stepwell.rules.base import Rule

States = MutableMapping[Tensor, State]

_GRAD, _DTYPE, _LAYOUT, _NBYTES = map(attrgetter, ("grad", "dtype", "layout", "nbytes"))


@dataclass(frozen=True)
class Demand:
    """Those of a group's options that decide which kernel runs."""

    rule: Rule
    clamp: bool
    backend: str


class _Batch:
    """Parameters of one group that one launch updates."""

    def __init__(
        self, group: int, program: Program, backend: str, params: list[Tensor], states: States
    ) -> None:
        self.group, self.program, self.params = group, program, params
        for param in params:
            states[param] = conformed(states[param], param, program.state, copy=False)
        # Each count is a view of one vector, which a single operation reads or advances.
        self.steps = torch.stack([states[param]["step"] for param in params])
        self._step_views = self.steps.unbind()
        for param, step in zip(params, self._step_views, strict=True):
            states[param]["step"] = step
        self.columns = self._gather(states)
        self.launch = backend_for(backend, params[0].device).prepare_update(program, self.columns)
        self._fingerprint = _fingerprint(self.columns)

    def refresh(self, states: States) -> bool:
        """Fetch this step's tensors, and say whether the launch still fits them."""
        self.columns = self._gather(states)
        return bool(self.columns) and _fingerprint(self.columns) == self._fingerprint

    def update(self, options: Mapping[str, Any], factor: Tensor, skip: Tensor) -> None:
        device = self.steps.device
        skip, step = skip.to(device), self.steps.to(widest_float(device)) + 1
        numbers = [
            (-factor if options["maximize"] else factor).to(step),
            options["max_grad_value"] or math.inf,
            *self.program.rule.coefficients(options, step),
        ]
        self.launch(self.columns, _table(numbers, step).to(self.program.weights.dtype), skip)
        self.steps.add_(~skip)

    def _gather(self, states: States) -> Columns:
        own = list(map(states.get, self.params, repeat({})))
        steps, *state = (
            list(map(dict.get, own, repeat(name))) for name in ("step", *self.program.state)
        )
        grads = list(map(_GRAD, self.params))
        intact = (
            not any(map(is_not, steps, self._step_views))
            and all(map(isinstance, chain(*state), repeat(Tensor)))
            and set(map(_LAYOUT, grads)) == {torch.strided}
        )
        return [grads, self.params, *state] if intact else []


class Plan:
    def __init__(
        self,
        demands: Sequence[Demand],
        groups: Sequence[Sequence[Tensor]],
        states: States,
        require: Callable[[Tensor, str | None], None],
    ) -> None:
        """Check everything, and only then allocate whatever state is missing.

        `require` is given each parameter and what is wrong with it, and raises if anything is.
        """
        sorted_params: dict[tuple[int, Program, torch.device], list[Tensor]] = {}
        seen: set[Tensor] = set()
        for index, (demand, params) in enumerate(zip(demands, groups, strict=True)):
            for param in params:
                if (grad := param.grad) is None or param in seen:
                    continue
                seen.add(param)  # a tied weight may be listed twice
                require(param, check_pair(param, grad))
                program = Program(demand.rule, param.dtype, grad.dtype, demand.clamp)
                if problem := misfit(states.get(param, {}), param, program.state):
                    require(param, f"{problem}; delete its entry in optimizer.state")
                backend_for(demand.backend, param.device)
                sorted_params.setdefault((index, program, param.device), []).append(param)

        self._demands, self._active = demands, _active(groups)
        self._batches = [
            _Batch(index, program, demands[index].backend, params, states)
            for (index, program, _), params in sorted_params.items()
        ]
        params = [param for batch in self._batches for param in batch.params]
        self._meter = Meter(params, self._grads(), demands[0].backend if demands else "auto")

    def refresh(
        self, demands: Sequence[Demand], groups: Sequence[Sequence[Tensor]], states: States
    ) -> bool:
        """Fetch this step's tensors, and say whether the plan still holds."""
        return (
            demands == self._demands
            and _active(groups) == self._active
            and all(batch.refresh(states) for batch in self._batches)
        )

    def run(
        self, options: Sequence[Mapping[str, Any]], max_norm: float, loss_scale: Tensor | None
    ) -> Reading:
        """Measure and update, then let go of the tensors. `options` are each group's."""
        try:
            reading = self._meter.read(self._grads(), loss_scale)
            factor = reading.factor(max_norm)
            for batch in reversed(self._batches):  # the last gradients read are still cached
                batch.update(options[batch.group], factor, reading.skip)
        finally:
            for batch in self._batches:
                batch.columns = []
        return reading

    def _grads(self) -> list[Tensor]:
        return [grad for batch in self._batches for grad in batch.columns[0]]


def _active(groups: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """Each group's parameters that have a gradient, by identity."""
    return [
        list(compress(map(id, params), map(is_not, map(_GRAD, params), repeat(None))))
        for params in groups
    ]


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


def _table(numbers: Sequence[Tensor | float], like: Tensor) -> Tensor:
    """A column for each number, and a row for each element of `like`."""
    plain = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    first = torch.tensor(plain, dtype=like.dtype).to(like.device, non_blocking=True)
    table = first.expand(len(like), -1).clone()
    for index, number in enumerate(numbers):
        if isinstance(number, Tensor):
            table[:, index] = number
    return table
