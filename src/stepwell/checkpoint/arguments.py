"""transformers' settings for saving and resuming, as the arguments of `Checkpoints`."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ValidationError

from stepwell.checkpoint.hub import Hub, Strategy
from stepwell.checkpoint.policy import Best
from stepwell.errors import CheckpointError, RecipeError
from stepwell.recipe.fields import AnyCase, Integer, Positive
from stepwell.recipe.files import read_file
from stepwell.recipe.problems import problems
from stepwell.recipe.sources import plain
from stepwell.stepper.stepper import Stepper


class SaveArguments(BaseModel):
    output_dir: Path
    save_strategy: Annotated[Literal["no", "steps", "epoch", False], AnyCase] = "steps"
    """YAML reads a bare no as false."""
    save_steps: Positive = 500
    save_total_limit: Integer = 0
    max_steps: Integer = -1
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    load_best_model_at_end: bool = False
    resume_from_checkpoint: bool | Path | None = None
    init_from_checkpoint: Path | None = None
    push_to_hub: bool = False
    hub_strategy: Annotated[Strategy, AnyCase] = "every_save"
    hub_model_id: str | None = None
    hub_revision: str | None = None
    hub_model_revision: str | None = None
    hub_private_repo: bool = True
    hub_token: str | None = None

    @classmethod
    def read(cls, source: object) -> Self:
        try:
            data = read_file(source) if isinstance(source, str | os.PathLike) else source
            if not isinstance(data := plain(data, "the arguments"), dict):
                if isinstance(source, str | os.PathLike):
                    raise CheckpointError(f"{source} holds no keys; give output_dir at least")
                data = plain(vars(source), "the arguments")
            given = {key: value for key, value in data.items() if value is not None and value != ""}
            return cls.model_validate({key: given[key] for key in given.keys() & cls.model_fields})
        except ValidationError as errors:
            raise CheckpointError("\n".join(problems(errors))) from None
        except (RecipeError, TypeError) as cause:
            raise CheckpointError(f"cannot read the arguments: {cause}") from cause

    def options(self, stepper: Stepper | None) -> dict[str, Any]:
        options: dict[str, Any] = {
            "keep": self.save_total_limit if self.save_total_limit > 0 else None,
            "keep_every": None if self.save_total_limit > 0 else 1,  # all, best or not
            "keep_best": self._best(),
            "at_end": self._saves or self.push_to_hub,
            **({} if self._saves else {"every_seconds": math.inf, "on_signal": False}),
            "hub": self._hub() if self.push_to_hub else None,
        }
        if self.save_strategy == "steps":
            options["every"] = self._every(stepper)
        return options | ({"every_epochs": 1} if self.save_strategy == "epoch" else {})

    @property
    def _saves(self) -> bool:
        return self.save_strategy in ("steps", "epoch")

    def _every(self, stepper: Stepper | None) -> int:
        if self.save_steps >= 1:
            return int(self.save_steps)
        if (total := (stepper and stepper.recipe.schedule.total_steps) or self.max_steps) <= 0:
            raise CheckpointError(f"save_steps={self.save_steps} is a ratio; set max_steps too")
        return math.ceil(total * self.save_steps)

    def _best(self) -> Best | None:
        metric = self.metric_for_best_model or ("loss" if self.load_best_model_at_end else None)
        if metric is None:
            return None
        greater = (
            not metric.endswith("loss")
            if self.greater_is_better is None
            else self.greater_is_better
        )
        return Best(f"eval_{metric.removeprefix('eval_')}", "max" if greater else "min")

    def _hub(self) -> Hub:
        return Hub(
            self.hub_model_id or self.output_dir.resolve().name,
            self.hub_revision or self.hub_model_revision or "main",
            self.hub_strategy,
            self.hub_private_repo,
            self.hub_token,
        )
