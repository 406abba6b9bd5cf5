"""Parameters that one launch updates."""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.distributed.shards import local, shard_of
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.decision import Slot
from stepwell.kernels.program import widest_float
from stepwell.kernels.protocol import Arguments, Backend, Columns
from stepwell.rule import Rule
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.fitting import StateDict
from stepwell.runtime.state.layout import NORM_AVERAGE, Layout, layout_for
from stepwell.runtime.update.adaptive_clip import adaptive_clip
from stepwell.runtime.update.passes import Launcher, Passes, Progress
from stepwell.runtime.update.sharded import ShardedPasses
from stepwell.runtime.update.tracing import RuleOptions, Wrapping

States = MutableMapping[Tensor, StateDict]


class Batch:
    """Its parameters have one group, one program and one device; under a shaped rule, one shape.

    Args:
        layout: The first parameter's. Unless the rule is shaped, only the shape differs.
        grads: For each parameter, whose state is ready, a tensor with its gradient's strides.
        keys: The key of each parameter's noise.
        replicas: The ranks that make this same update, and can share its work.
    """

    _rule: Rule
    _options: RuleOptions

    def __init__(
        self,
        group: int,
        settings: Settings,
        layout: Layout,
        backend: Backend,
        grads: Mapping[Tensor, Tensor],
        keys: Sequence[int],
        states: States,
        replicas: Topology | None,
    ) -> None:
        self.group, self.layout, self.params = group, layout, list(grads)
        self.device = device = local(self.params[0]).device
        pairs = np.array([keys, list(map(_start, self.params))]).T.astype(np.int32, order="C")
        self._keys = torch.from_numpy(pairs).to(device)

        # Each count is a view of one vector, which a kernel reads and advances. So is any other
        # state of one number.
        self._vectors: dict[str, Tensor] = {}
        for name in ("step", *(name for name, shape in layout.statistics if not shape)):
            self._vectors[name] = vector = torch.stack([states[p][name] for p in self.params])
            for param, view in zip(self.params, vector.unbind(), strict=True):
                states[param][name] = view
        self._names = [*layout.names, "step"]

        columns = [list(grads.values()), *self.tensors([states[param] for param in self.params])]
        launch = backend.prepare(layout.program, columns[: len(layout.program.fields)])
        counts = [max(1, param.numel()) for param in self.params]
        elements = torch.tensor(counts, dtype=widest_float(device), device=device)
        self._launcher = Launcher(layout, backend, launch, elements, {}, replicas)
        self._settings = settings
        self._bind(settings)

    def tensors(self, states: Sequence[StateDict]) -> list[list[Any]]:
        """The weights, and a list for each kind of state. A missing tensor is None."""
        columns: list[list[Any]] = [self.params]
        for name in self._names:
            columns.append(list(map(dict.get, states, repeat(name))))
        if self.layout.shard is not None:
            cut = 1 + len(self.layout.program.state)
            columns[:cut] = [list(map(local, column)) for column in columns[:cut]]
        return columns

    def adopt(self, settings: Settings) -> bool:
        """Take the group's options for this step, and say whether the state still suits them."""
        if settings is self._settings:
            return True
        if settings.variant is not self._settings.variant:
            layout, program = self.layout, self.layout.program
            dtypes = program.weight_dtype, program.grad_dtype
            if layout_for(settings, layout.shape, *dtypes, layout.shard) != layout:
                return False
        elif self._rule is self._settings.rule and _are_rates(self._rule.lr, settings.rule.lr):
            self._settings, self._rule = settings, settings.rule
            self._options = self._options.at_rate(settings.rule.lr)
            return True
        self._bind(settings)
        return True

    def passes(
        self,
        columns: Columns,
        addresses: Tensor,
        sizes: Tensor,
        first: int,
        decision: Tensor,
        progress: Progress,
    ) -> Passes:
        """`columns` has the gradients and then `tensors`. The rest is as in `Arguments`."""
        fields, vectors = len(self.layout.program.fields), self._vectors
        small: dict[str, Any] = {}
        if len(columns) > fields + 1:
            small = dict(zip(self._names[fields - 2 :], columns[fields:], strict=True)) | vectors
        if decision.device != self.device:
            decision = decision.to(self.device, sizes.dtype)
        arguments = Arguments(
            addresses,
            sizes,
            first,
            decision,
            vectors["step"],
            self._keys,
            self._numbers,
            (),
            (),
            True,
        )
        passes = (Passes if self.layout.shard is None else ShardedPasses)(
            self._launcher,
            self._rule,
            self._options,
            self._wrapping,
            arguments,
            columns[:fields],
            small,
            progress,
            self._settings.extras.seed,
            {},
            {},
        )
        return self._clipped(passes) if self._wrapping.adaptive else passes

    def _clipped(self, passes: Passes) -> Passes:
        arguments, shard = passes.arguments, self.layout.shard
        squares = arguments.sizes[arguments.rows, 0].clone()
        norms = (squares if shard is None else shard.add_up(squares)).sqrt()
        multiple, usual = self._settings.extras.adaptive_clip, passes.read(NORM_AVERAGE).to(norms)
        norms *= arguments.decision[Slot.FACTOR]
        factors, usual = adaptive_clip(norms, usual, passes.step, multiple or math.inf)
        passes.write(NORM_AVERAGE, usual)
        return replace(passes, arguments=arguments._replace(inputs=[factors]))

    def _bind(self, settings: Settings) -> None:
        self._rule = settings.rule.for_shape(self.layout.shape)
        self._options = RuleOptions.of(self._rule)
        for tensor in self._options.tensors:
            if tensor.device != self.device:
                raise OptimizerError(
                    f"capturable=True reads a tensor option where the weights are, on "
                    f"{self.device}, but one is on {tensor.device}; move it, or give a float"
                )
        self._wrapping, self._numbers = Wrapping.of(settings.extras)
        self._settings = settings


def _are_rates(old: object, new: object) -> bool:
    """Whether one positive float has replaced another, for which the same trace serves."""
    return type(old) is float and type(new) is float and old > 0 and new > 0


def _start(param: Tensor) -> int:
    """The index in the whole parameter of this rank's first element."""
    if (shard := shard_of(param)) is None:
        return 0
    return sum(at * math.prod(shard.whole[dim + 1 :]) for dim, at in enumerate(shard.offset))
