"""The `optimizer` section: one class for each optimizer, with that optimizer's defaults."""

from typing import Annotated, Any, ClassVar, Literal

from stepwell.errors import suggestion
from stepwell.optim.adam import Adam, AdamW
from stepwell.optim.base import Optimizer
from stepwell.recipe.fields import AnyCase, Beta, Number, Section, Whole, lowered


class OptimizerConfig(Section):
    builds: ClassVar[type[Optimizer]]

    name: Annotated[str, AnyCase]
    lr: Number = 1e-3
    weight_decay: Number = 0.0
    state_bits: Annotated[Literal[32], Whole] = 32
    master_bits: Annotated[Literal[32], Whole] = 32
    backend: Annotated[Literal["auto", "reference", "numba"], AnyCase] = "auto"

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's class."""
        return self.model_dump(exclude={"name"})


class AdamConfig(OptimizerConfig):
    builds: ClassVar[type[Optimizer]] = Adam

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Number = 1e-8
    amsgrad: bool = False
    maximize: bool = False


class AdamWConfig(AdamConfig):
    builds = AdamW

    weight_decay: Number = 1e-2


OPTIMIZERS: dict[str, type[OptimizerConfig]] = {"adamw": AdamWConfig, "adam": AdamConfig}


def optimizer_config(data: object) -> object:
    """Check `data` against the class that its `name` picks."""
    if not isinstance(data, dict | None):
        return data
    data = {"name": "adamw", **(data or {})}
    name = str(lowered(data["name"]))
    if name not in OPTIMIZERS:
        raise ValueError(f"has the unknown name {data['name']!r}; {suggestion(name, OPTIMIZERS)}")
    return OPTIMIZERS[name].model_validate(data)
