"""What a recipe holds."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Count, Number, Positive, PositiveCount, Section
from stepwell.recipe.groups import GroupConfig
from stepwell.recipe.optimizers import (
    ForeignConfig,
    NativeConfig,
    OptimizerConfig,
    optimizer_config,
)
from stepwell.recipe.problems import problems
from stepwell.recipe.schedule import ScheduleConfig
from stepwell.runtime.options import MAX_SPIKE_WINDOW

_LONGEST_NARROW_WINDOW = 16


class ClipConfig(Section):
    """A limit on the global norm, or on each element. None and 0 are off."""

    norm: Number | None = None
    value: Number | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.norm and self.value:
            raise ValueError("has both norm and value; keep one")
        return self


class LossScaleConfig(Section):
    """The scale doubles after `growth_interval` good steps, and halves on an overflow."""

    enabled: bool | None = None
    """By default, on once a backward pass computes in fp16."""
    initial: Positive = 2.0**16
    minimum: Positive = 1.0
    growth_interval: PositiveCount | None = 2000
    """None never lets it grow."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.initial < self.minimum:
            raise ValueError(f"has initial={self.initial}, below minimum={self.minimum}; raise it")
        return self


class SkipConfig(Section):
    max_consecutive: PositiveCount | None = 10
    """This many skipped steps in a row stop the run. None never does."""
    spike_sigmas: Positive | None = None
    """Skip a step whose log norm is this many deviations above the recent mean."""
    spike_window: Annotated[Count, Field(ge=2, le=MAX_SPIKE_WINDOW)] = 128


class MonitorConfig(Section):
    every: PositiveCount | None = None
    """The steps between reports of each parameter's weight norm and update norm."""


class AccumulationConfig(Section):
    fp32: bool | None = None
    """Add 16-bit gradients up in fp32. By default, in windows of more than 16 micro-batches."""
    sharded: bool = True
    """Under FSDP, reduce each micro-batch's gradients to shards. False holds them whole on every
    rank until the last micro-batch, which saves traffic."""

    def is_wide(self, micro_batches: int) -> bool:
        """Whether a window of this length is summed in fp32."""
        return micro_batches > _LONGEST_NARROW_WINDOW if self.fp32 is None else self.fp32


class Origin(NamedTuple):
    """What reading a recipe's source has shown. It takes no part in comparisons."""

    dialect: str = "stepwell"
    notes: tuple[str, ...] = ()
    unmet: tuple[str, ...] = ()
    """Why a run would not be the one that the source asks for."""
    written: frozenset[str] | None = None
    """The optimizer's options that the source sets itself. None if there was no source."""
    has_deepspeed: bool = False
    """Whether it was read from a DeepSpeed config, or from a trainer's that names one."""


