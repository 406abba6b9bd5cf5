"""A tensor that has gained rows since it was saved, and the optimizer's state for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import Assembled, Computed, LazyTensor, Part
from stepwell.compat import zero
from stepwell.distributed.shards import by_own_shape, shape_of, whole
from stepwell.precision.fields import BLOCK, Field
from stepwell.runtime.groups import Group
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.layout import layout_for

Shape = tuple[int, ...]

_FROM_WEIGHTS = frozenset({"master", "master_copy", "z", "p0", "ax"})
"""State that begins as a copy of the weight: ours, and that of schedulefree, Prodigy and ASGD."""


def has_grown(earlier: torch.Size, now: torch.Size) -> bool:
    return len(earlier) == len(now) > 0 and earlier[0] < now[0] and earlier[1:] == now[1:]


def grown(saved: LazyTensor, live: Tensor) -> LazyTensor:
    """The saved rows, then the rest of `live` as it is now. If that is sharded, all ranks call."""
    saved = saved.to(torch.promote_types(saved.dtype, live.dtype))
    with zero.gathered(live, is_modified=False):
        rest = whole(by_own_shape(live).detach())[saved.shape[0] :]
        rest = rest.to("cpu", saved.dtype, copy=True)
    shape, origin = shape_of(live), [0] * len(saved.shape)
    parts = [
        Part.block(saved, shape, origin),
        Part.block(Computed.of(rest), shape, [saved.shape[0], *origin[1:]]),
    ]
    return Assembled.of(shape, saved.dtype, parts)


def grown_state(
    state: Mapping[str, Any],
    earlier: torch.Size,
    param: Tensor,
    optimizer: torch.optim.Optimizer,
    group: Group,
) -> dict[str, Any] | None:
    """The new rows begin as a new parameter's would. None if the state does not go by rows."""
    now, from_weights, own = shape_of(param), set(_FROM_WEIGHTS), {}
    shapes = _field_shapes(earlier, now)
    if isinstance(optimizer, Optimizer):
        settings = Settings.of(optimizer.rule, group)
        then, layout = (
            layout_for(settings, s, param.dtype, param.dtype, None) for s in (earlier, now)
        )
        from_weights |= {each.name for each in layout.program.moments if each.from_weights}
        before = {name: size for store, size in then.stores(earlier) for name in store.by_name}
        after = {name: size for store, size in layout.stores(now) for name in store.by_name}
        if after.keys() - before.keys():
            return None
        own = {name: _field_shapes(before[name], size) for name, size in after.items()}
    else:  # Adafactor's factors
        shapes = {(1, *earlier[1:]): (1, *now[1:]), (*earlier[:-1], 1): (*now[:-1], 1)}
        shapes[tuple(earlier)] = tuple(now)
    result = dict(state)
    for key, value in state.items():
        if isinstance(value, Mapping | list | tuple):
            return None
        if not isinstance(value, LazyTensor) or not value.shape:
            continue
        shape = own.get(key.removesuffix("_scale"), shapes).get(tuple(value.shape))
        if (
            shape is None
            or len(shape) != len(value.shape)
            or any(map(int.__lt__, shape, value.shape))
        ):
            return None
        if key in from_weights:
            result[key] = grown(value, param)
        else:
            part = Part.block(value, shape, [0] * len(shape))
            result[key] = Assembled.of(shape, value.dtype, [part])
    return result


def _field_shapes(earlier: Sequence[int], now: Sequence[int]) -> dict[Shape, Shape]:
    """What each of a moment's tensors grows to, at whichever precision it was saved."""
    packings = [Field(torch.uint8, per) for per in (BLOCK, 2, 1)]
    return {each.shape(earlier): each.shape(now) for each in packings}
