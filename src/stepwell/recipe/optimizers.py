"""The `optimizer` section: one class for each optimizer, with that optimizer's defaults."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, model_validator

from stepwell.optim.adam import Adam, AdamW
from stepwell.optim.apollo import DEFAULT_RANK, Apollo
from stepwell.optim.came import CAME
from stepwell.optim.muon import Muon
from stepwell.optim.optimi import Lion, StableAdamW
from stepwell.optim.sgd import SGD
from stepwell.recipe.arguments import parse_arguments, typed
from stepwell.recipe.catalogue import look_up
from stepwell.recipe.fields import (
    AnyCase,
    Beta,
    Count,
    Finite,
    Number,
    Positive,
    PositiveCount,
    Section,
    Whole,
)
from stepwell.runtime.optimizer import Optimizer


class OptimizerConfig(Section):
    name: str
    lr: Number = 1e-3
    weight_decay: Number | None

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's class."""
        return self.model_dump(exclude={"name"})

    def options_by_role(self, *, embedding: bool, head: bool) -> dict[str, Any]:
        """What differs for embeddings and output heads, unless their group says otherwise."""
        return {}


class ForeignConfig(OptimizerConfig):
    """Another library's class, by its path. Any other key is an argument of that class."""

    model_config = ConfigDict(extra="allow")

    weight_decay: Number | None = None
    """None leaves it to the class."""
    master_bits: Annotated[Literal[32] | None, Whole] = None
    """32 asks for fp32 master copies."""

    @model_validator(mode="before")
    @classmethod
    def _typed(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = {key: typed(value) for key, value in data.items()}
        for key, value in data.items():
            values = value if isinstance(value, tuple) else [value]
            if any(isinstance(each, float) and not math.isfinite(each) for each in values):
                raise ValueError(f"has {key}={value}; give finite numbers")
        return data

    def options(self) -> dict[str, Any]:
        unset = {"weight_decay"} if self.weight_decay is None else set()
        return self.model_dump(exclude={"name", "master_bits", *unset})


class NativeConfig(OptimizerConfig):
    builds: ClassVar[type[Optimizer]]

    weight_decay: Number = 0.0
    state_bits: Annotated[Literal[32, 16, 8, 4], Whole] = 32
    master_bits: Annotated[Literal[32, 24, 16], Whole] = 32
    seed: Count = 0
    gradient_release: bool = False
    backend: Annotated[Literal["auto", "reference", "numba", "triton"], AnyCase] = "auto"

    def options_by_role(self, *, embedding: bool, head: bool) -> dict[str, Any]:
        # A rare token's moments get no gradient to correct them, and its few updates matter.
        return {"state_bits": 32} if embedding and self.state_bits < 32 else {}


class AdamConfig(NativeConfig):
    builds: ClassVar[type[Optimizer]] = Adam

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Number = 1e-8
    amsgrad: bool = False
    maximize: bool = False


class AdamWConfig(AdamConfig):
    builds = AdamW

    weight_decay: Number = 1e-2


class SGDConfig(NativeConfig):
    builds = SGD

    momentum: Number = 0.0
    dampening: Number = 0.0
    nesterov: bool = False
    maximize: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("has nesterov, which needs a momentum and no dampening; change one")
        return self


class LionConfig(NativeConfig):
    builds: ClassVar[type[Optimizer]] = Lion

    lr: Number
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    decouple_lr: bool = False
    max_lr: Positive | None = None


class StableAdamWConfig(LionConfig):
    builds = StableAdamW

    weight_decay: Number = 1e-2
    eps: Number = 1e-6


class CAMEConfig(NativeConfig):
    builds = CAME

    lr: Number
    eps: tuple[Positive, Positive] = (1e-30, 1e-16)
    clip_threshold: Positive = 1.0
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)


class ApolloConfig(NativeConfig):
    builds = Apollo

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Number = 1e-6
    correct_bias: bool = True
    scale_front: bool = False
    disable_nl: bool = False
    rank: Count = DEFAULT_RANK
    proj: Annotated[Literal["random", "svd"], AnyCase] = "random"
    scale_type: Annotated[Literal["channel", "tensor"], AnyCase] = "channel"
    scale: Positive = 1.0
    update_proj_gap: PositiveCount = 200
    proj_type: Annotated[Literal["std", "reverse_std", "left", "right"], AnyCase] = "std"


class MuonConfig(NativeConfig):
    builds = Muon

    weight_decay: Number = 0.1
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[Finite, Finite, Finite] = (3.4445, -4.775, 2.0315)
    eps: Positive = 1e-7
    ns_steps: Count = 5
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"] | None, AnyCase] = None
    use_muon: bool = True
    adamw_lr: Number = 3e-4
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adamw_eps: Number = 1e-8

    def options_by_role(self, *, embedding: bool, head: bool) -> dict[str, Any]:
        options = super().options_by_role(embedding=embedding, head=head)
        return {**options, "use_muon": False} if embedding or head else options


OPTIMIZERS: dict[str, type[NativeConfig]] = {
    "adamw": AdamWConfig,
    "adam": AdamConfig,
    "sgd": SGDConfig,
    "lion": LionConfig,
    "stableadamw": StableAdamWConfig,
    "came": CAMEConfig,
    "apollo": ApolloConfig,
    "muon": MuonConfig,
}


def optimizer_config(data: object) -> object:
    """Check `data` against the class that its `name` picks."""
    if not isinstance(data, dict | None):
        return data
    data = {"name": "adamw", **(data or {})}
    try:
        arguments = parse_arguments(data.pop("args", None))
    except ValueError as cause:
        raise ValueError(f"has args that cannot be read: it {cause}") from None
    if twice := data.keys() & arguments.keys():
        raise ValueError(f"has {min(twice)} both as a key and in args; keep one")
    known = look_up(str(data["name"]))
    kind = OPTIMIZERS[known.target] if known.is_native else ForeignConfig
    return kind.model_validate({**known.presets, **data, **arguments, "name": known.target})
