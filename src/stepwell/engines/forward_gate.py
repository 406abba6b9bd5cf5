"""Stopping a forward pass before it begins a collective that another rank will not join."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch._compile import _disable_dynamo


class ForwardGate:
    """Calls `callback`, if there is one, before each forward pass of `modules`."""

    callback: Callable[[], None] | None = None

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._hooks = [each.register_forward_pre_hook(self, prepend=True) for each in modules]

    def __call__(self, module: nn.Module, inputs: object) -> None:
        if self.callback is not None:
            self._call()

    @_disable_dynamo
    def _call(self) -> None:
        assert self.callback is not None
        self.callback()

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a gate that never calls anything."""
        return type(self), ((),)
