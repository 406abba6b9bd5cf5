"""The keys that all of verl's optimizer configs have, with the defaults of its Python classes."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, TypeAdapter, model_validator

from stepwell.dialects.base import (
    DIALECTS,
    Arguments,
    Context,
    Data,
    Dialect,
    needed,
    of_run,
    present,
)
from stepwell.dialects.strays import note_unread
from stepwell.recipe.arguments import typed
from stepwell.recipe.fields import Beta, Fraction, Integer, Number, UnknownKeyError

_TOTAL = "total_training_steps"
_DEFAULT = "FSDPOptimizerConfig"
_COMMON = {
    *(_TOTAL, "lr_warmup_steps", "lr_warmup_steps_ratio", "clip_grad", "grad_clip"),
    *("optimizer_impl", "override_optimizer_config", "warmup_style", "warmup_steps_ratio"),
}


class Verl(Dialect):
    model_config = ConfigDict(extra="allow")

    target: ClassVar[str]
    """The name of verl's class."""
    own_keys: ClassVar[frozenset[str]]
    """Keys that tell this back end from verl's others."""
    marks = (
        *("lr_warmup_steps_ratio", "total_training_steps", "override_optimizer_config"),
        *("optimizer_impl", "weight_decay_incr_style", "use_checkpoint_opt_param_scheduler"),
    )

    lr: Number = 1e-3
    lr_warmup_steps_ratio: Fraction = 0.0
    total_training_steps: Integer = -1
    weight_decay: Number = 0.01
    lr_warmup_steps: Integer = -1
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    clip_grad: Number = 1.0
    grad_clip: Number | None = None
    override_optimizer_config: Arguments = Field(default_factory=dict)

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        if "_target_" in block:
            return str(block["_target_"]).rpartition(".")[2] == cls.target
        if "lr" not in block:
            return False
        if not cls.own_keys.isdisjoint(block):
            return True
        back_ends = (kind for kind in DIALECTS.values() if issubclass(kind, Verl))
        is_told = any(not kind.own_keys.isdisjoint(block) for kind in back_ends)
        return cls.target == _DEFAULT and not is_told and not _COMMON.isdisjoint(block)

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        return present(("_target_", *cls.marks), block)

    @model_validator(mode="before")
    @classmethod
    def _no_near_misses(cls, data: Data) -> Data:
        """A key that is like none of these may be a later verl's, and only gets a note."""
        for key in data.keys() - cls.model_fields.keys():
            if key == "eps":
                raise ValueError("eps is not a key here; put it in override_optimizer_config")
            if get_close_matches(key.lower(), cls.model_fields, cutoff=0.75):
                raise UnknownKeyError(key, list(cls.model_fields))
        return data

    def translate(self, context: Context) -> Data:
        for key in sorted((self.model_extra or {}).keys() - {"_target_"}):
            note_unread(context, f"{key} has no effect; {self.target} has no such key", key)
        return self.sections(context)

    @abstractmethod
    def sections(self, context: Context) -> Data: ...

    def total(self, context: Context) -> int | None:
        """The trainer overwrites the block's placeholder with its own count."""
        trainer = context.root.get("trainer")
        stated = trainer.get(_TOTAL) if isinstance(trainer, dict) else None
        trainers: int | None = TypeAdapter(Integer | None).validate_python(stated)
        return context.length(self.total_training_steps, trainers)

    def needed(self, total: int | None, purpose: str) -> int:
        return needed(total, purpose, _TOTAL)

    def warmup(self, context: Context, length: int | None) -> int:
        if self.lr_warmup_steps > 0:
            self.unused(context, ["lr_warmup_steps_ratio"], "while lr_warmup_steps is positive")
            return self.lr_warmup_steps
        return self.warmup_by_ratio(length)

    def warmup_by_ratio(self, length: int | None) -> int:
        ratio = self.lr_warmup_steps_ratio
        return math.floor(of_run(ratio, length, "lr_warmup_steps_ratio", _TOTAL))

    def clip(self, context: Context) -> Data:
        limit = self.clip_grad
        if self.grad_clip is not None:
            context.deprecated("grad_clip", "clip_grad")
            limit = self.grad_clip
        beside = context.parent.get("grad_clip")  # where an actor had it, before the block had one
        if beside is not None and self.model_fields_set.isdisjoint({"clip_grad", "grad_clip"}):
            return {"norm": beside}
        if beside is not None and typed(beside) != limit:
            context.notes.append(
                f"grad_clip={beside} beside the block has no effect; its own limit is {limit:g}"
            )
        return {"norm": limit}
