"""Muon (Jordan et al. 2024): momentum, orthogonalised by a Newton-Schulz iteration.

It has torch's arguments and defaults, and runs AdamW on what is not a matrix.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, Unpack

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from stepwell.compat.devices import has_fast_bf16
from stepwell.distributed.shards import shape_of
from stepwell.errors import OptimizerError
from stepwell.optim.adam import adam_state, adam_update
from stepwell.optim.common.matrices import Matrices, MatrixView, convolution_options, has_matrices
from stepwell.rule import (
    Batch,
    Beta,
    BroadcastInput,
    Element,
    Finite,
    Positive,
    Range,
    Rule,
    Scope,
    State,
    Update,
)
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments, number, options_of
from stepwell.runtime.registry import register_optimizer
from stepwell.runtime.settings import Settings

Coefficients = tuple[Finite, Finite, Finite]

_USUAL_STEPS = 5
_ELEMENTS_AT_ONCE = 2**23
"""The iteration has temporaries of the size of its matrices, so a large stack goes in pieces."""
_LEAST_FOR_BF16 = 128
"""On a CPU, a matrix with a shorter side than this is cheap, and keeps full precision."""


@dataclass(frozen=True)
class MuonRule(Rule):
    shaped = True
    scale_invariant = True

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_coefficients: Coefficients | tuple[Coefficients, ...] = (3.4445, -4.775, 2.0315)
    eps: Positive = 1e-7
    ns_steps: Annotated[int, Range(below=100)] = _USUAL_STEPS
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    _: KW_ONLY
    use_muon: bool = True
    matrices: Matrices = "all"
    split: tuple[Annotated[int, Range(least=1)], ...] | None = None
    adamw_lr: float | None = 3e-4
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adamw_eps: float = 1e-8
    peak_lr: Annotated[float | None, Scope.GROUP] = None
    """The `lr` at which AdamW's rate is `adamw_lr`."""

    def __post_init__(self) -> None:
        if self.peak_lr == 0 and self.lr and self.adamw_lr is not None:
            raise OptimizerError(
                "Muon was built with lr=0, so adamw_lr cannot follow it; build it at its peak rate"
            )
        listed = len(self._iterations())
        if not self.ns_coefficients or self.ns_steps not in (listed, _USUAL_STEPS):
            raise OptimizerError(
                f"ns_coefficients lists {listed} iterations, and ns_steps={self.ns_steps}; list "
                "three numbers for each iteration, and leave ns_steps out"
            )

    def state(self) -> Mapping[str, State]:
        return {"momentum_buffer": State(beta=self.momentum)}

    def for_shape(self, shape: torch.Size) -> Rule:
        if self.use_muon and has_matrices(shape, self.matrices):
            return self
        peaks = (1.0, 1.0) if self.adamw_lr is None else (self.peak_lr or 1.0, self.adamw_lr)
        return MuonAdamWRule(self.lr, *peaks, self.adamw_betas, self.adamw_eps, self.weight_decay)

    def matrix_count(self, shape: torch.Size) -> int:
        return math.prod(MatrixView.of(shape, self.matrices).stack)

    def rate(self, shape: torch.Size) -> float:
        """For a fused weight, that of the part with the highest."""
        view = MatrixView.of(shape, self.matrices)
        return float(self.lr) * self._adjustment(max(self._parts(view)), view.columns)

    def apply(self, batch: Batch) -> None:
        view = MatrixView.of(batch.shape, self.matrices)
        parts = self._parts(view)
        direction = batch.map_matrices(
            self._direction,
            lambda matrices: self._orthogonalised(matrices, parts),
            stack_dims=len(view.stack),
            rough=True,
        )
        batch.update(self.update, direction=direction, scale=self._scale(batch, view, direction))

    def update(self, e: Element, direction: Tensor, scale: Tensor) -> Update:
        weight = (1 - self.lr * self.weight_decay) * e.weight - self.lr * scale * direction
        return {"weight": weight, "momentum_buffer": self._momentum(e)}

    def _momentum(self, e: Element) -> Tensor:
        return self.momentum * e["momentum_buffer"] + (1 - self.momentum) * e.grad

    def _direction(self, e: Element) -> Tensor:
        beta, momentum = self.momentum, self._momentum(e)
        return beta * momentum + (1 - beta) * e.grad if self.nesterov else momentum

    def _parts(self, view: MatrixView) -> list[int]:
        """The row counts of the matrices that are fused in one."""
        if self.split is not None and sum(self.split) != view.rows:
            raise OptimizerError(
                f"split={list(self.split)} adds up to {sum(self.split)} rows, but a matrix in its "
                f"group has {view.rows}; give each kind of fused weight a group of its own"
            )
        return list(self.split or [view.rows])

    def _scale(
        self, batch: Batch, view: MatrixView, direction: BroadcastInput
    ) -> float | BroadcastInput:
        """The factor on the rate, which follows from the shape of each part."""
        parts, steps = self._parts(view), batch.step
        if len(set(parts)) == 1:
            return self._adjustment(parts[0], view.columns)
        scales = [steps.new_full([rows], self._adjustment(rows, view.columns)) for rows in parts]
        return view.for_each_row(torch.cat(scales).expand(len(steps), *view.stack, -1))

    def _adjustment(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":  # Liu et al. 2025
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))

    def _iterations(self) -> Sequence[Any]:
        given = self.ns_coefficients
        is_one_triple = given and not isinstance(given[0], tuple)
        return [given] * self.ns_steps if is_one_triple else given

    def _orthogonalised(self, matrices: Tensor, parts: list[int]) -> Tensor:
        results = torch.empty_like(matrices)
        most = max(1, _ELEMENTS_AT_ONCE // matrices[0].numel())
        for given, result in zip(matrices.split(most), results.split(most), strict=True):
            for part, place in zip(given.split(parts, 1), result.split(parts, 1), strict=True):
                place.copy_(self._newton_schulz(part))
        return results

    def _newton_schulz(self, matrices: Tensor) -> Tensor:
        """Each matrix with its singular values pushed towards 1."""
        tall = matrices.shape[1] > matrices.shape[2]
        x: Tensor = matrices.mT if tall else matrices
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=self.eps)
        pays = has_fast_bf16(x.device) and (x.is_cuda or x.shape[1] >= _LEAST_FOR_BF16)
        if pays and x.dtype == torch.float32:
            x = x.bfloat16()  # precise enough, as the authors found
        for a, b, c in self._iterations():
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if tall else x


