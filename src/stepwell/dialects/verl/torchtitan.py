"""verl's `TorchtitanOptimizerConfig`."""

from stepwell.dialects.base import Context, Data
from stepwell.dialects.torchtitan import DecayType, OptimizerName, curve
from stepwell.dialects.verl.base import Verl
from stepwell.recipe.fields import Fraction, Number


class VerlTorchtitan(Verl):
    dialect = "verl-torchtitan"
    target = "TorchtitanOptimizerConfig"
    own_keys = frozenset({"decay_type", "min_lr_factor"})

    name: OptimizerName = "adamw"
    eps: Number = 1e-8
    decay_type: DecayType = "linear"
    min_lr_factor: Fraction = 0.0

    def sections(self, context: Context) -> Data:
        total, clip = self.needed(self.total(context), "the decay"), self.clip(context)
        context.notes.append(
            f"the rate decays over the run's {total} steps, although verl leaves torchtitan's "
            "horizon at 10000"
        )
        if clip["norm"] != 1:
            context.notes.append("clip_grad applies, although verl always clips at 1.0")
        self.unused(context, ["override_optimizer_config"], "under torchtitan")
        warmup = self.warmup(context, total)
        return {
            "optimizer": self.model_dump(include={"name", "lr", "weight_decay", "betas", "eps"}),
            "schedule": curve(self.decay_type, total, total, warmup, None, self.min_lr_factor),
            "clip": clip,
            "no_decay": "nothing",
        }
