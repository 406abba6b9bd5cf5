"""APOLLO (Zhu et al. 2025): the gradient itself, scaled as Adam scales a low-rank sketch of it.

It has apollo-torch's arguments and defaults, and that package's group keys are arguments too. Three
details follow the outputs of the package rather than the paper, since published settings assume
them: the update is scaled by the root of `scale`; eps and the limit on the norm's growth act before
bias correction; and decay follows the update.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.distributed.shards import shape_of
from stepwell.errors import OptimizerError
from stepwell.kernels.uploads import is_capturing
from stepwell.optim.adam import adam_state, adam_update, next_square
from stepwell.optim.common.matrices import Matrices, MatrixView, convolution_options, has_matrices
from stepwell.rule import (
    Batch,
    Beta,
    BroadcastInput,
    Element,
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
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer

_DEFAULT_RANK = 256
_GROWTH = 1.01
_TINY = 1e-8


@dataclass(frozen=True)
class ApolloRule(Rule):
    shaped = True
    scale_invariant = True

    lr: float = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0
    correct_bias: bool = True
    scale_front: bool = False
    disable_nl: bool = False
    no_deprecation_warning: Annotated[bool | None, Scope.IGNORED] = True
    _: KW_ONLY
    rank: Annotated[int, Range(below=2**16)] | None = None
    proj: Literal["random", "svd"] = "random"
    scale_type: Literal["channel", "tensor"] = "channel"
    scale: Positive = 1.0
    update_proj_gap: Annotated[int, Range(least=1)] = 200
    proj_type: Literal["std", "reverse_std", "left", "right"] = "std"
    matrices: Matrices = "2d"

    def for_shape(self, shape: torch.Size) -> Rule:
        if self.rank and has_matrices(shape, self.matrices):
            return self
        return ApolloAdamWRule(self.lr, self.betas, self.eps, self.weight_decay, self.correct_bias)

    def statistics(self, shape: torch.Size) -> Mapping[str, tuple[int, ...]]:
        stack = MatrixView.of(shape, self.matrices).stack
        projection = {"projection": (*stack, *self._projection_shape(shape))}
        return {"update_norm": stack, **(projection if self.proj == "svd" else {})}

    def sketch(self, shape: torch.Size) -> tuple["SketchRule", torch.Size]:
        """The sketch has a column for each channel of each matrix."""
        rank, width = self._projection_shape(shape)
        return SketchRule(self.betas, self.eps), torch.Size([rank, shape.numel() // width])

    def apply(self, batch: Batch) -> None:
        by_row, (adam, _) = self._rows_are_channels(batch.shape), self.sketch(batch.shape)
        view, projection = MatrixView.of(batch.shape, self.matrices), self._projection(batch)
        measure = self._measured if len(batch.shape) == 2 else self._measured_whole
        sketched, squares = measure(batch, projection)
        sketch, channels = batch.sketch(sketched), (len(sketched), *view.stack, -1)
        before = adam.column_squares(sketch).view(channels)
        adam.apply(sketch)
        after = adam.column_squares(sketch).view(channels)
        if self.scale_type == "tensor":
            before, after = before.sum(-1, keepdim=True), after.sum(-1, keepdim=True)
        scales = after.sqrt() / (before.sqrt() + _TINY)

        norm = (scales.square() * squares).sum(-1).sqrt()
        norm = norm * (math.sqrt(self.scale) if self.scale_front else 1)
        previous, limiter = batch.read("update_norm"), torch.ones_like(norm)
        if not self.disable_nl:
            # From a norm of 0, as on the first step, no growth could ever lead anywhere.
            growth = (norm / (previous + _TINY) / _GROWTH).where(previous > 0, 1.0)
            limiter = 1 / growth.clamp(min=1)
        batch.write("update_norm", norm * limiter)
        if view.stack:  # each matrix has a limit of its own
            scales, limiter = scales * limiter.unsqueeze(-1), limiter.new_ones(())
        scales = scales.expand(*scales.shape[:-1], view.rows if by_row else view.columns)
        spread = view.for_each_row if by_row else view.for_each_column
        batch.update(self.update, channel_scale=spread(scales), limiter=limiter)

    def update(self, e: Element, channel_scale: Tensor, limiter: Tensor) -> Update:
        step_size = self.lr * self.scale**0.5 * limiter
        if self.correct_bias:
            first, second = (1 - beta**e.step for beta in self.betas)
            step_size = step_size * (second.sqrt() / first)
        stepped = e.weight - step_size * (channel_scale * e.grad)
        return {"weight": (1 - self.lr * self.weight_decay) * stepped}

    def _measured(self, batch: Batch, projection: Tensor) -> tuple[Tensor, Tensor]:
        """The sketch, and the gradient's sum of squares for each channel or for the tensor."""
        by_row, sketched = self._rows_are_channels(batch.shape), self._sketched(batch, projection)
        if self.scale_type == "tensor":
            return sketched, batch.mean(self._square)[:, None].to(sketched) * batch.shape.numel()
        return sketched, batch.means(self._square)[not by_row] * batch.shape[by_row]

    def _measured_whole(self, batch: Batch, projection: Tensor) -> tuple[Tensor, Tensor]:
        """Likewise for more than two dimensions, from a copy of the gradients."""
        grads = self._matrices(batch)
        grads = grads.mT if self._rows_are_channels(batch.shape) else grads
        if self.proj == "random":  # a stack's matrices share one
            projection = projection.view(-1, *[1] * (grads.dim() - 3), *projection.shape[1:])
        sketched = (projection.to(grads) @ grads).movedim(-2, 1).flatten(2)
        squares = grads.square().sum(-2)
        return sketched, squares.sum(-1, keepdim=True) if self.scale_type == "tensor" else squares

    def _matrices(self, batch: Batch) -> Tensor:
        stack = MatrixView.of(batch.shape, self.matrices).stack
        return batch.values(self._gradient).flatten(2 + len(stack))

    def _sketched(self, batch: Batch, projection: Tensor) -> Tensor:
        by_row, step = self._rows_are_channels(batch.shape), batch.step
        if self.rank == 1 and step.is_cpu:  # a pass beats BLAS's matrix-vector product
            weights = projection.expand(len(step), -1, -1)
            means = batch.means(
                self._weighted, by=BroadcastInput(weights if by_row else weights.mT)
            )
            return means[not by_row].unsqueeze(1) * batch.shape[by_row]
        # A random sketch is only an estimate. At a low rank, casting costs more than it saves.
        rough = self.proj == "random" and projection.shape[1] >= 32
        return batch.product(projection, transposed=by_row, rough=rough)

    def _weighted(self, e: Element, by: Tensor) -> Tensor:
        return e.grad * by

    def _gradient(self, e: Element) -> Tensor:
        return e.grad

    def _square(self, e: Element) -> Tensor:
        return e.grad.square()

    def _rows_are_channels(self, shape: torch.Size) -> bool:
        """The other dimension is the one that is projected away."""
        view = MatrixView.of(shape, self.matrices)
        tall = view.rows >= view.columns
        return {"std": tall, "reverse_std": not tall, "right": True, "left": False}[self.proj_type]

    def _projection_shape(self, shape: torch.Size) -> tuple[int, int]:
        view = MatrixView.of(shape, self.matrices)
        sides = view.rows, view.columns
        rank = min(self.rank or 0, *sides) if self.proj == "svd" else self.rank or 0
        return rank, sides[self._rows_are_channels(shape)]

    def _projection(self, batch: Batch) -> Tensor:
        """A matrix for each parameter, or one for all. Whether one is due makes the host wait."""
        by_row, gap = self._rows_are_channels(batch.shape), self.update_proj_gap
        size, steps = self._projection_shape(batch.shape), batch.step
        if is_capturing(steps.device):
            raise OptimizerError(
                "Apollo asks the host whether a projection is due, so a CUDA graph cannot capture "
                "it; step outside the graph"
            )
        updates = [int(step) - 1 for step in steps.tolist()]
        if self.proj == "random":
            periods = [update // gap for update in updates]
            drawn = {period: _gaussian(size, batch.seed, period) for period in set(periods)}
            return torch.stack([drawn[p] for p in (drawn if len(drawn) == 1 else periods)])
        projection = batch.read("projection")
        unset = (~projection.flatten(1).any(1)).tolist()
        if due := [i for i, update in enumerate(updates) if update % gap == 0 or unset[i]]:
            grads = self._matrices(batch).nan_to_num(0, 0, 0)  # a skipped step must not fail
            for index in due:
                left, _, right = torch.linalg.svd(grads[index], full_matrices=False)
                projection[index] = (right if by_row else left.mT)[..., : size[0], :]
            batch.write("projection", projection)
        return projection


@dataclass(frozen=True)
class SketchRule(Rule):
    """Replaces a sketch with Adam's direction for it, before bias correction."""

    shaped = True

    betas: tuple[float, float]
    eps: float

    def state(self) -> Mapping[str, State]:
        return adam_state(self.betas[0])

    def update(self, e: Element) -> Update:
        beta1, beta2 = self.betas
        mean, square = beta1 * e["exp_avg"] + (1 - beta1) * e.grad, next_square(e, e.grad, beta2)
        return {"weight": mean / (square.sqrt() + self.eps), "exp_avg": mean, "exp_avg_sq": square}

    def column_squares(self, batch: Batch) -> Tensor:
        return batch.means(self._square)[1] * batch.shape[0]

    def _square(self, e: Element) -> Tensor:
        return e.weight.square()


@dataclass(frozen=True)
class ApolloAdamWRule(Rule):
    """AdamW for what is not projected, with eps and decay placed as they are for the rest."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    correct_bias: bool

    def state(self) -> Mapping[str, State]:
        return adam_state(self.betas[0])

    def update(self, e: Element) -> Update:
        kept = 1 - self.lr * self.weight_decay
        first, second = (1 - beta**e.step for beta in self.betas)
        lr = kept * self.lr * (1 if self.correct_bias else first / second.sqrt())
        eps = self.eps / second.sqrt()
        return adam_update(e, kept * e.weight, e.grad, lr=lr, betas=self.betas, eps=eps)


def _gaussian(size: tuple[int, int], seed: int, period: int) -> Tensor:
    """N(0, 1 / rank). It is drawn on the CPU, to be the same on every device."""
    generator = torch.Generator().manual_seed((seed * 1_000_003 + period) % 2**32)
    return torch.randn(size, generator=generator, device="cpu") / math.sqrt(size[0])


@register_optimizer(
    "apollo",
    aliases={"apollo_adamw": {}, "apollo_mini": {"rank": 1, "scale_type": "tensor", "scale": 128}},
)
class Apollo(Optimizer):
    """Scales each matrix's gradient as Adam would scale a low-rank sketch of it (Zhu et al. 2025).

    Only the sketch has moments. All other parameters get AdamW. APOLLO-Mini is
    `rank=1, scale_type="tensor", scale=128`.

    Args:
        rank: The sketch's rank, or 0 for AdamW. By default 256. As in apollo-torch, if any group
            gives a rank, then the default for the other groups is 0.
        proj: The projection: "random" needs only a seed, and "svd" keeps singular vectors.
        scale_type: One factor on the gradient for each "channel", or for the whole "tensor".
        scale: The update is multiplied by the square root of this.
        update_proj_gap: The number of updates after which a new projection is made.
        proj_type: "std" projects the shorter side away, "reverse_std" the longer, "left" the rows
            and "right" the columns.
        scale_front: Apply `scale` before the limit on the update's norm, which may grow 1% a step.
        disable_nl: Turn that limit off.
        matrices: What to do with a tensor of more than two dimensions, as for `Muon`.
    """

    rule = ApolloRule
    _RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {"rank": _DEFAULT_RANK}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool | None = True,
        *,
        rank: int | None = None,
        proj: Literal["random", "svd"] = "random",
        scale_type: Literal["channel", "tensor"] = "channel",
        scale: float = 1.0,
        update_proj_gap: int = 200,
        proj_type: Literal["std", "reverse_std", "left", "right"] = "std",
        matrices: Matrices = "2d",
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    def _complete_defaults(self, defaults: Group, groups: Sequence[Group]) -> None:
        if defaults["rank"] is None:
            defaults["rank"] = 0 if any("rank" in group for group in groups) else _DEFAULT_RANK

    @classmethod
    def options_for_convolution(cls, options: Group, dimensions: int) -> Group:
        return convolution_options(options, dimensions)

    @classmethod
    def why_pointless(cls, groups: Sequence[Group]) -> str | None:
        taken = (group for group in groups if group["rank"] != 0)
        if any(has_matrices(shape_of(p), g["matrices"]) for g in taken for p in g["params"]):
            return None
        return (
            "would update no matrix, and leave everything to AdamW; set rank for some in a group, "
            "or use adamw"
        )
