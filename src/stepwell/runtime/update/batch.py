"""Parameters that one launch updates, as `stepwell.rule.Batch` describes them to a rule."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import getitem
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from stepwell.compat.devices import has_fast_bf16, table_device, widened, widest_float
from stepwell.distributed.shards import local
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.backends import backend_for
from stepwell.kernels.decision import Slot
from stepwell.kernels.program import Extent, InputKind, Pass, Result
from stepwell.kernels.protocol import Arguments, Columns
from stepwell.kernels.reference import coefficients
from stepwell.kernels.uploads import addresses_of
from stepwell.precision.fields import as_matrix
from stepwell.rule import BroadcastInput, Input, Rule, Update
from stepwell.runtime.guarded import WriteFlag
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.fitting import StateDict
from stepwell.runtime.state.layout import NORM_AVERAGE, Layout, layout_for
from stepwell.runtime.update.adaptive_clip import adaptive_clip
from stepwell.runtime.update.owners import Transform, among_replicas, on_matrices
from stepwell.runtime.update.tracing import (
    NUMBER,
    UNWRAPPED,
    Kind,
    RuleOptions,
    Wrapping,
    gradient_factor,
    traced,
)


class ParamBatch:
    """Its parameters have one group, one program and one device; under a shaped rule, one shape.

    It holds gradients and state only from `begin` to `end`, so they can be freed between steps.

    Args:
        layout: The first parameter's. Unless the rule is shaped, only the shape differs.
        columns: Tensors with the gradients' strides, the weights, and each kind of state.
        scalars: The counts, and any other state of one number, as vectors that kernels advance.
        keys: For each parameter, the key of its noise and the index of this rank's first element.
        replicas: The other ranks that are known to make this same update, and can share its work.
    """

    rule: Rule
    arguments: Arguments
    """This step's, with the wrapping's numbers and inputs, but not yet the rule's."""
    group_state: Mapping[str, Tensor] = {}
    next_group_state: Mapping[str, Tensor] = {}
    monitored = False
    own_rows: Sequence[slice] = ()
    """Under `shard_state`, the rows of each parameter that this rank updates."""
    outputs: Sequence[Tensor] | None = None
    """The update's, once it has been made."""

    _options: RuleOptions
    _columns: Columns
    _small_state: Mapping[str, Tensor | Sequence[Tensor]]

    def __init__(
        self,
        params: Sequence[Tensor],
        group: int,
        settings: Settings,
        layout: Layout,
        columns: Columns,
        scalars: Mapping[str, Tensor],
        keys: Tensor,
        writing: WriteFlag,
        replicas: Topology | None,
    ) -> None:
        self.params, self.group, self.layout, self.writing = params, group, layout, writing
        self.device = device = keys.device
        self._scalars, self._keys, self._replicas = scalars, keys, replicas
        self._names, self._fields = [*layout.names, "step"], len(layout.program.fields)
        self._launch = backend_for(settings.extras.backend, device).prepare(layout.program, columns)
        counts = [max(1, param.numel()) for param in params]
        self._elements = torch.tensor(counts, dtype=widest_float(device), device=device)
        self._passes: dict[Hashable, Pass] = {}
        self._settings: Settings = settings
        self._bind(settings)

    def tensors(self, states: Sequence[StateDict]) -> list[list[Any]]:
        """The weights, and a list for each kind of state. A missing tensor is None."""
        columns: list[Any] = [self.params]
        for name in self._names:
            columns.append(list(map(dict.get, states, repeat(name))))
        if self.layout.shard is not None:
            cut = 1 + len(self.layout.program.state)
            columns[:cut] = [list(map(local, column)) for column in columns[:cut]]
        if self.own_rows:
            columns[0] = list(map(getitem, map(Tensor.detach, self.params), self.own_rows))
        return columns

    def adopt(self, settings: Settings) -> bool:
        """Take the group's options for this step, and say whether the state still suits them."""
        if settings is self._settings:
            return True
        if settings.all_but_rate is not self._settings.all_but_rate:
            layout, program = self.layout, self.layout.program
            dtypes = program.weight_dtype, program.grad_dtype
            if layout_for(settings, layout.shape, *dtypes, layout.shard) != layout:
                return False
        elif self.rule is self._settings.rule and _are_rates(self.rule.lr, settings.rule.lr):
            self._settings, self.rule = settings, settings.rule
            self._options = self._options.at_rate(settings.rule.lr)
            return True
        self._bind(settings)
        return True

    def begin(
        self, columns: Columns, addresses: Tensor, sizes: Tensor, first: int, decision: Tensor
    ) -> None:
        """`columns` has the gradients and then `tensors`. The rest is as in `Arguments`."""
        fields, steps = self._fields, self._scalars["step"]
        self._columns, self._small_state, self.outputs = columns[:fields], self._scalars, None
        if len(columns) > fields + 1:
            statistics = zip(self._names[fields - 2 :], columns[fields:], strict=True)
            self._small_state = {**dict(statistics), **self._scalars}
        if decision.device != sizes.device:
            decision = decision.to(sizes.device)
        self.arguments = Arguments(
            addresses, sizes, first, decision, steps, self._keys, self._numbers, (), (), True
        )
        if self._wrapping.adaptive:
            self._clip_adaptively()

    def end(self) -> None:
        self._columns, self._small_state = (), self._scalars

    @property
    def seed(self) -> int:
        return self._settings.extras.seed

    @property
    def step(self) -> Tensor:
        return self.arguments.steps.to(self._elements.dtype) + 1

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    def update(self, function: Callable[..., Update], /, **inputs: Input) -> None:
        result = Result.MONITORED if self.monitored else Result.STORED
        self.outputs = self._run(result, function, inputs)

    def sum(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        return self._run(Result.TOTAL, function, inputs)[0]

    def mean(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        return self.sum(function, **inputs) / self._elements

    def means(self, function: Callable[..., Tensor], /, **inputs: Input) -> tuple[Tensor, Tensor]:
        along, down = self._margins(function, inputs)
        return along / self.shape[-1], down / self.shape[-2]

    def values(self, function: Callable[..., Tensor], /, **inputs: Input) -> Tensor:
        (values,) = self._run(Result.VALUES, function, inputs)
        return values.view(len(values), *self.layout.block)

    def map_matrices(
        self,
        function: Callable[..., Tensor],
        transform: Transform,
        /,
        *,
        stack_dims: int = 0,
        rough: bool = False,
    ) -> BroadcastInput:
        values = ParamBatch.values(self, function)  # only this rank's blocks
        narrow = rough and values.is_cuda and values.dtype == torch.float32
        dtype, matrices = torch.bfloat16 if narrow else values.dtype, values.flatten(0, stack_dims)
        results = self._shared(partial(on_matrices, transform, dtype), dtype, stack_dims, matrices)
        return BroadcastInput(results.reshape(values.shape))

    def product(self, matrices: Tensor, *, transposed: bool, rough: bool) -> Tensor:
        layout, device = self.layout, self.arguments.steps.device
        dtype = exact = layout.program.weights.dtype
        if rough and exact == torch.float32 and has_fast_bf16(device):
            dtype = torch.bfloat16
        graph = gradient_factor(self.rule, layout.program, self._wrapping)
        factors, limit = coefficients(graph, self.arguments, exact), self.arguments.numbers[0]
        matrices = matrices.to(device, dtype).expand(len(factors), -1, -1)
        size = len(matrices), matrices.shape[1], layout.block[not transposed]
        products = matrices.new_zeros(size, dtype=exact)
        cast = matrices.new_empty(layout.block)  # reused, as fresh memory is slow to touch
        for index, grad in enumerate(self._columns[0]):
            if grad is not None:
                if self._wrapping.clamped:
                    grad = (grad.to(exact) * factors[index]).clamp(-limit, limit)
                grad = grad if grad.dtype == dtype else cast.copy_(grad)
                products[index] = matrices[index] @ (grad.mT if transposed else grad)
        if self._wrapping.clamped:
            return products
        return products.nan_to_num_(0).mul_(factors[..., None])  # huge gradients can overflow it

    def read(self, statistic: str) -> Tensor:
        stored = self._small_state[statistic]
        return stored.clone() if isinstance(stored, Tensor) else torch.stack(list(stored))

    def write(self, statistic: str, value: Tensor) -> None:
        stored, old = self._small_state[statistic], self.read(statistic)
        moving = self.arguments.moving().view(-1, *[1] * (old.dim() - 1))
        new = value.to(old).where(moving, old)
        self.writing.is_set = True
        if isinstance(stored, Tensor):
            stored.copy_(new)
        else:
            torch._foreach_copy_(list(stored), new.unbind())

    def sketch(self, values: Tensor) -> "ParamBatch":
        layout, own = self.layout.sketch, self.arguments
        if layout is None or values.shape[1:] != layout.shape:
            raise TypeError(f"the rule declares no sketch of shape {list(values.shape[1:])}")
        weights = values.to(layout.program.weight_dtype).contiguous().unbind()
        state: list[Any] = [self._small_state[name] for name in layout.program.state]
        pairs = zip(weights, self._columns[0], strict=True)
        grads = [None if grad is None else weight for weight, grad in pairs]
        keys = torch.stack([~own.keys[:, 0], torch.zeros_like(own.keys[:, 1])], dim=1)
        columns, scalars = [weights, weights, *state], {"step": own.steps}
        sketch = ParamBatch(
            weights, self.group, self._settings, layout, columns, scalars, keys, self.writing, None
        )
        sketch.rule, sketch._options = self.rule, self._options
        sketch._wrapping, sketch._numbers = UNWRAPPED
        addresses = addresses_of(grads, values.device)
        sketch.begin([grads, *columns[1:]], addresses, own.sizes[own.rows], 0, own.decision)
        sketch.arguments = sketch.arguments._replace(advance=False)
        sketch._small_state = self._small_state
        sketch.group_state, sketch.next_group_state = self.group_state, self.next_group_state
        return sketch

    def _bind(self, settings: Settings) -> None:
        self.rule = settings.rule.for_shape(self.layout.shape)
        self._options = RuleOptions.of(self.rule)
        for tensor in self._options.tensors:
            if tensor.device != table_device(self.device):
                raise OptimizerError(
                    f"capturable=True reads a tensor option where the weights are, on "
                    f"{self.device}, but one is on {tensor.device}; move it, or give a float"
                )
        self._wrapping, self._numbers = Wrapping.of(settings.extras)
        self._settings = settings

    def _clip_adaptively(self) -> None:
        arguments, shard = self.arguments, self.layout.shard
        squares = arguments.sizes[arguments.rows, 0].clone()
        norms = (squares if shard is None or self.own_rows else shard.add_up(squares)).sqrt()
        multiple, usual = self._settings.extras.adaptive_clip, widened(self.read(NORM_AVERAGE))
        norms *= arguments.decision[Slot.FACTOR]
        factors, usual = adaptive_clip(norms, usual, widened(self.step), multiple or math.inf)
        self.write(NORM_AVERAGE, usual)
        self.arguments = arguments._replace(inputs=[factors])

    def _shared(
        self, work: Transform, dtype: torch.dtype, stack_dims: int, matrices: Tensor
    ) -> Tensor:
        if (ranks := self._replicas) is None:
            return work(matrices)
        return among_replicas(work, ranks.gather, ranks.rank, ranks.size, matrices)

    def _margins(
        self, function: Callable[..., Tensor], inputs: Mapping[str, Input]
    ) -> Sequence[Tensor]:
        """The sums over the last dimension, and over the one before it."""
        if len(self.shape) == 2:  # a kernel's rows are the first dimension
            return self._run(Result.MARGINS, function, inputs)
        values = ParamBatch.values(self, function, **inputs)
        return values.sum(dim=-1), values.sum(dim=-2)

    def _run(
        self, result: Result, function: Callable[..., Any], given: Mapping[str, Input]
    ) -> Sequence[Tensor]:
        if not isinstance(function, MethodType) or not isinstance(rule := function.__self__, Rule):
            raise OptimizerError(f"a pass takes a method of a rule, not {function!r}")
        options = self._options if rule is self.rule else RuleOptions.of(rule)
        own = self.arguments
        broadcasts: list[Tensor] = []
        numbers, inputs = [*own.numbers, *options.numbers], [*own.inputs, *options.tensors]
        kinds: tuple[tuple[str, Kind], ...] = ()
        for name, value in given.items():
            kinds += ((name, self._add_input(name, value, numbers, inputs, broadcasts)),)
        key = function.__func__, options.signature, self._wrapping, result, kinds
        if (traced_pass := self._passes.get(key)) is None:
            program = self.layout.program
            if not program.shaped and (broadcasts or result in (Result.MARGINS, Result.VALUES)):
                raise OptimizerError("only a shaped rule has rows and columns; set shaped = True")
            traced_pass = traced(function.__func__, rule, program, self._wrapping, result, kinds)
            self._passes[key] = traced_pass
        if self.outputs is not None and own.advance:
            raise OptimizerError(f"{type(rule).__name__} made a pass after its update; update last")
        if stores := result.stores:
            self.writing.is_set = True
        arguments = Arguments(*own[:6], numbers, inputs, broadcasts, stores and own.advance)
        return self._launch(traced_pass, self._columns, arguments)

    def _add_input(
        self,
        name: str,
        value: Input,
        numbers: list[float],
        inputs: list[Tensor],
        broadcasts: list[Tensor],
    ) -> Kind:
        """Add an input to the list for its kind. Kernels read it unchecked, so it must fit."""
        count, device = len(self.arguments.steps), self.arguments.steps.device
        if isinstance(value, BroadcastInput):
            extent, matrices = self._as_matrices(value.values)
            dtype = self.layout.program.weights.dtype
            broadcasts.append(matrices.to(device, dtype).contiguous())
            return extent
        if not isinstance(value, Tensor):
            numbers.append(float(value))
            return NUMBER
        if value.shape not in ((), (count,)):
            raise OptimizerError(
                f"the input {name} has shape {list(value.shape)}; give one number, one for each "
                f"of the {count} parameters, or a BroadcastInput"
            )
        inputs.append(value := widened(value).to(table_device(device)).contiguous())
        return InputKind(value.dtype, per_parameter=value.dim() == 1)

    def _as_matrices(self, values: Tensor) -> tuple[Extent, Tensor]:
        count, block = len(self.arguments.steps), self.layout.block
        rows, columns = as_matrix(block)
        if len(self.shape) == 2 and values.shape == (count, rows, 1):
            return Extent.ROW, values
        if len(self.shape) == 2 and values.shape == (count, 1, columns):
            return Extent.COLUMN, values
        return Extent.ELEMENT, values.expand(count, *block).reshape(count, rows, columns)


def _are_rates(old: object, new: object) -> bool:
    """Whether one positive float has replaced another, for which the same trace serves."""
    return type(old) is float and type(new) is float and old > 0 and new > 0