class Recipe(Section):
    """Everything that decides an update. Immutable; make one with `load_recipe`."""

    optimizer: Annotated[SerializeAsAny[OptimizerConfig], BeforeValidator(optimizer_config)] = (
        Field(default={}, validate_default=True)
    )
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    clip: ClipConfig = Field(default_factory=ClipConfig)
    groups: tuple[GroupConfig, ...] = ()
    no_decay: Annotated[
        Literal["vectors", "nothing", "biases_and_norms", "vectors_and_biases"], AnyCase
    ] = "vectors"
    """What is exempt from weight decay, unless its group says otherwise."""
    loss_scale: LossScaleConfig = Field(default_factory=LossScaleConfig)
    skip: SkipConfig = Field(default_factory=SkipConfig)
    accumulation: AccumulationConfig = Field(default_factory=AccumulationConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)

    _origin: Origin = PrivateAttr(Origin())

    @field_validator("groups", mode="before")
    @classmethod
    def _optional_groups(cls, groups: object) -> object:
        return () if groups is None else groups

    @field_validator("groups")
    @classmethod
    def _typed_groups(
        cls, groups: tuple[GroupConfig, ...], info: ValidationInfo
    ) -> tuple[GroupConfig, ...]:
        """A group's options are checked and converted as the optimizer's own are."""
        if (optimizer := info.data.get("optimizer")) is None:
            return groups  # the optimizer's own error is reported
        return tuple(group.typed_for(optimizer, index) for index, group in enumerate(groups))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        optimizer, schedule = self.optimizer, self.schedule
        releases = isinstance(optimizer, NativeConfig) and optimizer.gradient_release
        if releases and (problem := self.why_no_release()):
            raise ValueError(problem)
        ends = {"warmup_start_lr": schedule.warmup_start_lr, "min_lr": schedule.min_lr}
        for key, rate in ends.items():
            if rate > optimizer.lr and not (key == "min_lr" and schedule.clamp):
                raise ValueError(
                    f"schedule.{key} is {rate}, above the peak rate of {optimizer.lr}; lower it"
                )
        return self

    def why_no_release(self) -> str | None:
        """Why gradients cannot be released under this recipe, if they cannot."""
        conflicts = {
            "clip.norm": (self.clip.norm, "use clip.value or stableadamw instead"),
            "skip.spike_sigmas": (self.skip.spike_sigmas, "use stableadamw instead"),
            "accumulation.fp32": (self.accumulation.fp32, "use one micro-batch a step"),
        }
        for key, (value, way_out) in conflicts.items():
            if value:
                return (
                    f"{key} needs gradients that gradient_release frees during backward; "
                    f"{way_out}, or turn gradient_release off"
                )
        return None

    @property
    def dialect(self) -> str:
        """The spelling that it was read from."""
        return self._origin.dialect

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def written(self) -> frozenset[str]:
        """The optimizer's options that the user has set, as against those left at a default."""
        written = self._origin.written
        return frozenset(self.optimizer.model_fields_set) if written is None else written

    @property
    def master_bits(self) -> int:
        """For another library's optimizer: 32, or 16 if the recipe wants no master copies."""
        config = self.optimizer
        return 16 if isinstance(config, ForeignConfig) and config.master_bits == 16 else 32

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence for each setting that has no effect, or another than in its framework."""
        notes = [*self._origin.notes, *self.schedule.notes()]
        if self.loss_scale.enabled is False and self.loss_scale != LossScaleConfig(enabled=False):
            notes.append("loss_scale's settings have no effect while loss_scale.enabled is false")
        return tuple(notes)

    def read_from(self, origin: Origin) -> Self:
        copy = self.model_copy()
        copy._origin = origin
        return copy

    def for_training(self) -> Self:
        """Itself, unless its source asks for something that a run would go without."""
        if unmet := self._origin.unmet:
            raise RecipeError(f"cannot train as this config asks: {'. '.join(unmet)}")
        return self

    def with_options(self, **options: object) -> Self:
        """A checked copy, with these options of the optimizer."""
        try:
            changed = self.changed(optimizer=self.optimizer.model_dump() | options)
        except ValidationError as cause:
            raise RecipeError("; ".join(problems(cause))) from None
        return changed.read_from(self._origin._replace(written=self.written))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.optimizer.name, self.schedule, self.clip))

    def lr_at(self, k: int) -> float:
        """The base learning rate of update `k`. The first is 0. No plateau is counted."""
        return self.schedule.rates(self.optimizer.lr)(_update(k))

    def weight_decay_at(self, k: int) -> float:
        """The weight decay of update `k`, for parameters that are decayed by default."""
        return self.schedule.weight_decays(self.optimizer.weight_decay or 0.0)(_update(k))

    def to_yaml(self) -> str:
        """A native recipe that reads back equal: the whole optimizer, and what else is set."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        data = {"optimizer": None, **data} | {"optimizer": self.to_dict()["optimizer"]}
        return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, allow_unicode=True)

    def to_dict(self) -> dict[str, Any]:
        """Every setting as plain data, which `load_recipe` reads back."""
        return self.model_dump(mode="json")

    def with_steps_per_epoch(self, steps: int) -> Self:
        """With the schedule's lengths in epochs turned into steps."""
        if not self.schedule.in_epochs:
            return self
        try:
            schedule = self.schedule.changed(steps_per_epoch=steps)
        except ValidationError as cause:
            problem = cause.errors()[0]["msg"].removeprefix("Value error, ")
            raise RecipeError(f"at {steps} steps an epoch, the schedule {problem}") from None
        return self.model_copy(update={"schedule": schedule})

    def with_schedule_of(self, earlier: Mapping[str, Any]) -> Self:
        """With the curves of `earlier`, the `to_dict` of another recipe, and their peaks."""
        peaks = {key: earlier["optimizer"][key] for key in ("lr", "weight_decay")}
        changed = self.changed(
            optimizer=self.optimizer.model_dump() | peaks,
            schedule={**earlier["schedule"], "keep_saved": True},
        )
        return changed.read_from(self._origin)

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """Each setting that is not as in `earlier`, the `to_dict` of another recipe."""
        then, now = dict(_flattened(earlier)), dict(_flattened(self.to_dict()))
        for key in "schedule.keep_saved", "monitor.every", "optimizer.shard_state":
            now.pop(key, None)  # none of these changes an update
        if self.accumulation.fp32 is None and not then.get("accumulation.fp32"):
            del now["accumulation.fp32"]  # a saved False may be no more than the default of its day
        return [
            f"{key}: {then[key]} -> {now[key]}"
            for key in then
            if key in now and then[key] != now[key]
        ]


def _update(k: int) -> int:
    if k < 0:
        raise ValueError(f"there is no update {k}; the first is 0")
    return k


def _flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "groups":
            yield key, [GroupConfig(**group).model_dump(exclude_defaults=True) for group in value]
        else:
            yield prefix + key, value
