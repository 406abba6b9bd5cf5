"""Gradient release: hooks that update each parameter as soon as backward has its gradient."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell.runtime.gradients import Reading
from stepwell.runtime.options import Group


class Release:
    """The hooks last no longer than their optimizer."""

    def __init__(self, update: Callable[[Tensor, int], None]) -> None:
        """`update` is the optimizer's method, and gets a parameter and its group's index."""
        self._update = weakref.WeakMethod(update)
        self._handles: dict[Tensor, RemovableHandle] = {}
        self.readings: dict[Tensor, Reading] = {}
        """Of the parameters that were updated since the last `step`."""
        self.repeated: Tensor | None = None
        """One that was updated twice since then."""
        weakref.finalize(self, _remove, self._handles)

    def hook(self, groups: Sequence[Group]) -> None:
        """Hook every parameter that can be and is not yet."""
        for index, group in enumerate(groups):
            for param in group["params"]:
                if param.requires_grad and param not in self._handles:
                    hook = _Hook(self._update, index)
                    self._handles[param] = param.register_post_accumulate_grad_hook(hook)

    def take(self) -> Reading:
        """One reading for all those parameters."""
        readings, self.readings = self.readings, {}
        return Reading.merged(list(readings.values()))


class _Hook:
    def __init__(
        self, update: Callable[[], Callable[[Tensor, int], None] | None], group: int
    ) -> None:
        self._update, self._group = update, group

    def __call__(self, param: Tensor) -> None:
        if (update := self._update()) is not None:
            update(param, self._group)


def _remove(handles: dict[Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
