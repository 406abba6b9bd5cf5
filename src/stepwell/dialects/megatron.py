"""megatron-core's rate schedule, which verl and ms-swift both drive."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from stepwell.dialects.base import Data, schedule
from stepwell.errors import RecipeError
from stepwell.recipe.fields import lowered

_Spelt = BeforeValidator(lambda value: str(lowered(value)).replace("-", "_"))

DType = Annotated[Literal["fp32", "float32", "32", "bf16", "bfloat16"], _Spelt]
DecayStyle = Annotated[
    Literal["constant", "linear", "cosine", "inverse_square_root", "wsd"], _Spelt
]
WSDStyle = Annotated[Literal["exponential", "linear", "cosine", "minus_sqrt", "constant"], _Spelt]


def curve(
    style: str,
    *,
    total: int | None,
    warmup: int,
    end: int | None,
    first: float,
    floor: float,
    wsd: tuple[str, int | None],
    unit: str,
) -> Data:
    """The rate rises from `first`, and falls to `floor` at update `end`.

    `wsd` has the shape and the length of a WSD decay. `unit` is the last word of the framework's
    keys for lengths, "steps" or "iters".
    """
    if end is not None and warmup >= end:
        raise RecipeError(
            f"the warm-up of {warmup} steps must end before the decay does, at {end}; shorten "
            f"it, or raise lr_decay_{unit}"
        )
    if style == "constant":
        return schedule("constant", total, warmup, warmup_start_lr=first)
    assert end is not None
    shared = {"warmup_start_lr": first, "min_lr": floor}
    if style == "inverse_square_root":
        start = max(warmup, 1)
        steps = {"timescale": start, "decay_start": start, "decay_steps": end + 1 - start}
        return schedule("inverse_sqrt", total, warmup, **steps, **shared)
    if style != "wsd":
        return schedule(style, total, warmup, decay_steps=end - warmup, **shared)
    shape, length = wsd[0].removeprefix("minus_"), wsd[1]
    if length is None:
        raise RecipeError(f"lr_decay_style=WSD needs lr_wsd_decay_{unit}; add it")
    return schedule(
        "wsd",
        total,
        warmup,
        stable_steps=1 if 0 < warmup > end - length else None,  # the peak is still reached
        decay_start=end - length,
        decay_steps=length + (shape == "constant"),  # which drops only after the end
        decay_shape=shape,
        **shared,
    )
