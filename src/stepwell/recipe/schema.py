"""What a recipe holds."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stepwell.recipe.fields import (
    AnyCase,
    Count,
    Fraction,
    Number,
    Positive,
    PositiveCount,
    Section,
    UnknownKeyError,
)
from stepwell.recipe.optimizers import OptimizerConfig, optimizer_config
from stepwell.schedules.curves import SHAPES, warm_up_and_decay


class ScheduleConfig(Section):
    name: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    total_steps: PositiveCount | None = None
    warmup_steps: Count = 0
    warmup_ratio: Fraction = 0.0
    min_lr_ratio: Fraction = 0.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("has both warmup_steps and warmup_ratio; keep one")
        if self.total_steps is None and (self.name != "constant" or self.warmup_ratio):
            what = "warmup_ratio" if self.name == "constant" else f"a {self.name} decay"
            raise ValueError(f"needs the run's length for {what}; give schedule.total_steps")
        if self.total_steps is not None and self.warmup_steps > self.total_steps:
            raise ValueError(
                f"has warmup_steps={self.warmup_steps}, past total_steps={self.total_steps}; "
                "shorten the warm-up or lengthen the run"
            )
        return self

    def factor_at(self, k: int) -> float:
        """The fraction of the peak rate for update `k`."""
        warmup = self.warmup_steps or math.floor(self.warmup_ratio * (self.total_steps or 0))
        return warm_up_and_decay(
            k, SHAPES[self.name], warmup=warmup, total=self.total_steps, floor=self.min_lr_ratio
        )


class ClipConfig(Section):
    """A limit on the global norm, or on each element. None and 0 are off."""

    norm: Number | None = None
    value: Number | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.norm and self.value:
            raise ValueError("has both norm and value; keep one")
        return self


class GroupConfig(Section):
    """The parameters whose names match, and the optimizer options that differ for them."""

    model_config = ConfigDict(extra="allow")

    match: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
        Field(min_length=1),
    ]
    lr_scale: Number = 1.0

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class LossScaleConfig(Section):
    """The scale doubles after `growth_interval` good steps, and halves on an overflow."""

    enabled: bool | None = None
    """By default, on if any trained weight is fp16."""
    initial: Positive = 2.0**16
    minimum: Positive = 1.0
    growth_interval: PositiveCount = 2000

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
    spike_window: Annotated[Count, Field(ge=2)] = 128


class AccumulationConfig(Section):
    fp32: bool = False
    """Keep the gradients of 16-bit weights in fp32."""


class Recipe(Section):
    """Everything that decides an update. Immutable; make one with `load_recipe`."""

    optimizer: Annotated[SerializeAsAny[OptimizerConfig], BeforeValidator(optimizer_config)] = (
        Field(default={}, validate_default=True)
    )
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    clip: ClipConfig = Field(default_factory=ClipConfig)
    groups: tuple[GroupConfig, ...] = ()
    loss_scale: LossScaleConfig = Field(default_factory=LossScaleConfig)
    skip: SkipConfig = Field(default_factory=SkipConfig)
    accumulation: AccumulationConfig = Field(default_factory=AccumulationConfig)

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
        return tuple(_typed(group, index, optimizer) for index, group in enumerate(groups))

    @model_validator(mode="after")
    def _release_is_possible(self) -> Self:
        if self.optimizer.gradient_release and (problem := self.why_no_release()):
            raise ValueError(problem)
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
    def notes(self) -> tuple[str, ...]:
        """A sentence for each setting that has no effect."""
        notes = []
        if self.schedule.name == "constant" and self.schedule.min_lr_ratio:
            notes.append("schedule.min_lr_ratio has no effect on a constant schedule")
        if self.loss_scale.enabled is False and self.loss_scale != LossScaleConfig(enabled=False):
            notes.append("loss_scale's settings have no effect while loss_scale.enabled is false")
        return tuple(notes)

    def lr_at(self, k: int) -> float:
        """The base learning rate of update `k`. The first is 0."""
        if k < 0:
            raise ValueError(f"there is no update {k}; the first is 0")
        return self.optimizer.lr * self.schedule.factor_at(k)

    def weight_decay_at(self, k: int) -> float:
        """The weight decay of update `k`, for parameters that are decayed by default."""
        return self.optimizer.weight_decay

    def to_dict(self) -> dict[str, Any]:
        """Every setting as plain data, which `load_recipe` reads back."""
        return self.model_dump(mode="json")

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """Each setting that is not as in `earlier`, the `to_dict` of another recipe."""
        then, now = dict(_flattened(earlier)), dict(_flattened(self.to_dict()))
        return [
            f"{key}: {then[key]} -> {now[key]}"
            for key in then
            if key in now and then[key] != now[key]
        ]


class GroupError(ValueError):
    """Errors in a group's optimizer options."""

    def __init__(self, index: int, errors: ValidationError) -> None:
        self.index, self.errors = index, errors


def _typed(group: GroupConfig, index: int, optimizer: OptimizerConfig) -> GroupConfig:
    if "lr" in group.options:
        raise ValueError(
            f"sets lr in entry {index}; give lr_scale, a factor on the schedule's rate"
        )
    if shared := group.options.keys() & {"name", "backend", "gradient_release"}:
        raise ValueError(f"sets {min(shared)} in entry {index}; it belongs under optimizer")
    known = [*GroupConfig.model_fields, *optimizer.options()]
    if unknown := [key for key in group.options if key not in known]:
        raise UnknownKeyError(f"{index}.{unknown[0]}", known)
    try:
        typed = optimizer.changed(**group.options).options()
    except ValidationError as errors:
        raise GroupError(index, errors) from None
    return group.model_copy(update={key: typed[key] for key in group.options})


def _flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
