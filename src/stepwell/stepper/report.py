"""What a step did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepwell.errors import TrainingError
from stepwell.kernels.decision import Slot
from stepwell.runtime.result import Outcome
from stepwell.stepper.monitor.norms import Norms, ParameterStats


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
    _norms: Norms | None = field(default=None, compare=False)
    _usual: Norms | None = field(default=None, compare=False)
    """Those of the latest step before this one that is known not to have been skipped."""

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

    @property
    def parameters(self) -> Mapping[str, ParameterStats]:
        """The norms of each trained parameter, by name. They cover all ranks, and any rank may
        read them alone."""
        if self._norms is None:
            raise TrainingError(
                "DeepSpeed keeps the gradients, so there are no norms for each parameter; use "
                "FSDP2 or DDP"
            )
        return self._norms.by_name()

    @property
    def culprit(self) -> str | None:
        """The name of the parameter behind a skip. None if the step was made, or under DeepSpeed.

        Of gradients that are not finite it is the model's last, since backward spreads those to
        the earlier layers. For a spike, it is the one that added the most to the norm.
        """
        if self._norms is None or not self.skipped:
            return None
        return self._norms.culprit(self._usual)

    def to_dict(self) -> dict[str, Any]:
        """The figures of the whole step, without `parameters` and `culprit`."""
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
