"""What a parameter's state consists of, under one group's options."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stepwell.distributed.rows import by_rows
from stepwell.distributed.shards import Shard, shard_of
from stepwell.kernels.program import Program
from stepwell.kernels.store import SMALL, Moment, Store
from stepwell.precision.fields import keeps_blocks
from stepwell.rule import Rule
from stepwell.runtime.settings import Settings

AVERAGE, NORM_AVERAGE = "ema", "grad_norm_avg"
"""The state that `ema_decay` and `adaptive_clip` add."""

TensorSpecs = Mapping[str, tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]
"""Each tensor's dtype, shape and contiguous strides."""


@dataclass(frozen=True)
class Layout:
    """The state of a parameter of one shape under one program."""

    program: Program
    shape: torch.Size
    statistics: tuple[tuple[str, tuple[int, ...]], ...] = ()
    sketch: "Layout | None" = None
    shard: Shard | None = None
    """For a DTensor, or the rows that `shard_state` gives this rank. The program's state is cut
    alike, and the rest is whole on every rank."""
    offloaded: bool = False
    """Whether the program's state lives on the host. The rest is small, and stays on the device."""

    @property
    def block(self) -> torch.Size:
        """The shape of what this rank holds."""
        return self.shape if self.shard is None else self.shard.shape

    @property
    def names(self) -> list[str]:
        """The names of all its tensors but the count, beginning with `program.state`."""
        return list(self.tensors(self.shape))

    @cached_property
    def moment_names(self) -> list[str]:
        """What the rule itself keeps, with one name for a moment's codes and scales."""
        names = (name for store, _ in self.stores(self.shape) for name in store.by_name)
        return [name for name in names if name not in (AVERAGE, NORM_AVERAGE)]

    def nbytes(self, ranks: int = 1) -> int:
        """On the fullest of `ranks` that share the parameter by rows, its count included."""
        return 4 + sum(self._bytes(ranks).values())

    def host_nbytes(self, ranks: int = 1) -> int:
        """The part of `nbytes` that is offloaded."""
        return sum(map(self._bytes(ranks).__getitem__, self.program.state)) * self.offloaded

    def stores(self, block: torch.Size) -> list[tuple[Store, tuple[int, ...]]]:
        """Each store, and the shape of its moments if the parameter's part here is `block`."""
        dtype = self.program.weights.dtype
        small = [(Store((Moment(name),), dtype), shape) for name, shape in self.statistics]
        sketch = self.sketch.stores(self.sketch.shape) if self.sketch else []
        return [(self.program.store, tuple(block)), *small, *sketch]

    @lru_cache(maxsize=4096)  # noqa: B019 (layouts are cached anyway)
    def tensors(self, block: torch.Size) -> TensorSpecs:
        hidden = self.program.weights.hidden, tuple(block)
        tensors = {}
        for fields, shape in (hidden, *((s.fields, shape) for s, shape in self.stores(block))):
            for name, field in fields.items():
                size = field.shape(shape)
                tensors[name] = field.dtype, size, torch.empty(size, device="meta").stride()
        return tensors

    def _bytes(self, ranks: int) -> dict[str, int]:
        rows = self.shape[0] if self.shape else 1
        share = -(-rows // ranks) / max(1, rows)
        return {
            name: round(dtype.itemsize * prod(size) * (share if name in self.program.state else 1))
            for name, (dtype, size, _) in self.tensors(self.shape).items()
        }


def layout_of(settings: Settings, param: Tensor, replicas: DeviceMesh | None = None) -> Layout:
    shard = shard_for(settings, param, replicas)
    return layout_for(settings, param.shape, param.dtype, param.dtype, shard)


def shard_for(settings: Settings, param: Tensor, replicas: DeviceMesh | None) -> Shard | None:
    """`replicas` divide the rows, unless there are none or that would change the state's bits."""
    if replicas is None or not (param.dim() and param.numel()):
        return shard_of(param)
    rows, wanted = by_rows(replicas, param.shape), settings.extras.state_bits
    return rows if _bits(wanted, param.shape, rows) == _bits(wanted, param.shape, None) else None


def layout_for(
    settings: Settings,
    shape: torch.Size,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    shard: Shard | None,
) -> Layout:
    rule, extras = settings.rule.for_shape(shape), settings.extras
    moments = _moments(rule, _bits(extras.state_bits, shape, shard))
    if extras.ema_decay is not None:
        moments += (Moment(AVERAGE, from_weights=True),)
    master_bits = extras.master_bits if dtype == torch.bfloat16 else 32
    program = Program(dtype, grad_dtype, moments, master_bits, rule.shaped)
    statistics = {**rule.statistics(shape), **({NORM_AVERAGE: ()} if extras.adaptive_clip else {})}
    stand_in = None
    if (sketch := rule.sketch(shape)) is not None:
        (inner, size), wide = sketch, program.weights.dtype
        inner_moments = _moments(inner, _bits(extras.state_bits, size, None))
        stand_in = Layout(Program(wide, wide, inner_moments, shaped=inner.shaped), size)
    shapes = tuple((name, tuple(size)) for name, size in statistics.items())
    return _interned(Layout(program, shape, shapes, stand_in, shard, extras.state_device == "cpu"))


@lru_cache(maxsize=4096)
def _interned(layout: Layout) -> Layout:
    """A model has few distinct layouts, and each works out its tensors once."""
    return layout


def _moments(rule: Rule, bits: int) -> tuple[Moment, ...]:
    return tuple(Moment.of(name, state, bits) for name, state in rule.state().items())


def _bits(wanted: int, shape: torch.Size, shard: Shard | None) -> int:
    if shape.numel() < SMALL:
        return 32
    if wanted <= 8 and shard is not None and not keeps_blocks(shard):
        return 16 if len(shape) > 1 else 32
    return wanted
