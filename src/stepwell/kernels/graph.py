"""A rule's method, recorded once as a graph that any backend can evaluate.

The record is cut in two. What is the same for all of a parameter's elements, such as a bias
correction, is a graph of *coefficients*, evaluated in double precision. The rest is the graph of
*elements*. Equal graphs share one compiled kernel, whichever rule they came from.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import torch

from stepwell.kernels.traced import Arithmetic


class Leaf(Enum):
    """A value that comes from outside a graph. Some have a key: a number or a name."""

    CONSTANT = auto()
    # Of coefficients:
    NUMBER = auto()
    """A float from the host, such as an option."""
    INPUT = auto()
    """A number from a tensor on the device."""
    STEP = auto()
    FACTOR = auto()
    """What unscales and clips the gradients."""
    PEAK = auto()
    """The largest magnitude in the parameter's gradient, before the factor."""
    # Of elements:
    COEFFICIENT = auto()
    GRAD = auto()
    WEIGHT = auto()
    STATE = auto()
    BROADCAST = auto()


ROUNDED = "rounded"
"""The operation that gives a new master weight as it will be stored."""

_FULL = frozenset({Leaf.GRAD, Leaf.WEIGHT, Leaf.STATE})
_OPERATIONS: dict[object, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"**": operator.pow, "&": operator.and_, "|": operator.or_, "==": operator.eq},
    **{"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    **{name: operator.methodcaller(name) for name in ("sqrt", "abs", "exp", "log")},
    "where": lambda value, condition, other: value.where(condition, other),
    "min": lambda value, bound: value.clamp(min=bound),
    "max": lambda value, bound: value.clamp(max=bound),
}


class Node(NamedTuple):
    operation: Leaf | str
    operands: tuple[int, ...] = ()
    key: Any = None


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def evaluate(
        self, leaf: Callable[[Leaf, Any], Any], rounded: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """The outputs, on tensors or on a backend's stand-ins for them."""
        values: dict[int, Any] = {}
        last_use = {each: index for index, node in enumerate(self.nodes) for each in node.operands}
        for index, (operation, operands, key) in enumerate(self.nodes):
            if isinstance(operation, Leaf):
                values[index] = leaf(operation, float(key) if operation is Leaf.CONSTANT else key)
                continue
            function = rounded if operation == ROUNDED else _OPERATIONS[operation]
            assert function is not None
            values[index] = function(*(values[each] for each in operands))
            for each in set(operands).difference(self.outputs):
                if last_use[each] == index:  # on tensors, temporaries would otherwise pile up
                    del values[each]
        return [values[index] for index in self.outputs]


class Recorder:
    """The nodes so far. One that is asked for twice is recorded once."""

    def __init__(self) -> None:
        self._indices: dict[Node, int] = {}
        self._symbols: list[Symbol] = []
        self._nodes: list[Node] = []

    def leaf(self, kind: Leaf, key: Any = None) -> Symbol:
        return self._add(Node(kind, (), key), torch.float32, frozenset({kind}))

    def constant(self, value: float) -> Symbol:
        return self.leaf(Leaf.CONSTANT, repr(float(value)))  # as text, 0.0 and -0.0 differ

    def operation(self, name: str, dtype: torch.dtype, *operands: Symbol) -> Symbol:
        leaves = frozenset().union(*(operand.leaves for operand in operands))
        return self._add(Node(name, tuple(each.index for each in operands)), dtype, leaves)

    def for_each_element(self, value: Symbol | float) -> Symbol:
        """`value` in the parameter's shape, even if it is the same for many elements."""
        grad = self.leaf(Leaf.GRAD)
        value = grad._lift(value)
        return value if value.leaves & _FULL else value.where(grad > 0, value)

    def coefficients(self, outputs: Sequence[Symbol]) -> Graph:
        """The graph of `outputs`, none of which differs between elements."""
        part = Recorder()
        return part._graph([self._copy(each, part, lambda _: None) for each in outputs])

    def split(self, outputs: Sequence[Symbol]) -> tuple[Graph, Graph]:
        """The graph of coefficients, and the graph that gives `outputs` from those."""
        part, hoisted = Recorder(), dict[int, int]()

        def hoist(value: Symbol) -> Symbol | None:
            if value.leaves & {*_FULL, Leaf.BROADCAST} or self._nodes[value.index].operation is (
                Leaf.CONSTANT
            ):
                return None
            is_condition = value.dtype == torch.bool
            number = self.constant(1).where(value, 0) if is_condition else value
            leaf = part.leaf(Leaf.COEFFICIENT, hoisted.setdefault(number.index, len(hoisted)))
            return leaf > 0 if is_condition else leaf

        elements = part._graph([self._copy(each, part, hoist) for each in outputs])
        return self.coefficients([self._symbols[index] for index in hoisted]), elements

    def _copy(
        self, root: Symbol, into: Recorder, substitute: Callable[[Symbol], Symbol | None]
    ) -> Symbol:
        copies: dict[int, Symbol] = {}

        def copy(index: int) -> Symbol:
            if index not in copies:
                symbol, node = self._symbols[index], self._nodes[index]
                if (result := substitute(symbol)) is None:
                    operands = tuple(copy(each).index for each in node.operands)
                    result = into._add(
                        node._replace(operands=operands), symbol.dtype, symbol.leaves
                    )
                copies[index] = result
            return copies[index]

        return copy(root.index)

    def _graph(self, outputs: Sequence[Symbol]) -> Graph:
        return Graph(tuple(self._nodes), tuple(output.index for output in outputs))

    def _add(self, node: Node, dtype: torch.dtype, leaves: frozenset[Leaf]) -> Symbol:
        if node not in self._indices:
            self._indices[node] = len(self._nodes)
            self._symbols.append(Symbol(self, len(self._nodes), dtype, leaves))
            self._nodes.append(node)
        return self._symbols[self._indices[node]]


@dataclass(frozen=True, eq=False)
class Symbol(Arithmetic):
    """A recorded value. Its dtype tells only numbers (float32) from conditions (bool)."""

    recorder: Recorder
    index: int
    dtype: torch.dtype
    leaves: frozenset[Leaf]
    """The kinds of leaf that it depends on."""
    is_nonzero: bool | None = None
    """Known for an option, since a rule is traced again when one becomes or stops being zero."""

    def __bool__(self) -> bool:
        if self.is_nonzero is None:
            raise TypeError(
                "a traced method can branch only on an option itself, as in `if self.momentum:`; "
                "for anything else use .where()"
            )
        return self.is_nonzero

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is no Python number; use its methods, as in x.sqrt()")

    def _constant(self, value: float) -> Symbol:
        return self.recorder.constant(value)

    def _arithmetic(self, operator: str, other: Symbol) -> Symbol:
        if (operator in "&|") != (self.dtype == torch.bool):
            raise TypeError("conditions combine with & and |, and become numbers with .where()")
        return self.recorder.operation(operator, self.dtype, self, other)

    def _comparison(self, operator: str, other: Symbol) -> Symbol:
        return self.recorder.operation(operator, torch.bool, self, other)

    def _select(self, condition: Symbol, other: Symbol) -> Symbol:
        if not isinstance(condition, Symbol) or condition.dtype != torch.bool:
            raise TypeError("where() takes a comparison of traced values as its condition")
        return self.recorder.operation("where", self.dtype, self, condition, other)

    def _function(self, name: str) -> Symbol:
        return self.recorder.operation(name, self.dtype, self)

    def _bounded(self, side: str, bound: Symbol) -> Symbol:
        return self.recorder.operation(side, self.dtype, self, bound)
