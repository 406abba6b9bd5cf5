"""`Stepper`: everything between the loss and the next forward pass."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from stepwell.distributed.shards import whole
from stepwell.engines.detection import engine_for
from stepwell.engines.updates import parameters_of
from stepwell.errors import CheckpointError, TrainingError, warn
from stepwell.loading import Source, load_recipe
from stepwell.names import names_of
from stepwell.recipe.schema import Recipe
from stepwell.runtime.named import check_same_parameters, load_named_state_dict, named_state_dict
from stepwell.runtime.options import number
from stepwell.stepper.features import (
    CANNOT_ACCUMULATE,
    accumulate_in_fp32,
    releases_gradients,
)
from stepwell.stepper.rates import Rates
from stepwell.stepper.regroup import group_options, reapply, regrouped, with_schedules
from stepwell.stepper.report import StepReport
from stepwell.stepper.scheduler import write_weight_decay
from stepwell.stepper.update import Updater
from stepwell.stepper.window import Batch, Count, Window, nullified

if TYPE_CHECKING:
    from accelerate import Accelerator


class Stepper:
    """Accumulates, scales, clips, schedules and updates, as a recipe says.

    Args:
        model: The module to train, which may be wrapped in DDP or sharded by FSDP2.
        recipe: A `Recipe`, or anything that `load_recipe` reads.
        optimizer: Any torch optimizer, in place of the recipe's. The recipe still sets the rate,
            the schedule and the clipping.
        accelerator: Prepares the model, on whichever engine it is set up for.
        batches_per_epoch: A rank's micro-batches in one pass over the data, for `epoch`.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Source,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        accelerator: "Accelerator | None" = None,
        batches_per_epoch: int | None = None,
    ) -> None:
        if batches_per_epoch is not None and batches_per_epoch < 1:
            raise TrainingError(f"batches_per_epoch={batches_per_epoch}; make it 1 or more")
        self.recipe = recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
        self._engine = engine = engine_for(model, optimizer, recipe, accelerator)
        self.model: nn.Module = engine.model
        self.topology = engine.topology
        self.optimizer: torch.optim.Optimizer = engine.optimizer
        self._rates = Rates(self.optimizer, recipe.optimizer.lr)
        self._built = group_options(self.optimizer)

        fp16_products = accelerator is not None and accelerator.mixed_precision == "fp16"
        self._updater = Updater(
            engine, recipe, fp16_products=fp16_products, names=partial(names_of, self.model)
        )
        self._loss_scale = scale = self._updater.loss_scale
        self._releases = releases_gradients(engine, recipe, scaled=scale is not None)
        if recipe.accumulation.fp32:
            accumulate_in_fp32(engine)

        self._batches_per_epoch = batches_per_epoch
        self._step_count = self._schedule_step = self._tokens_seen = 0
        self._epoch = Fraction(0)
        self._window: Window | None = None
        self._loss: Tensor | None = None
        self._schedule()

    @property
    def engine(self) -> str:
        """What was detected: "local", "ddp", "fsdp2" or "deepspeed"."""
        return self._engine.name

    @property
    def step_count(self) -> int:
        """The number of calls to `step`, skipped or not."""
        return self._step_count

    @property
    def schedule_step(self) -> int:
        """The number of those that advanced the schedule."""
        return self._schedule_step

    @property
    def done(self) -> bool:
        """Whether the schedule has reached `total_steps`. Without that it never has."""
        total = self.recipe.schedule.total_steps
        return total is not None and self._schedule_step >= total

    @property
    def lr(self) -> float:
        """The base rate of the next step."""
        return self.recipe.lr_at(self._schedule_step)

    @property
    def syncing(self) -> bool:
        """False only while `accumulate` has more micro-batches to come."""
        return self._window is None or self._window.on_last

    @property
    def tokens_seen(self) -> int:
        """The tokens in every window that `accumulate` has finished, on all ranks."""
        return self._tokens_seen

    @property
    def epoch(self) -> float | None:
        """The passes over the data so far, as a fraction. None without `batches_per_epoch`."""
        return None if self._batches_per_epoch is None else float(self._epoch)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, loss-scale back-offs included. Waits for the device."""
        return self._updater.skipped_steps

    def accumulate(
        self,
        batches: Iterable[Batch],
        weight: Count[Batch] | None = None,
        *,
        tokens: Count[Batch] | None = None,
    ) -> Iterator[Batch]:
        """Read all of `batches`, then yield each; their update is that of one joined batch.

        All ranks call it, and the joined batch is that of them all.

        Args:
            weight: How many terms a micro-batch's loss averages over. By default they are equal.
            tokens: What a micro-batch adds to `tokens_seen`. By default, its `weight` if given.
        """
        if self._window is not None:
            raise TrainingError("accumulate() is already running; finish its loop first")
        window = list(batches)
        if self._releases and len(window) > 1:
            raise TrainingError(CANNOT_ACCUMULATE)
        self._window = shares = Window.of(window, weight, tokens, self._engine)
        try:
            for shares.position, batch in enumerate(window):
                with self._engine.micro_batch(last=shares.on_last):
                    yield batch
        finally:
            self._window = None
        self._tokens_seen += shares.tokens
        if self._batches_per_epoch is not None:
            self._epoch += Fraction(len(window), self._batches_per_epoch)

    def backward(self, loss: Tensor, *, reduction: Literal["mean", "sum"] = "mean") -> None:
        """Add the gradients of a micro-batch's mean or summed loss, at its share of the window.

        Outside `accumulate` they are added unweighted.
        """
        if reduction not in ("mean", "sum"):
            raise TrainingError(f"reduction={reduction!r} is unknown; use 'mean' or 'sum'")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
            raise TrainingError(f"the loss {found}; give a tensor of one element")
        share = 1.0 if self._window is None else self._window.share(reduction)
        if share == 0:  # a mean over no tokens is NaN, and 0 times that would be too
            if self._engine.lockstep or (self._engine.ranks > 1 and self.syncing):
                with nullified(loss):
                    self._engine.backward(loss.reshape(()))
                if self._loss is None and self._window and self._window.mean_total:
                    self._loss = torch.zeros((), device=loss.device)
            return
        if self._releases:  # backward itself will update
            if self._loss is not None:
                raise TrainingError(CANNOT_ACCUMULATE)
            self._rates.check()
            self._schedule()
        part = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
        scale = self._loss_scale
        with self._engine.micro_batch(last=True) if self._window is None else nullcontext():
            self._engine.backward(part if scale is None else part * scale.value.to(part.device))
        part = whole(part.detach())
        self._loss = part if self._loss is None else self._loss + part

    def step(self, *, lr: float | None = None, advance: bool = True) -> StepReport:
        """Set the rates, clip, update and clear the gradients.

        Args:
            lr: The base rate of this step, in place of the schedule's.
            advance: Whether the schedule moves on.
        """
        if self._window is not None:
            raise TrainingError("step() was called inside accumulate()'s loop; call it after")
        if self._loss_scale is not None and self._loss is None and self._has_gradients():
            raise TrainingError(
                "these gradients lack the loss scale; call stepper.backward(loss), "
                "not loss.backward()"
            )
        if self._releases and lr is not None:
            raise TrainingError(
                "with gradient_release, backward has updated already; edit lr_scale before it"
            )
        self._rates.check()
        rate = self.lr if lr is None else number("lr", lr)
        self._rates.write(rate)
        report = self._updater.update(
            self._loss,
            step=self._step_count + 1,
            lr=rate,
            tokens_seen=self._tokens_seen,
            epoch=self.epoch,
        )
        self.zero_grad()
        self._step_count += 1
        self._schedule_step += bool(advance)
        self._schedule()
        self._updater.count(report)
        return report

    def zero_grad(self) -> None:
        """Drop the gradients gathered since the last step, as after running out of memory."""
        self._engine.zero_grad()
        self._loss = None

    def state_dict(self) -> dict[str, Any]:
        """Everything but the weights. The optimizer's state is keyed by parameter name.

        Under DeepSpeed the engine keeps that, and `Checkpoints` saves it beside this.
        """
        if self._window is not None or self._loss is not None:
            raise TrainingError(
                "the Stepper holds gradients, which are not saved; save after step()"
            )
        return {
            "step_count": self._step_count,
            "schedule_step": self._schedule_step,
            "tokens_seen": self._tokens_seen,
            "epoch": list(self._epoch.as_integer_ratio()),
            **self._updater.state_dict(),
            "recipe": self.recipe.to_dict(),
            "built_groups": self._built,
            "optimizer": self._optimizer_state(),
        }

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise if `state` is not that of a Stepper over the same parameters."""
        if "step_count" not in state or "optimizer" not in state:
            raise CheckpointError(
                "this is not a Stepper's state; load an optimizer's into stepper.optimizer"
            )
        then, now = state["recipe"]["optimizer"]["name"], self.recipe.optimizer.name
        if then != now and {then, now} != {"adam", "adamw"}:
            raise CheckpointError(
                f"the state is that of {then}, and the recipe now asks for {now}; change it back, "
                "or start a new run from these weights with weights_only=True"
            )
        if (state["optimizer"] is None) != self._engine.owns_optimizer:
            raise CheckpointError(
                "only DeepSpeed resumes DeepSpeed's optimizer state, and it resumes no other; "
                "use the same engine, or start a new run from these weights with weights_only=True"
            )
        if state["optimizer"] is not None:
            check_same_parameters(self.optimizer, names_of(self.model), state["optimizer"])

    def load_state_dict(self, state: Mapping[str, Any], *, assign: bool = False) -> None:
        """Go on from `state`. Where the recipe has changed, the new one applies, with a warning.

        With `assign`, the state's tensors are taken over rather than copied.
        """
        self.check_state_dict(state)
        if self.recipe.schedule.keep_saved:
            self.recipe = self.recipe.with_schedule_of(state["recipe"])
            self._built = with_schedules(self._built, state["built_groups"])
        if changes := self.recipe.differences(state["recipe"]):
            warn(f"the recipe has changed, and the new one applies: {'; '.join(changes)}")
        names, built = names_of(self.model), (state["built_groups"], self._built)
        if state["optimizer"] is None:
            reapply(self.optimizer, *built)
        else:
            saved = regrouped(self.optimizer, names, state["optimizer"], *built)
            load_named_state_dict(self.optimizer, names, saved, assign=assign)
        self._step_count, self._schedule_step = state["step_count"], state["schedule_step"]
        self._tokens_seen, self._epoch = state["tokens_seen"], Fraction(*state["epoch"])
        self._updater.load_state_dict(state)
        self.zero_grad()
        self._schedule()

    def _schedule(self) -> None:
        self._rates.write(self.lr)
        write_weight_decay(self.optimizer, self.recipe, self._schedule_step)

    def _has_gradients(self) -> bool:
        return any(param.grad is not None for param in parameters_of(self.optimizer))

    def _optimizer_state(self) -> dict[str, Any] | None:
        if self._engine.owns_optimizer:
            return None
        return named_state_dict(self.optimizer, names_of(self.model))
