"""The `schedule` section: a warm-up, a stable phase and a decay, any of which may be absent."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stepwell.errors import RecipeError
from stepwell.recipe.fields import (
    AnyCase,
    Count,
    Fraction,
    Integer,
    Number,
    Positive,
    PositiveCount,
    Section,
    lowered,
)
from stepwell.schedules import curves
from stepwell.schedules.curves import Curve, Shape
from stepwell.schedules.plateau import Plateau

_ALIASES = {
    "warmup_stable_decay": "wsd",
    "inverse_square_root": "inverse_sqrt",
    "1-sqrt": "sqrt",
    "multi_step": "multistep",
    "reduce_lr_on_plateau": "plateau",
}
_Named = BeforeValidator(lambda value: _ALIASES.get(str(lowered(value)), lowered(value)))

ShapeName = Literal[
    "constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "sqrt", "exponential"
]

ALTERNATIVES = (
    ("total_steps", "total_epochs"),
    ("warmup_steps", "warmup_ratio", "warmup_epochs"),
    ("warmup_start_lr", "warmup_start_ratio"),
    ("stable_steps", "stable_epochs"),
    ("decay_steps", "decay_ratio", "decay_epochs"),
    ("milestones", "milestone_epochs"),
    ("min_lr", "min_lr_ratio"),
)
"""Ways to say one thing."""

_IN_EPOCHS = {names[-1]: names[0] for names in ALTERNATIVES if names[-1].endswith("_epochs")}
_UNDECAYED = "constant", "multistep", "plateau"
_PLATEAU_KEYS = "mode", "patience", "threshold", "threshold_mode", "cooldown"

_RAMPS: dict[str, Shape] = {
    "linear": curves.polynomial,
    "quadratic": partial(curves.polynomial, power=2),
    "cosine": curves.cosine,
    "sqrt": curves.sqrt,
}


class ScheduleConfig(Section):
    name: Annotated[Literal[ShapeName, "inverse_sqrt", "wsd", "multistep", "plateau"], _Named] = (
        "constant"
    )
    total_steps: PositiveCount | None = None

    warmup_steps: Count = 0
    warmup_ratio: Fraction = 0.0
    warmup_shape: Annotated[Literal["linear", "log", "quadratic", "cosine", "sqrt"], _Named] = (
        "linear"
    )
    warmup_start_lr: Number = 0.0
    warmup_start_ratio: Fraction = 0.0
    warmup_offset: Integer = 0
    """Added to the update's number in the warm-up."""
    first_lr: Number | None = None
    allow_long_warmup: bool = False

    stable_steps: Count | None = None
    decay_start: Integer | None = None
    """Where the decay is measured from, even if that is within the warm-up."""
    decay_steps: Count | None = None
    decay_ratio: Fraction | None = None
    decay_shape: Annotated[ShapeName, _Named] = "linear"
    min_lr: Number = 0.0
    min_lr_ratio: Fraction = 0.0
    clamp: bool = False
    """The decay aims at 0, and the floor cuts it off."""
    cycles: Number | None = None
    power: Positive = 1.0
    timescale: Positive | None = None

    factor: Annotated[Fraction, Field(gt=0)] = 0.1
    """What a milestone or a plateau multiplies the rate by."""
    milestones: tuple[Count, ...] = ()
    mode: Annotated[Literal["min", "max"], AnyCase] = "min"
    patience: Count = 10
    threshold: Number = 1e-4
    threshold_mode: Annotated[Literal["rel", "abs"], AnyCase] = "rel"
    cooldown: Count = 0

    steps_per_epoch: PositiveCount | None = None
    """Once this is known, each length in epochs turns into its length in steps, rounded up."""
    total_epochs: Positive | None = None
    warmup_epochs: Number | None = None
    stable_epochs: Number | None = None
    decay_epochs: Number | None = None
    milestone_epochs: tuple[Number, ...] | None = None

    weight_decay_shape: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    final_weight_decay: Number | None = None
    keep_saved: bool = False
    """On a resume, the checkpoint's schedule beats this one."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        values = dict(self)
        for names in ALTERNATIVES:
            if len(given := [name for name in names if values[name]]) > 1:
                raise ValueError(f"has both {given[0]} and {given[1]}; keep one")
        if self.in_epochs:
            if self.steps_per_epoch is None:
                return self  # the rest is checked once the lengths are known
            vars(self).update(self._in_steps(self.steps_per_epoch))
        if self.name == "multistep" and not self.milestones:
            raise ValueError("needs milestones or milestone_epochs for multistep; give one")
        if self.name == "wsd" and self.stable_steps is None and self._given_decay_steps is None:
            raise ValueError("needs decay_steps, decay_ratio or stable_steps for wsd; give one")
        if self.weight_decay_shape != "constant" and self.final_weight_decay is None:
            raise ValueError("has a weight_decay_shape, but no final_weight_decay; give one")
        if (total := self.total_steps) is None:
            if what := next(self._uses_of_total(), None):
                raise ValueError(f"needs the run's length for {what}; give schedule.total_steps")
        elif self.warmup_steps > total and not self.allow_long_warmup:
            raise ValueError(
                f"has warmup_steps={self.warmup_steps}, past total_steps={total}; "
                "shorten the warm-up, lengthen the run, or set allow_long_warmup"
            )
        return self

    @property
    def in_epochs(self) -> list[str]:
        """The keys whose lengths are still in epochs, for want of `steps_per_epoch`."""
        return [key for key in _IN_EPOCHS if vars(self)[key] is not None]

    @property
    def warmup(self) -> int:
        """The warm-up's length, however it was given."""
        return self.warmup_steps or math.floor(self.warmup_ratio * (self.total_steps or 0))

    def rates(self, peak: float) -> Curve:
        self._require_steps()
        warmup, offset = self.warmup, self.warmup_offset
        curve = self._decay(peak)
        if self.stable_steps:
            curve = curves.joined(curves.level(peak), warmup + self.stable_steps, curve)
        if warmup:
            is_log = self.warmup_shape == "log"
            ramp = (
                curves.logarithmic(warmup)
                if is_log
                else curves.rising(_RAMPS[self.warmup_shape], warmup)
            )
            ramp = curves.between(
                self.warmup_start_lr or self.warmup_start_ratio * peak, peak, ramp
            )
            curve = curves.joined(curves.shifted(ramp, offset), warmup - offset, curve)
        return (
            curve if self.first_lr is None else curves.joined(curves.level(self.first_lr), 1, curve)
        )

    def weight_decays(self, first: float) -> Curve:
        if self.weight_decay_shape == "constant":
            return curves.level(first)
        self._require_steps()
        height = curves.falling(_RAMPS[self.weight_decay_shape], 0, self.total_steps or 0)
        return curves.between(self.final_weight_decay or 0.0, first, height)

    def floor(self, peak: float) -> float:
        return self.min_lr or self.min_lr_ratio * peak

    def plateau(self) -> Plateau | None:
        """A new count of plateaus, for a schedule that follows a metric."""
        if self.name != "plateau":
            return None
        return Plateau(self.mode, self.patience, self.threshold, self.threshold_mode, self.cooldown)

    def notes(self) -> Iterator[str]:
        shape = self._shape_name
        decay = "stable_steps", "decay_start", "decay_steps", "decay_ratio", "clamp"
        ramp = "warmup_shape", "warmup_start_lr", "warmup_start_ratio"
        idle = {
            f"on a {self.name} schedule": [
                *(decay if self.name in _UNDECAYED else ()),
                *(("min_lr", "min_lr_ratio") if self.name == "constant" else ()),
                *(() if self.name in ("multistep", "plateau") else ("factor",)),
                *(() if self.name == "multistep" else ("milestones", "milestone_epochs")),
                *(() if self.name == "plateau" else _PLATEAU_KEYS),
                *(() if self.name == "wsd" else ("decay_shape",)),
                *(() if shape.startswith("cosine") else ("cycles",)),
                *(() if shape == "polynomial" else ("power",)),
                *(() if shape == "inverse_sqrt" else ("timescale",)),
            ],
            "without a warm-up": [] if self.warmup or self.in_epochs else ramp,
            "without a weight_decay_shape": (
                ["final_weight_decay"] if self.weight_decay_shape == "constant" else []
            ),
        }
        changed = self.model_dump(exclude_defaults=True)
        for reason, keys in idle.items():
            yield from (f"schedule.{key} has no effect {reason}" for key in keys if key in changed)
        if self.warmup > (self.total_steps or math.inf):
            yield f"the warm-up of {self.warmup} steps outlasts the run, so the peak is not reached"

    def _in_steps(self, per_epoch: int) -> dict[str, object]:
        def steps(epochs: float) -> int:
            return math.ceil(round(epochs * per_epoch, 6))  # 0.07 * 100 is a little over 7

        changes: dict[str, object] = {}
        for key in self.in_epochs:
            epochs = vars(self)[key]
            length = tuple(map(steps, epochs)) if isinstance(epochs, tuple) else steps(epochs)
            changes |= {key: None, _IN_EPOCHS[key]: length}
        return changes

    def _require_steps(self) -> None:
        if keys := self.in_epochs:
            raise RecipeError(
                f"schedule.{keys[0]} needs the number of updates in an epoch; set "
                "schedule.steps_per_epoch, or give the Stepper steps_per_epoch="
            )

    def _decay(self, peak: float) -> Curve:
        if self.name in ("constant", "plateau"):
            return curves.level(peak)
        floor, steps, start = self.floor(peak), self._given_decay_steps, self._start
        if self.name == "multistep":
            stairs = curves.staircase(self.milestones, self.factor)
            return curves.at_least(floor, curves.between(0, peak, stairs))
        if self.name == "inverse_sqrt":
            height = curves.inverse_sqrt(start, self.timescale or max(1, self.warmup))
        else:
            steps = max(0, (self.total_steps or 0) - start) if steps is None else steps
            height = curves.falling(self._shape(), start, steps)
        if self.clamp or self.name == "inverse_sqrt":
            curve = curves.at_least(floor, curves.between(0, peak, height))
        else:
            curve = curves.between(floor, peak, height)
        if self.name in ("wsd", "inverse_sqrt") and steps is not None:
            return curves.joined(curve, start + steps, curves.level(floor))
        return curve

    def _shape(self) -> Shape:
        cycles = {} if self.cycles is None else {"cycles": self.cycles}
        shapes: dict[str, Shape] = {
            **_RAMPS,
            "constant": curves.constant,
            "cosine": partial(curves.cosine, **cycles),
            "cosine_with_restarts": partial(curves.cosine_with_restarts, **cycles),
            "polynomial": partial(curves.polynomial, power=self.power),
            "exponential": curves.exponential,
        }
        return shapes[self._shape_name]

    @property
    def _shape_name(self) -> str:
        return self.decay_shape if self.name == "wsd" else self.name

    @property
    def _given_decay_steps(self) -> int | None:
        if self.decay_steps is None and self.decay_ratio is not None:
            return math.floor(self.decay_ratio * (self.total_steps or 0))
        return self.decay_steps

    @property
    def _start(self) -> int:
        if self.decay_start is not None:
            return self.decay_start
        if self.name == "wsd" and self.stable_steps is None:  # the decay ends with the run
            return max(self.warmup, (self.total_steps or 0) - (self._given_decay_steps or 0))
        return self.warmup + (self.stable_steps or 0)

    def _uses_of_total(self) -> Iterator[str]:
        if self.warmup_ratio:
            yield "warmup_ratio"
        if self.weight_decay_shape != "constant":
            yield "weight_decay_shape"
        placed = self.name != "wsd" or (self.stable_steps, self.decay_start) != (None, None)
        endless = self.name == "inverse_sqrt" and self.decay_ratio is None
        if (
            self.name not in _UNDECAYED
            and not endless
            and not (placed and self.decay_steps is not None)
        ):
            yield f"a {self.name} decay"
