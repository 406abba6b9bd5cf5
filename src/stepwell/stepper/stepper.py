"""`Stepper`: everything between the loss and the next forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, SupportsFloat, cast

import torch
from torch import Tensor
from typing_extensions import TypeVar

from stepwell import migrations
from stepwell.distributed.shards import whole
from stepwell.distributed.topology import Topology
from stepwell.engines.detection import Trainable, engine_for
from stepwell.errors import CheckpointError, TrainingError, warn
from stepwell.kernels.decision import Slot
from stepwell.loading import Source, as_recipe
from stepwell.names import names_of
from stepwell.optim.copies import MasterCopies
from stepwell.recipe.building import set_guards
from stepwell.runtime.grad_stats import Controls
from stepwell.runtime.guards import Guards
from stepwell.runtime.named import check_same_names, load_named_state_dict, named_state_dict
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import number
from stepwell.runtime.result import StepResult
from stepwell.runtime.resume import keep_saved_schedule
from stepwell.stepper.accumulation import Accumulation
from stepwell.stepper.averages import BufferAverages
from stepwell.stepper.base_rate import BaseRate
from stepwell.stepper.capture import CapturedStep, capture
from stepwell.stepper.gradients import CANNOT_ACCUMULATE, check_release
from stepwell.stepper.loss_scale import LossScale
from stepwell.stepper.parameters import Parameters
from stepwell.stepper.rates import Rates, check_agreement, with_optimizers_own
from stepwell.stepper.replicas import agree_on_backend, check_replicas, check_stages
from stepwell.stepper.report import StepReport
from stepwell.stepper.scheduler import write_weight_decay
from stepwell.stepper.votes import Votes
from stepwell.stepper.window import Batch, Count

if TYPE_CHECKING:
    from accelerate import Accelerator

Driven = TypeVar("Driven", bound=torch.optim.Optimizer, default=Optimizer, covariant=True)


class Stepper(Generic[Driven]):
    """Accumulates, scales, clips, schedules and updates, as a recipe says.

    Args:
        model: The module to train, which may be wrapped in DDP or FSDP, or a pipeline stage. A
            mapping names several, and `stepper.model[name]` is then what to call.
        recipe: A `Recipe`, or anything that `load_recipe` reads.
        optimizer: Any torch optimizer, in place of the recipe's. The recipe still sets the
            schedule and the clipping, and the rate if it names one.
        accelerator: Prepares the model, on whichever engine it is set up for.
        batches_per_epoch: A rank's micro-batches in one pass over the data, for `epoch`.
        steps_per_epoch: The updates in one pass, for a schedule with lengths in epochs. Without
            `batches_per_epoch`, it also gives `epoch`.
        topology: What the model's wrappers and meshes do not show about the run's ranks.
        check_replicas_every: The steps between calls to `check_replicas`.
    """

    def __init__(
        self,
        model: Trainable,
        recipe: Source,
        *,
        optimizer: Driven | None = None,
        accelerator: "Accelerator | None" = None,
        batches_per_epoch: int | None = None,
        steps_per_epoch: int | None = None,
        topology: Topology | None = None,
        check_replicas_every: int | None = None,
    ) -> None:
        _check_counts(
            batches_per_epoch=batches_per_epoch,
            steps_per_epoch=steps_per_epoch,
            check_replicas_every=check_replicas_every,
        )
        recipe = as_recipe(recipe)
        self._steps_per_epoch = recipe.schedule.steps_per_epoch or steps_per_epoch
        if steps_per_epoch not in (None, self._steps_per_epoch):
            raise TrainingError(
                f"steps_per_epoch={steps_per_epoch}, but the recipe's schedule has "
                f"{self._steps_per_epoch}; set it in one place"
            )
        if steps_per_epoch is not None:
            recipe = recipe.with_steps_per_epoch(steps_per_epoch)
        engine, driven = engine_for(model, optimizer, recipe, accelerator, topology)
        if optimizer is not None or (engine.owns_optimizer and accelerator is None):
            check_agreement(recipe, driven)
            recipe = with_optimizers_own(recipe, driven)
        self.recipe, self._base_rate, self._engine = recipe, BaseRate(recipe), engine
        self.model: Any = engine.model
        self.topology, self.optimizer = engine.topology, cast(Driven, driven)
        self._guarded = guarded = engine.guard(driven, recipe.master_bits)
        guarded.topology = engine.topology
        set_guards(guarded, recipe)
        self._rates = Rates(driven, recipe.optimizer.lr)
        if recipe.schedule.keep_saved:
            keep_saved_schedule(driven)
        self._parameters = Parameters(engine, guarded, recipe, joins=optimizer is None)
        self._votes = Votes(engine.topology)
        self._accumulation = Accumulation(engine, guarded, self._votes, recipe.accumulation)
        self._averages = BufferAverages(guarded)

        self._releases = bool(driven.param_groups[0].get("gradient_release"))
        if self._releases:
            check_release(engine, recipe)
        self._loss_scale = LossScale(recipe.loss_scale, engine, driven)
        if accelerator is not None and accelerator.mixed_precision == "fp16":
            self._loss_scale.turn_on()
        self._accumulation.choose_dtypes()
        if engine.ranks > 1:
            agree_on_backend(self.optimizer, self._votes.group)

        self._batches_per_epoch, self._check_every = batches_per_epoch, check_replicas_every
        self._step_count = self._schedule_step = 0
        self._restored_epoch = Fraction(0)
        self._has_updated = self._interrupted = False
        self._built_optimizer = optimizer is None
        self._schedule()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the ranks' side group, and take the Stepper's hooks off the model."""
        self._votes.close()
        self._engine.narrow_gradients()
        self._engine.close()

    @property
    def engine(self) -> str:
        """One of "local", "ddp", "fsdp1", "fsdp2", "deepspeed", "pipeline" and "manual"."""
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
        return self._lr

    @property
    def syncing(self) -> bool:
        """False only while `accumulate` has more micro-batches to come."""
        window = self._accumulation.window
        return window is None or not window.running or window.on_last

    @property
    def tokens_seen(self) -> int:
        """The tokens of every micro-batch that was used in a finished window, on all ranks."""
        return self._accumulation.tokens_seen

    @property
    def epoch(self) -> float | None:
        """The passes over the data so far, as a fraction. None if an epoch has no stated length."""
        if self._batches_per_epoch is None:
            return self._steps_per_epoch and self._step_count / self._steps_per_epoch
        start, length = self._restored_epoch, self._batches_per_epoch
        batches = start.numerator * length + self._accumulation.batches * start.denominator
        return batches / (start.denominator * length)  # adding Fractions is slow

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, loss-scale back-offs included. Waits for the device."""
        return self._guarded.skipped_steps

    @property
    def recent_skips(self) -> dict[int, str | None]:
        """The last 64 skipped steps, each with its culprit. Waits for the device.

        Overflows that only made the loss scale back off are left out.
        """
        return self._guarded.recent_skips

    def accumulate(
        self,
        batches: Iterable[Batch],
        weight: Count[Batch] | None = None,
        *,
        tokens: Count[Batch] | None = None,
    ) -> Iterator[Batch]:
        """Read all of `batches`, then yield each; their update is that of one joined batch.

        All ranks call it, and the joined batch is that of them all. A micro-batch that gets no
        `backward`, as after `continue` or `break`, is left out of the joined batch.

        Args:
            weight: How many terms a micro-batch's loss averages over. By default, its target
                tokens if it has `labels`, and otherwise its rows.
            tokens: What a micro-batch adds to `tokens_seen`. By default, its `weight` if given.
        """
        window = list(batches)
        if self._releases and len(window) > 1:
            raise TrainingError(CANNOT_ACCUMULATE)
        if self._engine.ranks > 1:
            if self.topology.stages > 1 and (len(window) > 1 or weight is not None):
                raise TrainingError(
                    "a pipeline's schedule splits the batch and weighs its parts; give "
                    "accumulate() one batch, and tokens= in place of weight="
                )
            self._parameters.refresh()  # the engine must know of new ones before their first pass
        yield from self._accumulation.run(window, weight, tokens)

    def backward(self, loss: Tensor, *, reduction: Literal["mean", "sum"] = "mean") -> None:
        """Add the gradients of a micro-batch's mean or summed loss, at its share of the window.

        Outside `accumulate` they are added unweighted, and each call counts as a micro-batch.
        """
        if reduction not in ("mean", "sum"):
            raise TrainingError(f"reduction={reduction!r} is unknown; use 'mean' or 'sum'")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
            raise TrainingError(f"the loss {found}; give a tensor of one element")
        if self._releases:  # backward itself will update
            if self._accumulation.loss is not None:
                raise TrainingError(CANNOT_ACCUMULATE)
            self._rates.check()
            self._schedule()
        if self._loss_scale.is_undecided and self._accumulation.loss is None:
            self._loss_scale.notice(loss)
        self._accumulation.backward(loss, reduction, self._loss_scale.value)

    def step(
        self,
        *,
        lr: float | None = None,
        advance: bool = True,
        losses: Sequence[Tensor] | None = None,
    ) -> StepReport:
        """Set the rates, clip, update and clear the gradients.

        Args:
            lr: The base rate of this step, in place of the schedule's.
            advance: Whether the schedule moves on.
            losses: The losses of backward passes that ran elsewhere, whose mean is then reported.
                In a pipeline, every stage passes the list that it gave to the schedule.
        """
        accumulation = self._accumulation
        if self._releases and lr is not None:
            raise TrainingError(
                "with gradient_release, backward has updated already; edit lr_scale before it"
            )
        self._check_not_interrupted("step")
        self._rates.check()
        rate = self._lr if lr is None else number("lr", lr)
        may_lack_scale = self._loss_scale.value is not None and accumulation.loss is None
        if may_lack_scale and accumulation.has_gradients():
            raise TrainingError(
                "these gradients lack the loss scale; call stepper.backward(loss), "
                "not loss.backward()"
            )
        accumulation.finish()
        if self._parameters.join():
            self._schedule()
            accumulation.choose_dtypes(afresh=True)
        self._rates.write(rate)
        self._engine.before_update()
        if isinstance(self._guarded, MasterCopies) and self._guarded.master_bits == 16:
            accumulation.round_gradients()
        if self._loss_scale.is_undecided:
            self._loss_scale.decide(self._votes.group if self._engine.ranks > 1 else None)
        if self.topology.stages > 1 and not self._has_updated:
            check_stages(self._engine, self._votes.group)
        controls = self._controls(accumulation.loss if losses is None else self._mean_of(losses))
        return self._make_step(controls, rate, advance=advance)

    def capture(self, work: Callable[[], object]) -> Callable[[], StepReport]:
        """Capture `work` and a `step` in a CUDA graph. Each call of the result is one more step.

        The optimizer must be `capturable`, and must have made a step. Capturing itself makes none.
        It calls `work` once more to warm up, and puts the buffers and torch's generators back.
        The steps that `monitor.every` picks call `work`, and do not use the graph.

        Args:
            work: The forward passes and the calls to `backward`, on tensors that stay in place.
        """
        self._rates.check()
        self._check_not_interrupted("capture a step")

        def step() -> StepResult:
            work()
            self._accumulation.finish()
            controls = self._controls(self._accumulation.loss)
            return self._adjust_loss_scale(self._guarded.update(controls))

        captured = capture(
            work, step, self._engine, self.optimizer, self.recipe, self._accumulation
        )

        def replay() -> StepReport:
            every = self._guarded.guard_options.monitor_every
            if every is not None and (self._step_count + 1) % every == 0:
                work()
                return self.step()
            self._check_not_interrupted("step")
            self._rates.check()
            self._rates.write(self._lr)
            return self._make_step(self._controls(None), self._lr, advance=True, graph=captured)

        return replay

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block the model holds the averages of its weights and its float buffers.

        Afterwards every bit is as it was. All ranks call this.
        """
        if not isinstance(optimizer := self.optimizer, Optimizer):
            raise TrainingError("only stepwell's optimizers keep averages; use one, with ema_decay")
        with optimizer.averaged(), self._averages.swapped_in():
            yield

    def accept_interrupted_step(self) -> None:
        """Go on after a step was interrupted, though some parameters may have missed its update."""
        self._interrupted = False
        self._guarded.accept_interrupted_step()
        self.zero_grad()

    def observe(self, metric: SupportsFloat) -> None:
        """Give a plateau schedule its metric. All ranks call this, and their mean counts."""
        value = float(metric)
        if self._engine.ranks > 1:
            value = math.fsum(values := self._votes.group.gather_objects(value)) / len(values)
        self._rates.check()
        self._base_rate.observe(value)
        self._schedule()

    def check_replicas(self) -> dict[str, list[list[int]]]:
        """Compare checksums of the weights and the state that should be equal between ranks.

        All ranks call this, and raise `TrainingError` if anything that is trained differs. Frozen
        weights that differ get a warning, and are given with the ranks that hold each version.
        It waits for the device.
        """
        if self._engine.ranks == 1:
            return {}
        return check_replicas(self._engine, self.optimizer, self._votes.group, frozen=True)

    def zero_grad(self) -> None:
        """Drop the gradients gathered since the last step, as after running out of memory."""
        self._accumulation.drop()
        self._parameters.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the weights. The optimizer's state is keyed by parameter name.

        Under DeepSpeed the engine keeps that, and `Checkpoints` saves it beside this.
        """
        self._check_not_interrupted("save the Stepper")
        if not self._accumulation.is_empty:
            raise TrainingError(
                "the Stepper holds gradients, which are not saved; save after step()"
            )
        epoch = self._restored_epoch
        if self._batches_per_epoch is not None:
            epoch += Fraction(self._accumulation.batches, self._batches_per_epoch)
        return {
            "step_count": self._step_count,
            "schedule_step": self._schedule_step,
            "tokens_seen": self.tokens_seen,
            "epoch": list(epoch.as_integer_ratio()),
            "plateau": self._base_rate.state_dict(),
            "loss_scale": self._loss_scale.state_dict(),
            "buffer_averages": self._averages.state_dict(),
            "guards": self._guarded.guards.state_dict(),
            "recipe": self.recipe.to_dict(),
            **self._parameters.state_dict(),
            "optimizer": self._optimizer_state(),
        }

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise if `state` is not that of a Stepper over the same parameters."""
        if "step_count" not in state or "optimizer" not in state:
            raise CheckpointError(
                "this is not a Stepper's state; load an optimizer's into stepper.optimizer"
            )
        now = self.recipe.optimizer.name
        then = migrations.stepper_recipe(state, now)["optimizer"]["name"]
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
            check_same_names(set(self.names_after_restore(state)), state["optimizer"])

    def names_after_restore(self, state: Mapping[str, Any]) -> list[str]:
        """The names of the parameters that the optimizer will hold once `state` is loaded."""
        return self._parameters.names_after_restore(migrations.stepper_state(state, None))

    def load_state_dict(self, state: Mapping[str, Any], *, assign: bool = False) -> None:
        """Go on from `state`. Where the recipe has changed, the new one applies, with a warning.

        Parameters that the saved run had unfrozen or frozen since its start are made so again.
        With `assign`, the state's tensors are taken over rather than copied.
        """
        self.check_state_dict(state)
        earlier = migrations.stepper_recipe(state, self.recipe.optimizer.name)
        if self.recipe.schedule.keep_saved:
            self.recipe = self.recipe.with_schedule_of(earlier)
            self._base_rate = BaseRate(self.recipe)
        if changes := self.recipe.differences(earlier):
            warn(f"the recipe has changed, and the new one applies: {'; '.join(changes)}")
        state = migrations.stepper_state(state, changes if self._built_optimizer else None)
        self._accumulation.reset(state["tokens_seen"])
        self._parameters.restore(state)
        if (saved := state["optimizer"]) is not None:
            load_named_state_dict(
                self.optimizer, names_of(self.model), saved, assign=assign, quiet=True
            )
        self._guarded.guards = Guards(state["guards"])
        self._guarded.accept_interrupted_step()
        self._step_count, self._schedule_step = state["step_count"], state["schedule_step"]
        self._restored_epoch, self._interrupted = Fraction(*state["epoch"]), False
        self._base_rate.load_state_dict(state["plateau"])
        self._loss_scale.load_state_dict(state["loss_scale"])
        self._guarded.watch(self.model)
        self._averages.load_state_dict(state["buffer_averages"])
        self._accumulation.choose_dtypes(afresh=True)
        self._schedule()

    def _controls(self, loss: Tensor | None) -> Controls:
        if (scale := self._loss_scale).value is None:
            return Controls(None, None, loss, self._engine.ranks > 1, driven=True)
        return Controls(scale.value, None, loss, self._engine.ranks > 1, scale.minimum, driven=True)

    def _adjust_loss_scale(self, result: StepResult) -> StepResult:
        if self._loss_scale.value is not None:
            self._loss_scale.update(result.decision[Slot.NORM])
        return result

    def _make_step(
        self, controls: Controls, rate: float, *, advance: bool, graph: CapturedStep | None = None
    ) -> StepReport:
        """A step that was made is counted even if an error follows, such as one for its skip."""
        earlier, self._interrupted = self._guarded.last_step, True
        try:
            (self._guarded.update if graph is None else graph.replay)(controls)
        finally:
            if (result := self._guarded.last_step) is not None and result is not earlier:
                if graph is None:
                    self._adjust_loss_scale(result)
                self._averages.update(result.decision)
                tokens, epoch = self._accumulation.tokens_seen, self._epoch_after_step()
                report = StepReport(result, rate, tokens, epoch)
                self._accumulation.clear()
                self._step_count += 1
                self._schedule_step += bool(advance)
                self._schedule()
            self._interrupted = False
        if self._engine.ranks > 1:
            self._check_replicas_if_due(report)
        return report

    def _check_not_interrupted(self, doing: str) -> None:
        if self._interrupted or self._guarded.interrupted:
            raise TrainingError(
                f"cannot {doing}: a step was interrupted after its update had begun; resume from a "
                "checkpoint, or call stepper.accept_interrupted_step() to go on from these weights"
            )

    def _schedule(self) -> None:
        """Make the optimizer ready for the next step, which under release begins in backward."""
        self._lr = self._base_rate.at(self._schedule_step)
        self._rates.write(self._lr)
        write_weight_decay(self.optimizer, self.recipe, self._schedule_step)
        self._guarded.guards.steps = self._step_count

    def _epoch_after_step(self) -> float | None:
        if self._batches_per_epoch is None:
            return self._steps_per_epoch and (self._step_count + 1) / self._steps_per_epoch
        return self.epoch

    def _mean_of(self, losses: Sequence[Tensor]) -> Tensor:
        """The report averages over all ranks, and only a pipeline's last stage has losses."""
        if not losses:
            return torch.tensor(0.0 if self.topology.stages > 1 else math.nan)
        parts = [whole(loss.detach()).float().reshape(()) for loss in losses]
        return torch.stack(parts).mean() * self.topology.stages

    def _check_replicas_if_due(self, report: StepReport) -> None:
        """Each start's first update is checked too, as it shows gradients that nothing averages."""
        if self._check_every is not None and self._step_count % self._check_every == 0:
            self.check_replicas()
        elif not self._has_updated:
            check_replicas(self._engine, self.optimizer, self._votes.group, frozen=False)
        self._has_updated = self._has_updated or (report.lr > 0 and not report.skipped)

    def _optimizer_state(self) -> dict[str, Any] | None:
        if self._engine.owns_optimizer:
            return None
        return named_state_dict(self.optimizer, names_of(self.model))


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise TrainingError(f"{name}={count}; make it 1 or more")
