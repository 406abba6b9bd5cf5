"""What a step did."""

from dataclasses import dataclass, field
from typing import Any

from stepwell.kernels.decision import Slot
from stepwell.runtime.outcome import Outcome


@dataclass(frozen=True, repr=False)
class StepReport:
    """One step's figures. Those that come from the device wait for it when first read."""

    step: int
    """`Stepper.step_count` after this step, so the first is 1."""
    lr: float
    """The base rate that was used."""
    tokens_seen: int
    epoch: float | None
    _outcome: Outcome = field(compare=False)

    @property
    def grad_norm(self) -> float:
        """The global L2 norm, before clipping and without the loss scale."""
        return self._outcome.grad_norm

    @property
    def max_grad(self) -> float | None:
        """The largest magnitude of any gradient element, likewise. DeepSpeed does not give it."""
        return None if self._outcome.max_grad < 0 else self._outcome.max_grad

    @property
    def skipped(self) -> bool:
        """Whether the update was left out, for a spike or for a gradient that was not finite."""
        return self._outcome.skipped

    @property
    def spike(self) -> bool:
        """Whether it was for a spike."""
        return self._outcome.spike

    @property
    def loss(self) -> float:
        """The loss of the joined batch. NaN if nothing counted."""
        return self._outcome[Slot.LOSS]

    @property
    def loss_scale(self) -> float:
        """The scale that was used; 1 without loss scaling."""
        return self._outcome[Slot.LOSS_SCALE]

    def to_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "loss": self.loss,
            "lr": self.lr,
            "grad_norm": self.grad_norm,
            "max_grad": self.max_grad,
            "skipped": self.skipped,
            "spike": self.spike,
            "loss_scale": self.loss_scale,
            "tokens_seen": self.tokens_seen,
            "epoch": self.epoch,
        }

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"StepReport({fields})"
