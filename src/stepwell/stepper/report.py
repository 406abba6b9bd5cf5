"""What a Stepper's step did."""

from typing import Any

from stepwell.kernels.decision import Slot
from stepwell.runtime.result import StepResult


class StepReport(StepResult):
    """One step's figures. Those that come from the device wait for it when first read.

    Attributes:
        lr: The base rate that was used.
        tokens_seen: `Stepper.tokens_seen` after this step.
        epoch: `Stepper.epoch` after this step.
    """

    __slots__ = ("epoch", "lr", "tokens_seen")

    def __init__(
        self, result: StepResult, lr: float, tokens_seen: int, epoch: float | None
    ) -> None:
        super().__init__(
            result.step, result.decision, result._numbers, result._squares, result._baseline
        )
        self.lr, self.tokens_seen, self.epoch = lr, tokens_seen, epoch

    @property
    def loss(self) -> float:
        """The loss of the joined batch. NaN if nothing counted."""
        return self._read(Slot.LOSS)

    def to_dict(self) -> dict[str, Any]:
        """The figures of the whole step, without `parameters` and `culprit`."""
        return {
            "step": self.step,
            "loss": self.loss,
            "lr": self.lr,
            **super().to_dict(),
            "tokens_seen": self.tokens_seen,
            "epoch": self.epoch,
        }

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"StepReport({fields})"
