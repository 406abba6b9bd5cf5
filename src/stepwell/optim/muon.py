"""Muon, with torch's arguments and defaults, and AdamW for what is not a matrix."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.errors import OptimizerError
from stepwell.rule import Rule, is_slow
from stepwell.rules.muon import MuonFallbackRule, MuonRule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, choice, number, several, whole_number


class Muon(Optimizer):
    """`torch.optim.Muon` for matrices, with stepwell's `Extras`.

    Anything else, and all of a group with `use_muon=False`, gets AdamW. Its rate is `adamw_lr`
    while the group's `lr` is as it began, and follows that in proportion, so one scheduler drives
    both.
    """

    _NEEDS_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        adamw_lr: float = 3e-4,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "use_muon": use_muon,
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
        }
        super().__init__(params, defaults, extras)

    def _completed(self, group: Group) -> Group:
        # A group's lr_scale is a factor on both rates. With a scale of 0 its lr says nothing.
        rate, scale = number("lr", group["lr"]), group.get("lr_scale", 1)
        group.setdefault("peak_lr", rate / scale if scale else float(self.defaults["lr"]))
        return group

    def _rule_options(self, group: Group) -> dict[str, Any]:
        if not (peak := number("peak_lr", group["peak_lr"])) and group["lr"]:
            raise OptimizerError(
                "Muon was built with lr=0, so adamw_lr cannot follow it; build it at its peak rate"
            )
        adamw = {
            "lr": number("adamw_lr", group["adamw_lr"])
            * (float(group["lr"]) / peak if peak else 0),
            "betas": several("adamw_betas", group["adamw_betas"], 2, below=1),
            "eps": number("adamw_eps", group["adamw_eps"]),
            "weight_decay": float(group["weight_decay"]),
        }
        adjustments = (None, "original", "match_rms_adamw")
        return {
            "momentum": number("momentum", group["momentum"], below=1),
            "nesterov": bool(group["nesterov"]),
            "ns_coefficients": several("ns_coefficients", group["ns_coefficients"], 3, slack=1e6),
            "eps": number("eps", group["eps"], positive=True),
            "ns_steps": whole_number("ns_steps", group["ns_steps"]),
            "adjust_lr_fn": choice("adjust_lr_fn", group["adjust_lr_fn"], adjustments),
            "use_muon": bool(group["use_muon"]),
            "adamw": adamw,
        }

    def _rule(self, options: Mapping[str, Any]) -> Rule:
        fallback = MuonFallbackRule(is_slow(options["adamw"]["betas"][0]))
        if not options["use_muon"]:
            return fallback
        return MuonRule(fallback, is_slow(options["momentum"]), options["nesterov"])
