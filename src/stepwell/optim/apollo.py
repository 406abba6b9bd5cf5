"""APOLLO, with apollo-torch's arguments and defaults. Its group keys are arguments too."""

from collections.abc import Mapping
from typing import Any, Unpack, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.rule import Rule, is_slow
from stepwell.rules.apollo import ApolloFallbackRule, ApolloRule
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import Extras, Group, choice, number, several, whole_number

DEFAULT_RANK = 256


class Apollo(Optimizer):
    """Keeps Adam's moments for a low-rank sketch of each matrix, and runs AdamW on the rest.

    It takes stepwell's `Extras`. APOLLO-Mini is `rank=1, scale_type="tensor", scale=128`.

    Args:
        rank: The sketch's rank; 0 is AdamW for everything. By default 256, but if some groups
            give a rank, those that do not are AdamW's, as in apollo-torch.
        proj: "random" keeps only a seed; "svd" keeps the leading singular vectors.
        scale_type: One factor on the gradient for each "channel", or for the whole "tensor".
        scale: The update is multiplied by its root.
        update_proj_gap: The updates between new projections.
        proj_type: "std" projects the shorter side away, "reverse_std" the longer, "left" the rows
            and "right" the columns.
        scale_front: Apply `scale` before the limit on the norm's growth.
        disable_nl: Turn that limit off.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        *,
        rank: int | None = None,
        proj: str = "random",
        scale_type: str = "channel",
        scale: float = 1.0,
        update_proj_gap: int = 200,
        proj_type: str = "std",
        **extras: Unpack[Extras],
    ) -> None:
        if rank is None:
            if not isinstance(params, Tensor):  # which torch refuses
                params = cast(ParamsT, list(params))
            ranked = any(isinstance(group, dict) and "rank" in group for group in params)
            rank = 0 if ranked else DEFAULT_RANK
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
            "scale_front": scale_front,
            "disable_nl": disable_nl,
            "rank": rank,
            "proj": proj,
            "scale_type": scale_type,
            "scale": scale,
            "update_proj_gap": update_proj_gap,
            "proj_type": proj_type,
        }
        super().__init__(params, defaults, extras)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        sides = ("std", "reverse_std", "left", "right")
        return {
            **{name: bool(group[name]) for name in ("correct_bias", "scale_front", "disable_nl")},
            "betas": several("betas", group["betas"], 2, below=1),
            "eps": number("eps", group["eps"]),
            "rank": whole_number("rank", group["rank"] or 0),
            "proj": choice("proj", group["proj"], ("random", "svd")),
            "scale_type": choice("scale_type", group["scale_type"], ("channel", "tensor")),
            "scale": number("scale", group["scale"], positive=True),
            "update_proj_gap": whole_number("update_proj_gap", group["update_proj_gap"], least=1),
            "proj_type": choice("proj_type", group["proj_type"], sides),
        }

    def _rule(self, options: Mapping[str, Any]) -> Rule:
        fallback = ApolloFallbackRule(is_slow(options["betas"][0]))
        if not options["rank"]:
            return fallback
        return ApolloRule(fallback, options["rank"], options["proj"] == "svd", options["proj_type"])
