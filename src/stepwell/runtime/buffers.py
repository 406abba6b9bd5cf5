"""A model's float buffers, such as a batch norm's statistics, which a NaN batch would ruin."""

from collections.abc import Collection, Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from stepwell.compat.instances import instances_of
from stepwell.distributed.shards import is_plain, local
from stepwell.names import canonical


class Buffers:
    """Keeps a copy of the float buffers that a state dict has, from the end of the latest step.

    Args:
        modules: Each with its name.
    """

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        modules = list(modules)
        self._norms = [module for _, module in modules if isinstance(module, _NormBase)]
        self._places = {
            canonical(f"{prefix}.{key}".lstrip(".")): (module._buffers, key)
            for prefix, module in modules
            for key in module._buffers
            if key not in module._non_persistent_buffers_set
        }
        self._kept: dict[object, Tensor] = {}
        self.repair()

    @classmethod
    def around(cls, params: Collection[Tensor]) -> Self:
        """For an optimizer that was not told its model: those of its parameters' norm layers."""
        own = set(params)
        norms = [m for m in instances_of(_NormBase) if not own.isdisjoint(m.parameters())]
        return cls((str(index), norm) for index, norm in enumerate(norms))

    def named(self) -> dict[str, Tensor]:
        """This rank's part of each. A module may have assigned a new tensor since the last call."""
        found = ((name, table.get(key)) for name, (table, key) in self._places.items())
        parts = ((name, local(buffer)) for name, buffer in found if buffer is not None)
        return {name: part for name, part in parts if _is_statistic(part)}

    def repair(self) -> None:
        """If any value has stopped being finite, put the copy back; if not, renew the copy.

        All go back together, since the batch that made one infinite has made others huge. With
        no copy to go back to, a norm layer's ruined statistics start afresh.
        """
        if not self._places:
            return
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for part in self.named().values():
            alike.setdefault((part.device, part.dtype), []).append(part.detach())
        earlier, self._kept = self._kept, {}
        keys = [(kind, *map(Tensor.numel, parts)) for kind, parts in alike.items()]
        for norm in () if earlier.keys() >= set(keys) else self._norms:
            if not all(each.isfinite().all() for each in filter(_is_statistic, norm.buffers())):
                norm.reset_running_stats()
        for key, parts in zip(keys, alike.values(), strict=True):
            sizes, now = list(map(Tensor.numel, parts)), torch.cat(list(map(Tensor.ravel, parts)))
            if (kept := earlier.get(key)) is not None:
                is_ruined = (kept.isfinite() & ~now.isfinite()).any()
                if not now.is_cpu or is_ruined:  # to ask a GPU would be to wait for it
                    now = kept.where(is_ruined, now)
                    torch._foreach_copy_(parts, list(map(Tensor.view_as, now.split(sizes), parts)))
            self._kept[key] = now


def _is_statistic(part: Tensor) -> bool:
    """Floats of one byte are quantised weights."""
    is_dense = (
        is_plain(part) and part.layout == torch.strided and not (part.is_meta or is_lazy(part))
    )
    return is_dense and part.is_floating_point() and part.element_size() > 1