@dataclass(frozen=True)
class MuonAdamWRule(Rule):
    """AdamW, under options of its own, for what Muon does not take."""

    lr: float
    peak_lr: float
    adamw_lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    def state(self) -> Mapping[str, State]:
        return adam_state(self.betas[0])

    def rate(self, shape: torch.Size) -> float:
        return self.adamw_lr * float(self.lr) / self.peak_lr

    def update(self, e: Element) -> Update:
        lr = self.adamw_lr * (self.lr / self.peak_lr)
        weight = (1 - lr * self.weight_decay) * e.weight
        return adam_update(e, weight, e.grad, lr=lr, betas=self.betas, eps=self.eps)


@register_optimizer("muon")
class Muon(Optimizer):
    """`torch.optim.Muon` for matrices, and AdamW for all other parameters (Jordan et al. 2024).

    A group with `use_muon=False` gets AdamW throughout. AdamW's rate begins at `adamw_lr`, and
    changes in proportion to the group's `lr`, so one scheduler drives both rates. But a group that
    gets only AdamW, and has an `lr` of its own, runs at that rate.

    Args:
        ns_coefficients: Three numbers that all `ns_steps` Newton-Schulz iterations use, or a list
            with three numbers for each iteration.
        adjust_lr_fn: How a matrix's shape scales its rate: by `sqrt(max(1, rows / columns))`, or
            with "match_rms_adamw" by `0.2 * sqrt(max(rows, columns))`.
        matrices: What to do with a tensor of more than two dimensions. "2d" leaves it to AdamW.
            "stack" takes its last two dimensions as matrices, as for experts. "flatten" joins all
            but the first, as for convolutions. "all" stacks a 3-D tensor and flattens longer ones.
        split: The row counts of the parts of a fused weight, such as q, k and v. Each part is
            orthogonalised by itself.
        adamw_lr: AdamW's peak rate, or None for `lr` itself. `adamw_betas` and `adamw_eps` are its
            other options.
    """

    rule = MuonRule
    _NEEDS_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        use_muon: bool = True,
        matrices: Matrices = "all",
        split: Sequence[int] | None = None,
        adamw_lr: float | None = 3e-4,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def add_param_group(self, param_group: Group) -> None:
        """A group's own `lr`, `betas` and `eps` are for the rule that its parameters get."""
        if isinstance(param_group, dict) and not isinstance(param_group.get("params"), set | None):
            given = param_group["params"]
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
            self._apply_own_options(param_group)
        super().add_param_group(param_group)

    def _apply_own_options(self, group: Group) -> None:
        options = self.defaults | group
        params = (each[1] if isinstance(each, tuple) else each for each in group["params"])
        shapes = [shape_of(p) for p in params if isinstance(p, Tensor) and not is_lazy(p)]
        taken = [options["use_muon"] and has_matrices(s, options["matrices"]) for s in shapes]
        if "betas" in group and taken and all(taken):
            betas = options_of(self.rule)["adamw_betas"].checked(group.pop("betas"))
            own = zip(("momentum", "beta2"), betas, strict=True)
            group |= {key: beta for key, beta in own if key in options and key not in group}
        elif "betas" in group:
            group.setdefault("adamw_betas", group.pop("betas"))
        if not options["use_muon"] or (taken and not any(taken)):
            if "eps" in group:
                group.setdefault("adamw_eps", group["eps"])
            if "lr" in group and "lr_scale" not in group:  # which a recipe's groups have
                group.setdefault("adamw_lr", None)

    def _complete_group(self, group: Group) -> None:
        # A group's lr_scale is a factor on both rates. With a scale of 0 its lr says nothing.
        rate, scale = number("lr", group["lr"]), group.get("lr_scale", 1)
        if group["peak_lr"] is None:
            group["peak_lr"] = rate / scale if scale else float(self.defaults["lr"])
        if group["split"] is not None:  # which must fit every matrix
            own = Settings.of(self.rule, group).rule
            for shape in map(shape_of, _trained(group)):
                own.for_shape(shape).rate(shape)

    @classmethod
    def options_by_role(cls, *, table: bool, head: bool) -> Group:
        return {"use_muon": False} if table or head else {}

    @classmethod
    def options_for_convolution(cls, options: Group, dimensions: int) -> Group:
        return convolution_options(options, dimensions)

    @classmethod
    def why_pointless(cls, groups: Sequence[Group]) -> str | None:
        taken = (group for group in groups if group["use_muon"])
        if any(has_matrices(shape_of(p), g["matrices"]) for g in taken for p in g["params"]):
            return None
        return (
            "would update no matrix, and leave everything to AdamW; set use_muon for some in a "
            "group, set matrices to all, or use adamw"
        )


def _trained(group: Group) -> list[Tensor]:
    return [p for p in group.get("params", ()) if p.requires_grad and not is_lazy(p)]
