"""What LLaMA-Factory adds to transformers' keys."""

import re
from collections.abc import Mapping
from typing import Any

from stepwell.dialects.base import Context, Data, needed
from stepwell.dialects.hf.keys import LAYERWISE, lora_plus, projected
from stepwell.dialects.hf.transformers import Transformers
from stepwell.errors import RecipeError
from stepwell.recipe.fields import Number, Positive, PositiveCount

_UNSUPPORTED = "use_galore", "use_badam", "use_adam_mini"


class LlamaFactory(Transformers):
    dialect = "transformers"
    marks = "finetuning_type", "lora_target", "plot_loss", "use_apollo", "use_badam"

    finetuning_type: str | None = None
    use_apollo: bool = False
    apollo_target: str | tuple[str, ...] = "all"
    apollo_rank: PositiveCount = 16
    apollo_update_interval: PositiveCount = 200
    apollo_scale: Positive = 32.0
    apollo_proj: str = "random"
    apollo_proj_type: str = "std"
    apollo_scale_type: str = "channel"
    apollo_scale_front: bool = False
    apollo_layerwise: bool = False
    use_muon: bool = False
    loraplus_lr_ratio: Positive | None = None
    loraplus_lr_embedding: Number = 1e-6
    use_galore: bool = False
    use_badam: bool = False
    use_adam_mini: bool = False
    tensor_model_parallel_size: PositiveCount | None = None

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        own = cls.model_fields.keys() - {*Transformers.model_fields, "tensor_model_parallel_size"}
        return not own.isdisjoint(block) or Transformers.recognises(block)

    def translate(self, context: Context) -> Data:
        if asked := [key for key, value in self if key in _UNSUPPORTED and value]:
            raise RecipeError(
                f"{asked[0]} asks for an optimizer that stepwell lacks; try use_apollo"
            )
        if self.tensor_model_parallel_size and self.finetuning_type:
            context.notes.append(
                "this is the run of transformers' Trainer; under Megatron Bridge, pre-training "
                "decays to a tenth of the rate (override schedule.min_lr_ratio=0.1)"
            )
        translated = self._with_default_phases(context)
        settings = {"lr": self.learning_rate, "weight_decay": self.weight_decay}
        if self.use_apollo:
            self.unused(context, ["apollo_layerwise"], LAYERWISE)
            return translated | self._projected(settings)
        apollos = [key for key in type(self).model_fields if key.startswith("apollo_")]
        self.unused(context, apollos, "without use_apollo")
        if self.loraplus_lr_ratio is not None:
            rates = self.loraplus_lr_ratio, self.loraplus_lr_embedding, self.learning_rate
            return translated | {"groups": lora_plus(*rates)}
        if self.use_muon:
            section = {"name": "muon", **settings, **self.muon(self.learning_rate)}
            return translated | {"optimizer": section, "no_decay": "nothing"}
        return translated

    def _with_default_phases(self, context: Context) -> Data:
        """LLaMA-Factory's warmup-stable-decay is stable for a third of what follows warm-up."""
        options = self.lr_scheduler_kwargs
        is_wsd = self.lr_scheduler_type.lower() == "warmup_stable_decay"
        if not (is_wsd and self.finetuning_type and options.num_decay_steps is None):
            return Transformers.translate(self, context)
        total = needed(context.length(self.max_steps), "warmup_stable_decay", "max_steps")
        rest = max(0, total - self.warmup(Context(), total))
        stable = rest // 3 if options.num_stable_steps is None else options.num_stable_steps
        phases = {"num_stable_steps": stable, "num_decay_steps": rest - rest // 3}
        filled = self.model_copy(update={"lr_scheduler_kwargs": options.model_copy(update=phases)})
        return Transformers.translate(filled, context)

    def _projected(self, settings: Data) -> Data:
        given = self.apollo_target
        targets = [part.strip() for part in (given.split(",") if isinstance(given, str) else given)]
        patterns = [f"re:.*{re.escape(target)}.*" for target in targets]
        section = {
            "name": "apollo",
            **settings,
            **self.adam,
            "rank": self.apollo_rank,
            "update_proj_gap": self.apollo_update_interval,
            "scale": self.apollo_scale,
            "proj": self.apollo_proj,
            "proj_type": self.apollo_proj_type,
            "scale_type": self.apollo_scale_type,
            "scale_front": self.apollo_scale_front,
        }
        groups = projected(["re:(?!.*lm_head).*"] if targets == ["all"] else patterns)
        return {"optimizer": section, "groups": groups}
