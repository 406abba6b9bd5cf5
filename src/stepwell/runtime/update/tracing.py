"""Tracing a rule's method into a pass, with clipping, cautious decay and the EMA around it."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.errors import OptimizerError, suggestion
from stepwell.kernels.graph import ROUNDED, Graph, Leaf, Recorder, Symbol
from stepwell.kernels.program import Elementwise, Extent, InputKind, Pass, Program, Result
from stepwell.rule import Rule
from stepwell.runtime.options import Extras
from stepwell.runtime.state.layout import AVERAGE

_LARGEST_GRADIENT = 2.0**48
"""For a scale-invariant rule. Up to 2**31 such squares add up to a finite fp32."""

_ZERO, _NUMBER = "<zero>", "<number>"
NUMBER = object()
"""The kind of an input that is a float on the host."""

Kind = InputKind | Extent | object


class RuleOptions(NamedTuple):
    """A rule's options, sorted into what a trace depends on and what is passed at each launch."""

    signature: Hashable
    numbers: list[float]
    tensors: list[Tensor]
    rate_at: int
    """The place of `lr` among the numbers, if it is one."""

    def at_rate(self, lr: float) -> "RuleOptions":
        numbers = self.numbers[:]
        numbers[self.rate_at] = lr
        return RuleOptions(self.signature, numbers, self.tensors, self.rate_at)

    @classmethod
    def of(cls, rule: Rule) -> "RuleOptions":
        numbers: list[float] = []
        tensors: list[Tensor] = []

        def sort(value: object) -> Hashable:
            if type(value) is float:
                numbers.append(value)
                return _NUMBER if value else _ZERO
            if type(value) is tuple:
                return tuple(map(sort, value))
            if isinstance(value, Tensor):
                tensors.append(value)
                return InputKind(value.dtype, False)
            return value

        signature: list[Hashable] = [type(rule)]
        rate_at = 0
        for name in _names(type(rule)):
            rate_at = len(numbers) if name == "lr" else rate_at
            signature.append(sort(vars(rule)[name]))
        return cls(tuple(signature), numbers, tensors, rate_at)


class Wrapping(NamedTuple):
    """What stepwell does around a rule. Its numbers and inputs come before the rule's own."""

    scaled: bool = False
    maximize: bool = False
    clamped: bool = False
    adaptive: bool = False
    cautious: bool = False
    averaged: bool = False
    average_warms_up: bool = False

    @classmethod
    def of(cls, extras: Extras) -> tuple["Wrapping", list[float]]:
        wrapping = cls(
            True,
            extras.maximize,
            bool(extras.max_grad_value),
            bool(extras.adaptive_clip),
            extras.cautious_decay,
            extras.ema_decay is not None,
            extras.ema_warmup,
        )
        return wrapping, [extras.max_grad_value or 0.0, extras.ema_decay or 0.0, extras.ema_power]


UNWRAPPED = Wrapping(), [0.0, 0.0, 0.0]

_traced: dict[Hashable, Pass] = {}
_interned = cache(Pass)


def traced(
    function: Callable[..., Any],
    rule: Rule,
    program: Program,
    wrapping: Wrapping,
    result: Result,
    inputs: tuple[tuple[str, Kind], ...],
) -> Pass:
    """The pass for `function`, an unbound method of `rule`, whatever its floats' values."""
    key = function, RuleOptions.of(rule).signature, program, wrapping, result, inputs
    if key not in _traced:
        try:
            _traced[key] = _Trace(rule, program, wrapping).run(function, result, inputs)
        except (TypeError, AttributeError) as cause:
            raise OptimizerError(
                f"{function.__qualname__} cannot be traced: {cause}. docs/adding-a-rule.md lists "
                "what a traced method may use"
            ) from cause
    return _traced[key]


def gradient_factor(rule: Rule, program: Program, wrapping: Wrapping) -> Graph:
    """The graph of the factor on each gradient, for a pass that is not traced."""
    trace = _Trace(rule, program, wrapping)
    return trace.recorder.coefficients([trace.factor])


