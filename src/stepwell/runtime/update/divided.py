"""What `shard_state` adds to a plan: this rank's part of each pass, and the exchanges after them.

A rank updates its rows of every parameter, but measures some of the gradients whole. So each sum
is the very one that a single rank would take, and the clip changes no bit.
"""

from array import array
from collections.abc import Sequence
from itertools import compress

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stepwell.distributed.rows import gather_rows
from stepwell.distributed.shards import add_up
from stepwell.kernels.protocol import Measure
from stepwell.kernels.uploads import AddressTable
from stepwell.runtime.update.batch import ParamBatch

Gradients = tuple[Tensor | None, ...]


class DividedWork:
    """For the parameters of `batches`, in their order."""

    def __init__(self, mesh: DeviceMesh, batches: Sequence[ParamBatch]) -> None:
        self._mesh = mesh
        self._params = [param for batch in batches for param in batch.params]
        self._rows: list[slice | None] = []
        for batch in batches:
            self._rows += batch.own_rows if batch.own_rows else [None] * len(batch.params)
        self._is_measured = [owner == mesh.get_local_rank() for owner in self._owners()]
        self._tables: dict[int, AddressTable] = {}
        self._grads: Gradients = ()
        self._addresses = array("q")

    def begin(self, grads: Gradients, addresses: "array[int]") -> tuple[Gradients, "array[int]"]:
        """Take the whole gradients, and give this rank's rows of them."""
        own = self._is_measured
        self._grads = tuple(g if is_own else None for g, is_own in zip(grads, own, strict=True))
        self._addresses = array("q", map(int.__mul__, addresses, own))
        parts, places = list(grads), addresses[:]
        for index, (grad, rows) in enumerate(zip(grads, self._rows, strict=True)):
            if grad is not None and rows is not None:
                parts[index] = part = grad.detach()[rows]
                places[index] = part.data_ptr() or addresses[index]  # 0 would mean no gradient
        return tuple(parts), places

    def measure(self, measure: Measure, rows: slice) -> Tensor:
        """The sizes of these gradients. Each is added only to zeros, and so keeps its bits."""
        device = self._params[rows.start].device
        if rows.start not in self._tables:
            self._tables[rows.start] = AddressTable(rows.stop - rows.start, device)
        sizes = measure(self._grads[rows], self._tables[rows.start].holding(self._addresses[rows]))
        return add_up(sizes, [self._mesh.get_group()], device)

    def gather(self, addresses: "array[int]") -> None:
        """After the update: every rank gets the new weights, of those that had a gradient."""
        stepped = compress(zip(self._params, self._rows, strict=True), addresses)
        gather_rows([param for param, rows in stepped if rows is not None], self._mesh)

    def end(self) -> None:
        self._grads = ()

    def _owners(self) -> list[int]:
        """The rank that measures each gradient. The largest go first, each to the idlest rank."""
        sizes = [param.numel() for param in self._params]
        loads, owners = [0] * self._mesh.size(), [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            owners[index] = owner = loads.index(min(loads))
            loads[owner] += sizes[index]
        return owners
