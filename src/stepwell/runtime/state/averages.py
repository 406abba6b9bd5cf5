"""A parameter's average: the EMA of its master, or what its rule gives to evaluate with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepwell.compat.unsharded import drop_unsharded_copies
from stepwell.distributed.rows import gather_rows
from stepwell.distributed.shards import Shard, block_of, is_dtensor, local
from stepwell.rule import Rule
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.fitting import master_of, unpacked
from stepwell.runtime.state.layout import AVERAGE, Layout


def has_average(settings: Settings) -> bool:
    return settings.extras.ema_decay is not None or type(settings.rule).average is not Rule.average


def average_of(
    settings: Settings, layout: Layout, state: Mapping[str, Any], part: Tensor
) -> Tensor:
    """A copy of this rank's part. Before the parameter's first update, that is its master."""
    if settings.extras.ema_decay is not None and AVERAGE in state:
        average: Tensor = local(state[AVERAGE])
        return average.to(part.device, layout.program.weights.dtype, copy=True)
    master = master_of(layout, state, part)
    if not state:
        return master
    element = _Unpacked(master, state["step"], unpacked(layout, state, part.device))
    result = settings.rule.for_shape(layout.shape).average(element)
    return master if result is None else result


@contextmanager
def weights_kept(params: list[Tensor]) -> Iterator[None]:
    """Whatever the block writes to `params`, they get their bits back. The copy is on the host."""
    drop_unsharded_copies(params)
    kept = [local(param).detach().to("cpu", copy=True) for param in params]
    try:
        yield
    finally:
        drop_unsharded_copies(params)
        for param, weight in zip(params, kept, strict=True):
            overwrite(param, weight)


@torch.no_grad()
def overwrite(param: Tensor, part: Tensor, shard: Shard | None = None) -> None:
    """`part` is this rank's `shard`. Under `shard_state`, the other ranks' rows are gathered."""
    block_of(param, shard).copy_(part)
    if shard is not None and not is_dtensor(param):
        gather_rows([param], shard.mesh)
    torch.autograd.graph.increment_version(param)


@dataclass(frozen=True)
class _Unpacked:
    weight: Tensor
    step: Tensor
    _moments: Mapping[str, Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def grad(self) -> NoReturn:
        raise TypeError("Rule.average has no gradient to read; use the weight and the state")

    def __getitem__(self, state: str, /) -> Tensor:
        return self._moments[state]
