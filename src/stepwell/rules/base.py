"""What a rule is."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor


class Rule(Protocol):
    """An elementwise update. It knows nothing of storage, clipping or devices.

    A rule is hashable, and its fields choose between variants of the maths; each variant becomes
    a kernel of its own. Numbers that may change between steps go through `coefficients` instead,
    so that a new rate compiles nothing.
    """

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of its state tensors. Each has the parameter's shape and starts at zero."""

    def coefficients(self, options: Mapping[str, Any], step: Tensor) -> Sequence[Tensor | float]:
        """The numbers that `update` needs, from a group's options.

        `step` holds each parameter's update count, this update included.
        """

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
        coefficients: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The next weight and moments.

        The reference backend calls this on tensors. A compiled backend calls it once, on symbolic
        values, so it may use only the tensor methods that those have, and nothing in place.
        """
