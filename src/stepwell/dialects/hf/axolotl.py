"""axolotl's YAML."""

import math
from collections.abc import Mapping
from typing import Any

from stepwell.dialects.base import Context, Data, Keys, needed, of_run
from stepwell.dialects.hf.keys import TrainerKeys, lora_plus, share
from stepwell.dialects.hf.schedules import PLATEAU, checked_type, curve
from stepwell.errors import RecipeError
from stepwell.recipe.fields import Beta, Fraction, Number, Positive, PositiveCount

_COSINE_KEYS = "cosine_min_lr_ratio", "cosine_constant_lr_ratio", "lr_quadratic_warmup"
_ALIASES = {"ao_adamw_8bit": "adamw_torch_8bit", "ao_adamw_4bit": "adamw_torch_4bit"}
_BUILT_BY_AXOLOTL = *_ALIASES, "ao_adamw_fp8", "optimi_adamw", "came_pytorch"
_EMBEDDINGS = [
    *("*embed_tokens*", "*lm_head*", "*lora_embedding_*"),
    *("*modules_to_save.default.weight", "*.trainable_tokens_delta*"),
]


class _RateGroup(Keys):
    closed = True

    name: str = ""
    modules: tuple[str, ...]
    lr: Number


class Axolotl(TrainerKeys):
    dialect = "axolotl"
    marks = (
        *("base_model", "sequence_len", "sample_packing", "dataset_prepared_path"),
        *("saves_per_epoch", "evals_per_epoch", "lr_groups", "embedding_lr_scale", *_COSINE_KEYS),
    )

    optimizer: str = "adamw_torch_fused"
    lr_scheduler: str = "cosine"
    cosine_min_lr_ratio: Fraction | None = None
    cosine_constant_lr_ratio: Fraction | None = None
    lr_quadratic_warmup: bool = False
    adam_beta3: Beta | None = None
    adam_epsilon2: Positive | None = None
    embedding_lr: Number | None = None
    embedding_lr_scale: Number | None = None
    lr_groups: tuple[_RateGroup, ...] = ()
    loraplus_lr_ratio: Positive | None = None
    loraplus_lr_embedding: Number = 1e-6
    jagged_restart_steps: PositiveCount | None = None

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        if not block.keys().isdisjoint({"optim", "lr_scheduler_type"}):
            return False
        named = any(isinstance(block.get(key), str) for key in ("optimizer", "lr_scheduler"))
        marked = "micro_batch_size" in block or bool(cls.evidence(block))
        return named + marked + ("learning_rate" in block) > 1

    @property
    def adam(self) -> Data:
        """To an optimizer that axolotl builds itself, it passes only what the config sets."""
        name, given = self.optimizer.lower(), self.model_fields_set
        own: Data = {}
        if name == "optimi_adamw":
            own = {"betas": (0.9, 0.99), "eps": 1e-6}
        elif name == "muon":
            own = {"betas": (0.95, 0.95)}
        is_set = {"betas": {"adam_beta1", "adam_beta2"} <= given, "eps": "adam_epsilon" in given}
        return super().adam | {key: value for key, value in own.items() if not is_set[key]}

    def translate(self, context: Context) -> Data:
        if self.jagged_restart_steps:
            raise RecipeError("jagged_restart_steps asks for a schedule that stepwell lacks")
        name = self.optimizer.lower()
        translated = self.sections(context, "optimizer", _ALIASES.get(name, self.optimizer))
        section = translated["optimizer"]
        if name == "came_pytorch":
            given = self.model_dump(include=self.model_fields_set)
            betas = self.adam_beta1, self.adam_beta2, self.adam_beta3 or 0.9999
            eps = given.get("adam_epsilon", 1e-30), self.adam_epsilon2 or 1e-16
            section |= {"betas": betas, "eps": eps}
            context.notes[:] = [note for note in context.notes if not note.startswith("adam_")]
        else:
            self.unused(context, ["adam_beta3", "adam_epsilon2"], f"on {self.optimizer}")
        if name in ("muon", "muon_8bit"):
            section |= self.muon(section["lr"]) | self.optim_args
            context.notes[:] = [note for note in context.notes if not note.startswith("adam_")]
        groups = translated.get("groups") or self._groups()
        return translated | {"schedule": self._schedule(context), "groups": groups}

    def warmup(self, context: Context, total: int | None) -> int:
        if self.warmup_steps is not None:
            self.unused(context, ["warmup_ratio"], "while warmup_steps is set")
            steps = int(self.warmup_steps)
            if self.warmup_steps < 1:  # it goes on to transformers, for which it is a ratio
                return math.ceil(of_run(self.warmup_steps, total, "warmup_steps", "max_steps"))
        elif self.warmup_ratio is not None:
            steps = math.floor(of_run(self.warmup_ratio, total, "warmup_ratio", "max_steps"))
        else:
            steps = min(math.floor(0.03 * needed(total, "the default warm-up", "max_steps")), 100)
        return 2 if steps == 1 else steps

    def _schedule(self, context: Context) -> Data:
        kind = checked_type("lr_scheduler", self.lr_scheduler, evaluates=True)
        total = context.length(self.max_steps)
        if kind in ("constant", PLATEAU) and not (self.warmup_steps or self.warmup_ratio):
            warmup = 0
        else:
            warmup = self.warmup(context, total)
        section = curve(context, kind, total, warmup, self.lr_scheduler_kwargs)
        if kind != "cosine" or total is None:
            self.unused(context, _COSINE_KEYS, f"on {kind}")
        elif self.lr_quadratic_warmup:
            self.unused(context, _COSINE_KEYS[:2], "with lr_quadratic_warmup")
            section["warmup_shape"] = "quadratic"
        elif self.cosine_min_lr_ratio:
            section["min_lr_ratio"] = self.cosine_min_lr_ratio
            if ratio := self.cosine_constant_lr_ratio:
                section["decay_steps"] = max(0, math.floor(total * ratio) - warmup)
        else:
            self.unused(context, ["cosine_constant_lr_ratio"], "without cosine_min_lr_ratio")
        return section

    def _groups(self) -> list[Data]:
        """Once axolotl sorts the parameters itself, it exempts the embeddings from decay."""
        rate, ratio = self.learning_rate, self.loraplus_lr_ratio
        has_embedding_rate = bool(self.embedding_lr_scale or self.embedding_lr)
        if ratio is not None and not has_embedding_rate:
            return lora_plus(ratio, self.loraplus_lr_embedding, rate)
        groups: list[Data] = []
        if has_embedding_rate or self.lr_groups or self.optimizer.lower() in _BUILT_BY_AXOLOTL:
            scale = self.embedding_lr_scale or share(self.embedding_lr or rate, rate)
            options = {"optional": True, "lr_scale": scale, "weight_decay": 0}
            groups.append({"match": _EMBEDDINGS, **options})
        for group in self.lr_groups:
            match = [f"*{module}*" for module in group.modules]
            groups.append({"match": match, "kind": "matrix", "lr_scale": share(group.lr, rate)})
        return groups if ratio is None else [*groups, {"match": "*.lora_B.*", "lr_scale": ratio}]
