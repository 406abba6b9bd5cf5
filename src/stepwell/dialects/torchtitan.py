"""torchtitan's TOML job config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from stepwell.dialects.base import Context, Data, Dialect, Keys, schedule
from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Beta, Count, Fraction, Number, PositiveCount

OptimizerName = Annotated[Literal["adam", "adamw"], AnyCase]
DecayType = Annotated[Literal["linear", "sqrt", "cosine"], AnyCase]


class _Optimizer(Keys):
    closed = True

    name: OptimizerName = "adamw"
    lr: Number = 8e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Number = 1e-8
    weight_decay: Number = 0.1
    implementation: str = "fused"
    fused: bool = False
    early_step_in_backward: bool = False


class _Scheduler(Keys):
    closed = True

    warmup_steps: Count = 200
    total_steps: PositiveCount | None = None
    decay_ratio: Fraction | None = None
    decay_type: DecayType = "linear"
    min_lr_factor: Fraction = 0.0
    lr_min: Fraction | None = None
    """The earlier name of `min_lr_factor`."""


class _Training(Keys):
    steps: PositiveCount = 10000
    max_norm: Number = 1.0
    warmup_steps: Count | None = None
    """Until there was an `lr_scheduler` section."""


class Torchtitan(Dialect):
    dialect = "torchtitan"
    marks = (
        *("job.dump_folder", "model.flavor", "parallelism.data_parallel_shard_degree"),
        *("training.data_parallel_shard_degree", "training.local_batch_size", "training.max_norm"),
        *("lr_scheduler.decay_ratio", "lr_scheduler.decay_type", "lr_scheduler.min_lr_factor"),
    )

    optimizer: _Optimizer = Field(default_factory=_Optimizer)
    lr_scheduler: _Scheduler = Field(default_factory=_Scheduler)
    training: _Training = Field(default_factory=_Training)

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        found = {key for key, value in block.items() if isinstance(value, dict)}
        is_native = not found.isdisjoint({"schedule", "clip"})
        return len(found & cls.model_fields.keys()) > 1 and not is_native

    def translate(self, context: Context) -> Data:
        adam, rates, run = self.optimizer, self.lr_scheduler, context.length(self.training.steps)
        assert run is not None
        adam.unused(context, ["implementation", "fused"], "as stepwell's update is always fused")
        adam.unused(context, ["early_step_in_backward"], "here; set optimizer.gradient_release")
        if rates.lr_min is not None:
            context.deprecated("lr_min", "min_lr_factor")
        floor = rates.min_lr_factor if rates.lr_min is None else rates.lr_min
        horizon, warmup = rates.total_steps or run, self.training.warmup_steps
        if warmup is None:
            shape, ratio = rates.decay_type, rates.decay_ratio
            section = curve(shape, run, horizon, rates.warmup_steps, ratio, floor)
        elif rates.model_fields_set:
            raise RecipeError("training.warmup_steps is from before lr_scheduler; move it there")
        else:  # update k had (k + 1) / (warmup + 1) of the rate
            decay = {"decay_start": warmup, "decay_steps": max(1, run - warmup)}
            section = schedule("linear", run, warmup + 1, warmup_offset=1, **decay)
        return {
            "optimizer": {
                **adam.model_dump(include={"name", "lr", "eps", "weight_decay"}),
                "betas": (adam.beta1, adam.beta2),
            },
            "schedule": section,
            "clip": {"norm": self.training.max_norm},
            "no_decay": "nothing",
        }


def curve(
    shape: str, run: int, horizon: int, warmup: int, decay_ratio: float | None, floor: float
) -> Data:
    warmup = min(warmup, horizon)
    length = horizon - warmup
    if decay_ratio is not None:
        length = min(round(horizon * decay_ratio), length)
    if not length:
        return schedule("constant", run, warmup, warmup_offset=1)
    decay = {"decay_start": horizon - length, "decay_steps": length, "min_lr_ratio": floor}
    return schedule(shape, run, warmup, warmup_offset=1, **decay)
