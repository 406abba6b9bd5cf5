"""torchtune's YAML, in which `_component_` names the class or function that a section builds."""

import math
from typing import Annotated

from pydantic import BeforeValidator, Field

from stepwell.dialects.base import Context, Data, Dialect, Keys, schedule
from stepwell.dialects.optimizers import optimizer
from stepwell.errors import RecipeError
from stepwell.recipe.arguments import typed
from stepwell.recipe.fields import Count, Integer, Number

_COMPONENT = "_component_"
_Limit = BeforeValidator(lambda value: 0 if typed(value) == math.inf else value)


class _Cosine(Keys):
    closed = True

    num_warmup_steps: Count
    num_cycles: Number | None = None
    last_epoch: Annotated[Integer, Field(ge=-1, le=-1)] = -1
    """A checkpoint tells where a run goes on."""


class Torchtune(Dialect):
    dialect = "torchtune"
    marks = (f"optimizer.{_COMPONENT}",)

    optimizer: Data
    lr_scheduler: Data | None = None
    clip_grad_norm: Annotated[Number, _Limit] | None = None
    """A limit of inf only logs the norm."""
    optimizer_in_bwd: bool = False

    def translate(self, context: Context) -> Data:
        self.unused(context, ["optimizer_in_bwd"], "here; set optimizer.gradient_release")
        arguments = typed(self.optimizer)
        if not isinstance(name := arguments.pop(_COMPONENT, None), str):
            raise RecipeError(f"optimizer.{_COMPONENT} is missing; add it, as in torch.optim.AdamW")
        return {
            "optimizer": optimizer(context, f"optimizer.{_COMPONENT}", name, arguments=arguments),
            "schedule": self._schedule(context),
            "clip": {"norm": self.clip_grad_norm},
            "no_decay": "nothing",
        }

    def _schedule(self, context: Context) -> Data:
        if not self.lr_scheduler:
            return schedule("constant", context.total_steps, 0)
        options = dict(self.lr_scheduler)
        name = str(options.pop(_COMPONENT, None))
        if not name.endswith(".get_cosine_schedule_with_warmup"):
            raise RecipeError(
                f"lr_scheduler.{_COMPONENT} is {name}, and only torchtune's own cosine is read; "
                "override lr_scheduler=null, and give the curve as in schedule.name=linear"
            )
        cosine = _Cosine.model_validate(options)
        if context.total_steps is None:
            raise RecipeError(
                "the cosine needs the run's step count, which depends on the data; give "
                "total_steps= (--steps)"
            )
        warmup = cosine.num_warmup_steps
        return schedule("cosine", context.total_steps, warmup, cycles=cosine.num_cycles)
