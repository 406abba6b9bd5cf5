"""The `schedule` section: a warm-up, a plateau and a decay, any of which may be absent."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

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

_ALIASES = {"warmup_stable_decay": "wsd", "inverse_square_root": "inverse_sqrt", "1-sqrt": "sqrt"}
_Named = BeforeValidator(lambda value: _ALIASES.get(str(lowered(value)), lowered(value)))

ShapeName = Literal[
    "constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "sqrt", "exponential"
]

ALTERNATIVES = (
    ("warmup_steps", "warmup_ratio"),
    ("warmup_start_lr", "warmup_start_ratio"),
    ("decay_steps", "decay_ratio"),
    ("min_lr", "min_lr_ratio"),
)
"""Two ways to say one thing."""

_RAMPS: dict[str, Shape] = {
    "linear": curves.polynomial,
    "quadratic": partial(curves.polynomial, power=2),
    "cosine": curves.cosine,
    "sqrt": curves.sqrt,
}


class ScheduleConfig(Section):
    name: Annotated[Literal[ShapeName, "inverse_sqrt", "wsd"], _Named] = "constant"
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

    weight_decay_shape: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    final_weight_decay: Number | None = None
    keep_saved: bool = False
    """On a resume, the checkpoint's schedule beats this one."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        values = dict(self)
        for first, second in ALTERNATIVES:
            if values[first] and values[second]:
                raise ValueError(f"has both {first} and {second}; keep one")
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
    def warmup(self) -> int:
        """The warm-up's length, however it was given."""
        return self.warmup_steps or math.floor(self.warmup_ratio * (self.total_steps or 0))

    def rates(self, peak: float) -> Curve:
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
        height = curves.falling(_RAMPS[self.weight_decay_shape], 0, self.total_steps or 0)
        return curves.between(self.final_weight_decay or 0.0, first, height)

    def notes(self) -> Iterator[str]:
        shape = self._shape_name
        decay = "stable_steps", "decay_start", "decay_steps", "decay_ratio", "clamp"
        ramp = "warmup_shape", "warmup_start_lr", "warmup_start_ratio"
        idle = {
            f"on a {self.name} schedule": [
                *((*decay, "min_lr", "min_lr_ratio") if self.name == "constant" else ()),
                *(() if self.name == "wsd" else ("decay_shape",)),
                *(() if shape.startswith("cosine") else ("cycles",)),
                *(() if shape == "polynomial" else ("power",)),
                *(() if shape == "inverse_sqrt" else ("timescale",)),
            ],
            "without a warm-up": [] if self.warmup else ramp,
            "without a weight_decay_shape": (
                ["final_weight_decay"] if self.weight_decay_shape == "constant" else []
            ),
        }
        changed = self.model_dump(exclude_defaults=True)
        for reason, keys in idle.items():
            yield from (f"schedule.{key} has no effect {reason}" for key in keys if key in changed)
        if self.warmup > (self.total_steps or math.inf):
            yield f"the warm-up of {self.warmup} steps outlasts the run, so the peak is not reached"

    def _decay(self, peak: float) -> Curve:
        if self.name == "constant":
            return curves.level(peak)
        floor, steps, start = (
            self.min_lr or self.min_lr_ratio * peak,
            self._given_decay_steps,
            self._start,
        )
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
            self.name != "constant"
            and not endless
            and not (placed and self.decay_steps is not None)
        ):
            yield f"a {self.name} decay"
