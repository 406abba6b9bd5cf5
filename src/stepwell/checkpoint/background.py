"""What a background save needs: a copy of the state in host memory, and a thread to write it.

Most of a run's state is its optimizer's, which nothing writes before the next update. So that is
copied while training goes on, and stepwell's optimizers wait for the copy before they touch it.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import as_copyable
from stepwell.checkpoint.format.tensors import Files
from stepwell.distributed.shards import local
from stepwell.errors import CheckpointError
from stepwell.kernels.pinned import ALIGNMENT, Slab
from stepwell.runtime.optimizer import Optimizer
from stepwell.threads import finished, is_done, start, uninterrupted

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Buffers, each with its source."""


def allocate(sources: Sequence[Tensor]) -> list[Tensor]:
    """A host buffer for each of `sources`. Those for CUDA tensors are pinned, in one slab."""
    with Slab(sum(each.nbytes + ALIGNMENT for each in sources)) as slab:
        return [
            slab.zeros(each.shape, each.dtype, user=each.device)
            if each.is_cuda
            else torch.empty(each.shape, dtype=each.dtype, device="cpu")
            for each in sources
        ]


class Background:
    """At most one save is under way, wherever an interrupt comes."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._copying: Future[None] | None = None
        self._writing: Future[None] | None = None

    @property
    def has_finished(self) -> bool:
        return self._writing is not None and is_done(self._writing)

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not is_done(self._writing)

    def copy(self, files: Files, optimizers: Iterable[object]) -> tuple[Files, Future[None]]:
        """`files` with buffers for their tensors, and the future at which those are all filled.

        The next call reuses the buffers, because fresh memory is several times slower to fill.
        """
        sources = {
            (name, key, tensor.shape, tensor.dtype): tensor
            for name, content in files.items()
            if not isinstance(content, bytes)
            for key, tensor in content.items()
        }
        buffers = self._buffers
        if buffers.keys() != sources.keys():
            buffers = self._buffers = {s: b for s, b in buffers.items() if s in sources}
            new = [slot for slot in sources if slot not in buffers]
            buffers.update(zip(new, allocate([sources[slot] for slot in new]), strict=True))
        ours = [each for each in optimizers if isinstance(each, Optimizer)]
        lent = [tensor for each in ours for tensor in each.lendable_state()]
        memory = {local(tensor).untyped_storage().data_ptr() for tensor in lent}
        now, later = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
        for slot, tensor in sources.items():
            is_lent = tensor.untyped_storage().data_ptr() in memory
            (later if is_lent else now).append((buffers[slot], tensor))
        _copy(now)
        for device in {tensor.device for tensor in sources.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        copies, slots = dict(files), iter(sources)
        for name, content in files.items():
            if not isinstance(content, bytes):
                copies[name] = tensors = copy.copy(content)  # which keeps a TensorFile's metadata
                tensors.update({key: buffers[next(slots)] for key in content})
        with uninterrupted():
            self._copying = start(partial(_copy_lent, later, lent, _versions(lent)))
            for each in ours:
                each.lend_state(until=self._copying)
        return copies, self._copying

    def write(self, work: Callable[[], None]) -> None:
        with uninterrupted():
            self._writing = start(work)

    def finish(self) -> None:
        """Wait for the save that is under way, and raise its error."""
        if self._copying is not None:
            finished(self._copying)
        if (writing := self._writing) is not None:
            finished(writing)
            self._copying = self._writing = None
            writing.result()


@torch.no_grad()
def _copy(pairs: Pairs) -> None:
    for buffer, source in pairs:
        as_copyable(buffer).copy_(as_copyable(source), source.is_cuda)


def _copy_lent(pairs: Pairs, lent: Sequence[Tensor], versions: list[int]) -> None:
    """On a GPU the copies have a stream of their own, so that they run beside the next pass."""
    with ExitStack() as streams, torch.inference_mode():
        for device in {source.device for _, source in pairs if source.is_cuda}:
            streams.callback((stream := torch.cuda.Stream(device)).synchronize)
            streams.enter_context(torch.cuda.stream(stream))
        _copy(pairs)
    if _versions(lent) != versions:
        raise CheckpointError(
            "a tensor of the optimizer's state was changed while a background save was copying "
            "it, so that save is not committed; take the tensor from optimizer.state after "
            "save(), which waits for the copy"
        )


def _versions(tensors: Iterable[Tensor]) -> list[int]:
    """torch counts the writes to a tensor. This catches those through a reference kept earlier."""
    return [tensor._version for tensor in tensors]
