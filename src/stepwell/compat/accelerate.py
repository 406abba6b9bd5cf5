"""A loader that `Accelerator.prepare` leaves as it is, since it divides its data by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Preparable:
    """Accelerate would rebuild any other loader around a sampler of its own."""

    use_stateful_dataloader = True
    """So that `save_state` and `load_state` take its position."""
    remainder = 0
    """It pads nothing, so `gather_for_metrics` has nothing to drop."""
    end_of_dataloader = False
    """During the last batch, so that `accelerator.accumulate` ends its window."""
    _is_prepared = False

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this as it prepares the loader, and gives no other sign of that."""
        self._is_prepared = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._is_prepared = value

    @contextmanager
    def _under_accelerate(self) -> Iterator[Any]:
        """Gives the function that moves a batch to the rank's device, if there is one."""
        if not self._is_prepared:
            yield None
            return
        from accelerate.state import AcceleratorState, GradientState
        from accelerate.utils import send_to_device

        device, state = AcceleratorState().device, GradientState()
        state._add_dataloader(self)
        try:
            yield lambda batch: send_to_device(batch, device)
        finally:
            state._remove_dataloader(self)
