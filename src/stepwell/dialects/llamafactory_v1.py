"""LLaMA-Factory's v1 trainer, which has a loop of its own and none of transformers' defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from stepwell.dialects.base import Context, Data, Dialect, Keys, present, schedule
from stepwell.errors import RecipeError
from stepwell.recipe.fields import AnyCase, Beta, Count, Integer, Number
from stepwell.recipe.sources import find_beside, read_beside


class _Muon(Keys):
    closed = True

    name: Annotated[Literal["muon"], AnyCase]
    lr: Number | None = None
    wd: Number = 0.1
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: Count = 5
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adamw_eps: Number = 1e-8


class LlamaFactoryV1(Dialect):
    dialect = "llamafactory-v1"
    marks = (
        *("dist_config.name", "kernel_config.name", "optim_config.name", "peft_config.name"),
        *("lr_scheduler_config.name", "sample_backend", "batching_strategy"),
    )

    learning_rate: Number = 1e-4
    max_grad_norm: Number = 1.0
    max_steps: Integer | None = None
    optim_config: _Muon | None = None
    lr_scheduler_config: Any = None
    dist_config: Any = None

    @classmethod
    def evidence(cls, block: Mapping[str, Any]) -> list[str]:
        pair = present(["train_dataset", "cutoff_len"], block)  # v0 calls the first `dataset`
        return present(cls.marks, block) + (pair if len(pair) == 2 else [])

    @classmethod
    def recognises(cls, block: Mapping[str, Any]) -> bool:
        """The configs for export and chat have the same plugins, and train nothing."""
        trains = block.keys() & {"train_dataset", "learning_rate", "optim_config"}
        return bool(trains and cls.evidence(block))

    def translate(self, context: Context) -> Data:
        if self.lr_scheduler_config is not None:
            raise RecipeError(
                "lr_scheduler_config names a plugin, and LLaMA-Factory ships none; override "
                "lr_scheduler_config=null, and give the curve as in schedule.name=cosine"
            )
        translated = {
            "optimizer": {"name": "adamw", "lr": self.learning_rate},
            "schedule": schedule("constant", context.length(self.max_steps), 0),
            "clip": {"norm": self._clip(context)},
            "no_decay": "nothing",
        }
        if (muon := self.optim_config) is None:
            context.assumed += ["optim_config", "lr_scheduler_config"]
            return translated
        context.assumed += ["lr_scheduler_config"]
        muon.unused(context, ["lr"], "in optim_config; learning_rate sets the rate")
        section = muon.model_dump(exclude={"lr", "wd"}) | {"weight_decay": muon.wd}
        section |= dict.fromkeys(["lr", "adamw_lr"], self.learning_rate)
        others = [f"*{part}*" for part in ("embed", "lm_head", "wte", "wpe", "lora")]
        return translated | {
            "optimizer": section | {"adjust_lr_fn": "match_rms_adamw"},
            "groups": [{"match": others, "optional": True, "use_muon": False}],
        }

    def _clip(self, context: Context) -> Any:
        """Under DeepSpeed the engine clips, by its own config. Accelerate reads "auto" as 1."""
        plugin = self.dist_config if isinstance(self.dist_config, dict) else {}
        if plugin.get("name") != "deepspeed":
            return self.max_grad_norm
        self.unused(context, ["max_grad_norm"], "under DeepSpeed; set its gradient_clipping")
        file = str(plugin.get("config_file"))
        if find_beside(file, context.folder) is None:
            context.cannot_honour(
                f"{file} was not found, so its gradient_clipping is taken as 1; correct the path"
            )
            return 1.0
        engine = read_beside(file, context.folder)
        limit = engine.get("gradient_clipping", "auto") if isinstance(engine, dict) else "auto"
        return 1.0 if limit == "auto" else limit
