"""Schedule-free AdamW (Defazio et al. 2024, algorithm 1), with schedulefree's arguments.

There are three sequences of weights. Adam's steps move z, and x is a running average of z, which is
the one to evaluate. Gradients are taken at y = (1 - beta1) z + beta1 x. The model holds y and the
state holds z, from which x follows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.compat.unsharded import drop_unsharded_copies
from stepwell.distributed.shards import block_of, local, shard_of, whole
from stepwell.errors import OptimizerError
from stepwell.optim.adam import next_square
from stepwell.rule import Batch, Beta, Element, Range, Rule, Scope, State, Update
from stepwell.runtime.arguments import arguments_in
from stepwell.runtime.grad_stats import Controls, Measurement
from stepwell.runtime.groups import Group, parameters_in, require
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.options import SharedArguments
from stepwell.runtime.registry import register_optimizer
from stepwell.runtime.release import Bucket, Release
from stepwell.runtime.state.averages import overwrite
from stepwell.runtime.state.fitting import StateDict, as_read

_TRAINED = "y"
"""In eval mode, the state has the masters of y under this name, since x does not give them back."""


@dataclass(frozen=True)
class ScheduleFreeAdamWRule(Rule):
    lr: float = 0.0025
    betas: tuple[Annotated[float, Range(below=1, positive=True)], Beta] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = 0
    r: float = 0.0
    weight_lr_power: float = 2.0
    foreach: Annotated[bool | None, Scope.IGNORED] = True

    def state(self) -> Mapping[str, State]:
        # z is a weight, whose steps are far below what 16 bits resolve.
        return {"z": State(min_bits=32, from_weights=True), "exp_avg_sq": State(signed=False)}

    def group_state(self) -> Mapping[str, float]:
        return {"k": 0.0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}

    def next_group_state(
        self, state: Mapping[str, Tensor], sums: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        k = state["k"] + 1
        rate = self.lr * (k / max(1, self.warmup_steps)).clamp(max=1)
        after = {"k": k, "scheduled_lr": rate, "lr_max": state["lr_max"].maximum(rate)}
        return after | {"weight_sum": state["weight_sum"] + self._weight_in_average(after)}

    def apply(self, batch: Batch) -> None:
        state = batch.next_group_state
        share = (self._weight_in_average(state) / state["weight_sum"]).nan_to_num(0)
        batch.update(self.update, rate=state["scheduled_lr"], share=share, k=state["k"])

    def update(self, e: Element, rate: Tensor, share: Tensor, k: Tensor) -> Update:
        """`share` is that of the new z in the new x."""
        beta1, beta2 = self.betas
        square = next_square(e, e.grad, beta2)
        direction = e.grad / (square.sqrt() * (1 - beta2**k).rsqrt() + self.eps)
        if self.weight_decay:
            direction = direction + self.weight_decay * e.weight
        y = e.weight.lerp(e["z"], share) - rate * (1 - beta1 * (1 - share)) * direction
        return {"weight": y, "z": e["z"] - rate * direction, "exp_avg_sq": square}

    def average(self, e: Element) -> Tensor:
        return average_from(e.weight, e["z"], self.betas[0])

    def _weight_in_average(self, state: Mapping[str, Tensor]) -> Tensor:
        return state["k"] ** self.r * state["lr_max"] ** self.weight_lr_power


def average_from(y: Tensor, z: Tensor, beta1: float) -> Tensor:
    """The averaged weights x. No operation is fused, so all devices give the same bits."""
    return y + (z - y) * (1 - 1 / beta1)


@register_optimizer("schedule_free_adamw", aliases=["adamwschedulefree"])
class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its weights, and so needs no decay of its rate (Defazio et al. 2024).

    Call `eval()` before evaluating or exporting the model, and `train()` before training on. It
    starts in train mode. A state dict may be taken in either mode, and resumes in the same one.

    Args:
        warmup_steps: The number of updates over which the rate rises linearly to `lr`.
        r: Update k has the weight `k**r * highest**weight_lr_power` in the average, where
            `highest` is the highest rate so far.
        weight_lr_power: The power of the highest rate in that weight.
    """

    rule = ScheduleFreeAdamWRule
    _NEEDS_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **shared: Unpack[SharedArguments],
    ) -> None:
        Optimizer.__init__(self, **arguments_in(locals()))

    @torch.no_grad()
    def eval(self) -> None:
        """Give the model the averaged weights, and keep the trained ones in the state."""
        for group in self._groups_to_switch(train_mode=False):
            for param in filter(self.state.get, dict.fromkeys(group["params"])):
                shard = shard_of(trained := self.master(param))
                average = self._average_from(local(trained), param, group)
                rounded = average.to(param.dtype)
                self.state[param][_TRAINED] = trained
                # Hidden bits suit a weight whose ties were rounded away from zero, not to even.
                agree = self._split(param, average)[0] == rounded
                self._set_master(
                    param, average.where(agree, average.nextafter(rounded.to(average)))
                )
                overwrite(param, rounded, shard)
            group["train_mode"] = False

    @torch.no_grad()
    def train(self) -> None:
        """Give the model the trained weights back, bit for bit.

        A weight that was changed in eval mode is taken as the new average, as schedulefree does.
        """
        for group in self._groups_to_switch(train_mode=True):
            for param in filter(self.state.get, dict.fromkeys(group["params"])):
                state, now = self.state[param], local(self.master(param))
                trained = now.lerp(local(state["z"]).to(now), 1 - float(group["betas"][0]))
                if _TRAINED in state:
                    kept = local(state[_TRAINED]).to(now)
                    weight = block_of(param, shard_of(state["z"]))
                    average = self._average_from(kept, param, group)
                    trained = kept.where(average.to(param.dtype) == weight, trained)
                self._set_master(param, trained)
                state.pop(_TRAINED, None)
            group["train_mode"] = True

    def average(self, param: Tensor) -> Tensor:
        """A full-precision copy of the averaged weights of `param`, in train or eval mode.

        Under `ema_decay` it is a copy of the EMA instead.
        """
        settings, layout, state = self._state_of(param)
        group = self.param_groups[self._places.group_of(self.param_groups, param)]
        if group["train_mode"] or settings.extras.ema_decay is not None:
            return super().average(param)
        if _TRAINED not in state:
            return self.master(param)
        value = self._average_from(local(state[_TRAINED]).to(local(param).device), param, group)
        return value if layout.shard is None else layout.shard.wrap(value)

    def _complete_group(self, group: Group) -> None:
        group.setdefault("train_mode", True)

    def _update(self, controls: Controls, *, monitored: bool) -> Measurement:
        self._require_train_mode()
        return super()._update(controls, monitored=monitored)

    def _update_bucket(self, release: Release, bucket: Bucket) -> None:
        self._require_train_mode()
        super()._update_bucket(release, bucket)

    def _require_train_mode(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise OptimizerError(
                "cannot step in eval mode, where the model holds the averaged weights; call "
                "optimizer.train() before the forward pass"
            )

    def _groups_to_switch(self, *, train_mode: bool) -> list[Group]:
        if groups := [group for group in self.param_groups if group["train_mode"] != train_mode]:
            self._check_usable("switch between train and eval mode")
            drop_unsharded_copies(parameters_in(groups))
        return groups

    def _average_from(self, trained: Tensor, param: Tensor, group: Group) -> Tensor:
        z = local(self.state[param]["z"]).to(trained)
        return average_from(trained, z, float(group["betas"][0]))

    def _split(self, param: Tensor, master: Tensor) -> Sequence[Tensor]:
        """The weight and its hidden bits. Whatever they have no room for is dropped."""
        return self._state_of(param)[1].program.weights.store(master, lambda stream, bits: 0)

    def _set_master(self, param: Tensor, master: Tensor) -> None:
        _, layout, state = self._state_of(param)
        weight, *hidden = self._split(param, master)
        overwrite(param, weight, layout.shard)
        for name, bits in zip(layout.program.weights.hidden, hidden, strict=True):
            if name in state:
                local(state[name]).copy_(bits)

    def _loaded_states(
        self, groups: Sequence[Group], saved: Mapping[Any, StateDict], *, copy: bool
    ) -> dict[Tensor, StateDict]:
        rest = {key: {n: v for n, v in s.items() if n != _TRAINED} for key, s in saved.items()}
        states = super()._loaded_states(groups, rest, copy=copy)
        for own, group in zip(self.param_groups, groups, strict=True):
            for param, key in zip(own["params"], group["params"], strict=True):
                if (trained := as_read(saved.get(key, {}).get(_TRAINED))) is None:
                    continue
                if not isinstance(trained, Tensor) or trained.shape != param.shape:
                    problem = f"needs a {_TRAINED} of its own shape in the state dict"
                    require(self.param_groups, param, problem)
                shard, z = shard_of(states[param]["z"]), local(states[param]["z"])
                if shard is not None and shard_of(trained) == shard:
                    part = local(trained)
                else:
                    part = whole(trained) if shard is None else whole(trained)[shard.slices]
                part = part.to(local(param).device, z.dtype, copy=True)
                states[param][_TRAINED] = part if shard is None else shard.wrap(part)
                group["train_mode"] = False
        return states


AdamWScheduleFree = ScheduleFreeAdamW
"""The original's name. kohya calls `train()` and `eval()` only if the name ends like this one."""
