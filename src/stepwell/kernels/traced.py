"""Stand-ins for a tensor that record, or emit code for, whatever is done to them.

`Arithmetic` is what a rule may use. `Traced` adds the operations on bits that storage formats need.
Each subclass gives the few abstract methods.
"""

from abc import ABC, abstractmethod
from typing import Self

import torch

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integer dtype of each size."""


class Arithmetic(ABC):
    dtype: torch.dtype

    @abstractmethod
    def _constant(self, value: float) -> Self:
        """`value` in this dtype."""

    @abstractmethod
    def _arithmetic(self, operator: str, other: Self) -> Self:
        """One of + - * / ** & | ^ << >>."""

    @abstractmethod
    def _comparison(self, operator: str, other: Self) -> Self:
        """One of == < > <= >=, all false for NaN."""

    @abstractmethod
    def _select(self, condition: Self, other: Self) -> Self: ...

    @abstractmethod
    def _function(self, name: str) -> Self:
        """One of sqrt, abs, exp and log."""

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on a tensor's values; use .where()")

    def __add__(self, other: Self | float) -> Self:
        return self._arithmetic("+", self._lift(other))

    def __sub__(self, other: Self | float) -> Self:
        return self._arithmetic("-", self._lift(other))

    def __mul__(self, other: Self | float) -> Self:
        return self._arithmetic("*", self._lift(other))

    def __truediv__(self, other: Self | float) -> Self:
        return self._arithmetic("/", self._lift(other))

    def __pow__(self, other: Self | float) -> Self:
        if isinstance(other, int | float) and other in (0.5, 2):
            return self.sqrt() if other == 0.5 else self.square()
        return self._arithmetic("**", self._lift(other))

    def __and__(self, other: Self | int) -> Self:
        return self._arithmetic("&", self._lift(other))

    def __or__(self, other: Self | int) -> Self:
        return self._arithmetic("|", self._lift(other))

    __radd__, __rmul__, pow = __add__, __mul__, __pow__

    def __rsub__(self, other: float) -> Self:
        return self._constant(other) - self

    def __rtruediv__(self, other: float) -> Self:
        return self._constant(other) / self

    def __rpow__(self, other: float) -> Self:
        return self._constant(other) ** self

    def __neg__(self) -> Self:
        return self * -1

    def __eq__(self, other: Self | float) -> Self:  # type: ignore[override]
        return self._comparison("==", self._lift(other))

    def __lt__(self, other: Self | float) -> Self:
        return self._comparison("<", self._lift(other))

    def __gt__(self, other: Self | float) -> Self:
        return self._comparison(">", self._lift(other))

    def __le__(self, other: Self | float) -> Self:
        return self._comparison("<=", self._lift(other))

    def __ge__(self, other: Self | float) -> Self:
        return self._comparison(">=", self._lift(other))

    def where(self, condition: Self, other: Self | float) -> Self:
        return self._select(condition, self._lift(other))

    def masked_fill(self, condition: Self, value: float) -> Self:
        return self._constant(value)._select(condition, self)

    def sqrt(self) -> Self:
        return self._function("sqrt")

    def abs(self) -> Self:
        return self._function("abs")

    def exp(self) -> Self:
        return self._function("exp")

    def log(self) -> Self:
        return self._function("log")

    def rsqrt(self) -> Self:
        return 1 / self.sqrt()

    def reciprocal(self) -> Self:
        return 1 / self

    def square(self) -> Self:
        return self * self

    def lerp(self, end: Self, weight: Self | float) -> Self:
        return self + (end - self) * weight

    def sign(self) -> Self:
        return self._constant(1).where(self > 0, self._constant(-1).where(self < 0, 0))

    def clamp(self, min: Self | float | None = None, max: Self | float | None = None) -> Self:
        low = self if min is None else self._bounded("min", self._lift(min))
        return low if max is None else low._bounded("max", self._lift(max))

    def maximum(self, other: Self) -> Self:
        return self.clamp(min=other)._unless_nan(other)

    def minimum(self, other: Self) -> Self:
        return self.clamp(max=other)._unless_nan(other)

    def _bounded(self, side: str, bound: Self) -> Self:
        """Clamped on the "min" or the "max" side. NaN stays NaN."""
        return bound.where(self < bound if side == "min" else self > bound, self)

    def _unless_nan(self, other: Self) -> Self:
        return self.where(other == other, other) if self.dtype.is_floating_point else self

    def _lift(self, other: Self | float) -> Self:
        if isinstance(other, int | float):
            return self._constant(other)
        if not isinstance(other, type(self)):
            raise TypeError(f"a kernel cannot use a {type(other).__name__}; pass it as an input")
        if other.dtype != self.dtype:
            raise TypeError(f"a kernel cannot mix {self.dtype} and {other.dtype}; use .where()")
        return other


class Traced(Arithmetic):
    @abstractmethod
    def _converted(self, dtype: torch.dtype) -> Self:
        """To another integer or float, or from a float to an integer; neither dtype is bf16."""

    @abstractmethod
    def amax(self, dim: int = -1, keepdim: bool = True) -> Self:
        """The largest integer in each block."""

    @abstractmethod
    def view(self, dtype: torch.dtype) -> Self: ...

    def __xor__(self, other: Self | int) -> Self:
        return self._arithmetic("^", self._lift(other))

    def __lshift__(self, other: int) -> Self:
        return self._arithmetic("<<", self._lift(other))

    def __rshift__(self, other: int) -> Self:
        return self._arithmetic(">>", self._lift(other))

    def to(self, dtype: torch.dtype) -> Self:
        if dtype == self.dtype:
            return self
        if self.dtype == torch.bfloat16:
            return (self.view(torch.int16).to(torch.int32) << 16).view(torch.float32).to(dtype)
        if dtype == torch.bfloat16 or dtype.is_floating_point > self.dtype.is_floating_point:
            raise TypeError(f"a kernel cannot convert {self.dtype} to {dtype}")
        if {self.dtype, dtype} == {torch.float16, torch.float64}:
            return self.to(torch.float32).to(dtype)
        return self._converted(dtype)

    def magnitude_bits(self) -> Self:
        """A float's bits without the sign. They rank as magnitudes do, with NaN highest."""
        bits = BITS[self.dtype.itemsize]
        return self.view(bits) & torch.iinfo(bits).max
