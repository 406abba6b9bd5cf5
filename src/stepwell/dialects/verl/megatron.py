"""verl's `McoreOptimizerConfig`, as megatron-core runs it."""

from typing import Annotated, Literal

from stepwell.dialects.base import Context, Data
from stepwell.dialects.megatron import DecayStyle, DType, WSDStyle, curve
from stepwell.dialects.strays import note_unread
from stepwell.dialects.verl.base import Verl
from stepwell.recipe.fields import AnyCase, Beta, Count, Number, Positive, PositiveCount

_WSD = "lr_wsd_decay_style", "lr_wsd_decay_steps"
_MOMENTS = "exp_avg_dtype", "exp_avg_sq_dtype"
_MUON = "muon_momentum", "muon_nesterov", "muon_num_ns_steps", "muon_match_adamw_update_rms"
_MEGATRONS_OWN = (
    *("main_grads_dtype", "use_layer_wise_distributed_optimizer", "use_layer_wise_param_layout"),
    *("muon_split_qkv", "muon_scale_mode", "muon_coefficient_type", "muon_tp_mode"),
    *("muon_fp32_matmul_prec", "muon_extra_scale_factor", "muon_scalar_optimizer"),
)


class VerlMegatron(Verl):
    dialect = "verl-megatron"
    target = "McoreOptimizerConfig"
    own_keys = frozenset(
        {"lr_warmup_init", "lr_decay_steps", "lr_decay_style", "min_lr", "weight_decay_incr_style"}
        | {"use_checkpoint_opt_param_scheduler", "use_precision_aware_optimizer", *_WSD, *_MUON}
    )

    optimizer: Annotated[Literal["adam", "adamw", "sgd", "lion", "muon"], AnyCase] = "adam"
    lr_warmup_init: Number = 0.0
    lr_decay_steps: PositiveCount | None = None
    lr_decay_style: DecayStyle = "linear"
    min_lr: Number = 0.0
    weight_decay_incr_style: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = (
        "constant"
    )
    lr_wsd_decay_style: WSDStyle = "exponential"
    lr_wsd_decay_steps: PositiveCount | None = None
    use_checkpoint_opt_param_scheduler: bool = False
    use_precision_aware_optimizer: bool = False
    main_grads_dtype: DType = "fp32"
    exp_avg_dtype: DType = "fp32"
    exp_avg_sq_dtype: DType = "fp32"
    use_layer_wise_distributed_optimizer: bool = False
    use_layer_wise_param_layout: bool | None = None
    muon_momentum: Beta = 0.95
    muon_nesterov: bool = False
    muon_num_ns_steps: Count = 5
    muon_match_adamw_update_rms: bool = False
    muon_split_qkv: bool = True
    muon_scale_mode: str = "spectral"
    muon_coefficient_type: str = "quintic"
    muon_tp_mode: str = "blockwise"
    muon_fp32_matmul_prec: str = "medium"
    muon_extra_scale_factor: Positive = 1.0
    muon_scalar_optimizer: str = "adam"

    def sections(self, context: Context) -> Data:
        extra, clip = dict(self.override_optimizer_config), self.clip(context)
        translated = {
            "optimizer": self._optimizer(context, extra),
            "schedule": self._schedule(context, extra.pop("min_lr", self.min_lr)),
            "clip": {"norm": extra.pop("clip_grad", clip["norm"])},
            "no_decay": "vectors_and_biases",
        }
        if extra.pop("weight_decay", None) is not None:
            context.notes.append(
                "override_optimizer_config.weight_decay has no effect, as Megatron's scheduler "
                "rewrites it from the outer weight_decay"
            )
        for key in extra:
            note_unread(context, f"override_optimizer_config.{key} has no effect here", key)
        self.unused(context, ["weight_decay_incr_style"], "as verl gives both ends one value")
        self.unused(context, _MEGATRONS_OWN, "outside Megatron")
        return translated

    def _optimizer(self, context: Context, extra: Data) -> Data:
        section = {"lr": extra.pop("lr", self.lr), "weight_decay": self.weight_decay}
        section |= self._precision(context)
        if self.optimizer != "muon":
            self.unused(context, _MUON, f"on {self.optimizer}")
        if self.optimizer == "sgd":
            self.unused(context, ["betas"], "on sgd")
            return {"name": "sgd", **section, "momentum": extra.pop("sgd_momentum", 0.9)}
        if self.optimizer == "lion":
            return {"name": "lion", **section, "betas": self.betas}
        if "adam_beta1" not in extra and self.betas != (0.9, 0.999):
            context.notes.append("betas applies, although verl never passes it on to Megatron")
        betas = extra.pop("adam_beta1", self.betas[0]), extra.pop("adam_beta2", self.betas[1])
        eps = extra.pop("adam_eps", 1e-8)
        if self.optimizer != "muon":
            name = "adamw" if extra.pop("decoupled_weight_decay", True) else "adam"
            return {"name": name, **section, "betas": betas, "eps": eps}
        context.notes.append("muon runs with torch's iteration and scaling, not Megatron's")
        return {
            "name": "muon",
            **section,
            "momentum": self.muon_momentum,
            "nesterov": self.muon_nesterov,
            "ns_steps": self.muon_num_ns_steps,
            "adjust_lr_fn": "match_rms_adamw" if self.muon_match_adamw_update_rms else None,
            **{"adamw_lr": section["lr"], "adamw_betas": betas, "adamw_eps": eps},
        }

    def _precision(self, context: Context) -> Data:
        narrow = {dtype.startswith("b") for dtype in (self.exp_avg_dtype, self.exp_avg_sq_dtype)}
        if not self.use_precision_aware_optimizer:
            self.unused(context, _MOMENTS, "without use_precision_aware_optimizer")
        elif narrow == {True}:
            return {"state_bits": 16}
        else:
            self.unused(context, _MOMENTS, "unless both moments are bf16")
        return {}

    def _schedule(self, context: Context, floor: float) -> Data:
        total = self.total(context)
        end = self.lr_decay_steps or total
        if self.lr_decay_style != "wsd":
            self.unused(context, _WSD, "unless lr_decay_style is WSD")
        if self.lr_decay_style == "constant":
            self.unused(context, ["min_lr"], "on a constant schedule")
        else:
            self.needed(end, f"lr_decay_style={self.lr_decay_style}")
        section = curve(
            self.lr_decay_style,
            total=total,
            warmup=self.warmup(context, end),
            end=end,
            first=self.lr_warmup_init,
            floor=floor,
            wsd=(self.lr_wsd_decay_style, self.lr_wsd_decay_steps),
            unit="steps",
        )
        return section | ({"keep_saved": True} if self.use_checkpoint_opt_param_scheduler else {})
