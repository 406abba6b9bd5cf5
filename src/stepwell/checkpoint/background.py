"""What a background save needs: a copy of the state in host memory, and a thread to write it.

Most of a run's state is its optimizer's, which nothing writes before the next update. So that is
copied while training goes on, and stepwell's optimizers wait for the copy before they touch it.
"""

import copy
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import as_copyable
from stepwell.checkpoint.format.tensors import Files
from stepwell.distributed.shards import local
from stepwell.errors import CheckpointError
from stepwell.kernels.pinned import ALIGNMENT, Slab
from stepwell.runtime.optimizer import Optimizer
from stepwell.threads import finished, fulfil, is_done, start, uninterrupted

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


class Copy:
    """A copy of some files, in which the optimizers' state is still to be filled in."""

    def __init__(self, files: Files, later: Pairs, lent: Mapping[Optimizer, list[Tensor]]) -> None:
        self.files, self.lenders, self._later = files, list(lent), later
        self._lent = [tensor for tensors in lent.values() for tensor in tensors]
        self._versions = [tensor._version for tensor in self._lent]
        self.done: Future[None] = Future()

    def finish(self) -> None:
        """On a GPU the copies have a stream of their own, so that they run beside the next pass."""
        with ExitStack() as streams, torch.inference_mode():
            for device in {source.device for _, source in self._later if source.is_cuda}:
                streams.callback((stream := torch.cuda.Stream(device)).synchronize)
                streams.enter_context(torch.cuda.stream(stream))
            _copy(self._later)
        # torch counts the writes to a tensor, which catches those through a reference kept earlier.
        if [tensor._version for tensor in self._lent] != self._versions:
            raise CheckpointError(
                "a tensor of the optimizer's state was changed while a background save was copying "
                "it, so that save is not committed; take the tensor from optimizer.state after "
                "save(), which waits for the copy"
            )


class Background:
    """At most one save is under way, wherever an interrupt comes."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._job: Future[None] | None = None
        self._unreported: list[BaseException] = []
        weakref.finalize(self, _report, self._unreported)

    @property
    def has_failed(self) -> bool:
        return bool(self._unreported)

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.is_writing and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.is_writing

    @property
    def is_writing(self) -> bool:
        return self._job is not None and not is_done(self._job)

    def copy(self, files: Files, optimizers: Iterable[object]) -> Copy:
        """Copy all but the state that stepwell's `optimizers` can lend."""
        sources = {
            (name, key): tensor
            for name, content in files.items()
            if not isinstance(content, bytes)
            for key, tensor in content.items()
        }
        buffers = self._buffers_for(sources)
        lent = {each: each.lendable_state() for each in optimizers if isinstance(each, Optimizer)}
        memory = {_memory(local(tensor)) for tensors in lent.values() for tensor in tensors}
        now, later = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
        for slot, tensor in sources.items():
            (later if _memory(tensor) in memory else now).append((buffers[slot], tensor))
        _copy(now)
        for device in {tensor.device for tensor in sources.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        copies = dict(files)
        for name, content in files.items():
            if not isinstance(content, bytes):
                copies[name] = tensors = copy.copy(content)  # which keeps a TensorFile's metadata
                tensors.update({key: buffers[name, key] for key in content})
        return Copy(copies, later, lent)

    def start(self, copied: Copy, write: Callable[[], None]) -> None:
        """Finish the copy in a thread, and then `write` there, even if the copy has failed."""

        def run() -> None:
            fulfil(copied.done, copied.finish)
            try:
                write()
            except BaseException as error:
                self._unreported.append(error)
                raise

        with uninterrupted():
            self._job = start(run)
            for optimizer in copied.lenders:
                optimizer.lend_state(until=copied.done)

    def finish(self) -> None:
        """Wait for the save that is under way, and raise its error."""
        if (job := self._job) is not None:
            finished(job)
            self._job = None
            self._unreported.clear()
            job.result()

    def _buffers_for(
        self, sources: Mapping[tuple[str, str], Tensor]
    ) -> dict[tuple[str, str], Tensor]:
        """They are reused, because fresh memory is several times slower to fill."""
        self._buffers = buffers = {
            slot: buffer
            for slot, buffer in self._buffers.items()
            if (source := sources.get(slot)) is not None
            if buffer.dtype is source.dtype and buffer.is_same_size(source)
        }
        if new := [slot for slot in sources if slot not in buffers]:
            buffers.update(zip(new, allocate([sources[slot] for slot in new]), strict=True))
        return buffers


def _report(errors: list[BaseException]) -> None:
    """For a script that ends without `close`. Nothing can be raised any more."""
    for error in errors:
        print(f"stepwell: the last background save failed: {error}", file=sys.stderr)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@torch.no_grad()
def _copy(pairs: Pairs) -> None:
    for buffer, source in pairs:
        as_copyable(buffer).copy_(as_copyable(source), source.is_cuda)