class _Trace:
    """One recording. It is also the `Element` that the rule's method gets."""

    def __init__(self, rule: Rule, program: Program, wrapping: Wrapping) -> None:
        self.recorder = recorder = Recorder()
        self._program, self._wrapping = program, wrapping
        self._numbers: Iterator[int] = count()
        self._inputs: list[InputKind] = []
        self._extents: list[Extent] = []
        limit, self._average_decay, self._average_power = map(self._symbol, [NUMBER] * 3)

        self.dtype = program.weights.dtype
        self.weight, self.step = recorder.leaf(Leaf.WEIGHT), recorder.leaf(Leaf.STEP)
        factor = recorder.leaf(Leaf.FACTOR) if wrapping.scaled else recorder.constant(1)
        if wrapping.adaptive:
            factor = factor * self._symbol(InputKind(torch.float64, True))
        if wrapping.scaled and rule.scale_invariant and self.dtype == torch.float32:
            factor = factor.clamp(max=_LARGEST_GRADIENT / recorder.leaf(Leaf.PEAK))
        self.factor = -factor if wrapping.maximize else factor
        self.grad = recorder.leaf(Leaf.GRAD) * self.factor
        if wrapping.clamped:
            self.grad = self.grad.clamp(-limit, limit)

        options = zip(_names(type(rule)), map(self._option, _values(rule)), strict=True)
        self._rule = _with(rule, dict(options))
        self._undecayed = self._rule
        if wrapping.cautious and "weight_decay" in vars(rule) and vars(self._rule)["weight_decay"]:
            zero = dataclasses.replace(recorder.constant(0), is_nonzero=False)
            self._undecayed = _with(self._rule, {"weight_decay": zero})

    def __getitem__(self, name: str) -> Symbol:
        self._check_declared(name)
        return self.recorder.leaf(Leaf.STATE, name)

    def run(
        self, function: Callable[..., Any], result: Result, inputs: tuple[tuple[str, Kind], ...]
    ) -> Pass:
        symbols = {name: self._symbol(kind) for name, kind in inputs}
        outputs = {"weight": function(self._undecayed, self, **symbols)}
        if result.stores:
            outputs = self._completed(outputs["weight"])
            if self._undecayed is not self._rule:
                decayed = self._completed(function(self._rule, self, **symbols))
                outputs |= self._cautiously(outputs, decayed)
            if self._wrapping.averaged:
                outputs[AVERAGE] = self._next_average(outputs["weight"])
        values = list(map(self.recorder.for_each_element, outputs.values()))
        coefficients, graph = self.recorder.split(values)
        elements = Elementwise(self._program, result, graph, tuple(self._extents), (*outputs,)[1:])
        return _interned(elements, coefficients, next(self._numbers), tuple(self._inputs))

    def _completed(self, update: object) -> dict[str, Any]:
        """The weight, and then the state that is to be stored, in the order of its declaration."""
        if not isinstance(update, Mapping) or "weight" not in update:
            raise TypeError('it must return a dict with the next "weight" and the next state')
        for name in (names := update.keys() - {"weight"}):
            self._check_declared(name)
        for moment in self._program.moments:  # one is stored in units of the other
            if moment.divided_by is not None and names & {moment.name, moment.divided_by}:
                names |= {moment.name, moment.divided_by}
        stored = [name for name in self._program.store.by_name if name in names]
        values = {name: update[name] if name in update else self[name] for name in stored}
        return {k: self.weight._lift(v) for k, v in {"weight": update["weight"], **values}.items()}

    def _cautiously(
        self, plain: Mapping[str, Symbol], decayed: Mapping[str, Symbol]
    ) -> dict[str, Symbol]:
        """Chen et al. 2025: decay only where the update itself moves the weight towards zero."""
        moved = [n for n in plain if n != "weight" and plain[n].index != decayed[n].index]
        change = self.weight - plain["weight"]
        if not all(self._program.store.by_name[name].from_weights for name in moved):
            options, moved = vars(self._rule), []  # decay that joins the gradient is taken out
            shrinkage = options["lr"] * options["weight_decay"] * self.weight
            decayed = {"weight": plain["weight"] - shrinkage}
        elif moved:  # the update moves a second sequence of weights, such as a schedule-free z
            change = self[moved[0]] - plain[moved[0]]
        agrees = change * self.weight >= 0
        return {name: decayed[name].where(agrees, plain[name]) for name in ("weight", *moved)}

    def _next_average(self, weight: Symbol) -> Symbol:
        decay = self._average_decay
        if self._wrapping.average_warms_up:
            decay = decay.clamp(max=1 - self.step**-self._average_power)
        if self._program.weights.noisy:
            weight = self.recorder.operation(ROUNDED, weight.dtype, weight)
        return self.recorder.leaf(Leaf.STATE, AVERAGE).lerp(weight, 1 - decay)

    def _check_declared(self, name: str) -> None:
        declared = [each for each in self._program.store.by_name if each != AVERAGE]
        if name not in declared:
            hint = suggestion(name, declared) if declared else "declare it in state()"
            raise TypeError(f"the rule declares no state {name!r}; {hint}")

    def _option(self, value: object) -> object:
        if type(value) is tuple:
            return tuple(map(self._option, value))
        if type(value) is float:
            return dataclasses.replace(self._symbol(NUMBER), is_nonzero=value != 0)
        if isinstance(value, Tensor):
            return dataclasses.replace(self._symbol(InputKind(value.dtype, False)), is_nonzero=True)
        return value

    def _symbol(self, kind: Kind) -> Symbol:
        if isinstance(kind, Extent):
            self._extents.append(kind)
            return self.recorder.leaf(Leaf.BROADCAST, len(self._extents) - 1)
        if isinstance(kind, InputKind):
            self._inputs.append(kind)
            return self.recorder.leaf(Leaf.INPUT, len(self._inputs) - 1)
        return self.recorder.leaf(Leaf.NUMBER, next(self._numbers))


@cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _values(rule: Rule) -> Iterator[object]:
    return map(vars(rule).__getitem__, _names(type(rule)))


def _with(rule: Rule, changes: Mapping[str, object]) -> Rule:
    """A copy with other options, which are not checked, and with nothing that it has cached."""
    copy = object.__new__(type(rule))
    vars(copy).update(dict(zip(_names(type(rule)), _values(rule), strict=True)), **changes)
    return copy
