"""What a background save needs: a copy of the state in host memory, and a thread to write it."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stepwell.checkpoint.format.tensors import Files
from stepwell.kernels.pinned import ALIGNMENT, Slab
from stepwell.threads import Job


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
        self._job: Job[None] | None = None

    @property
    def has_finished(self) -> bool:
        return self._job is not None and self._job.done

    @property
    def is_writing(self) -> bool:
        return self._job is not None and not self._job.done

    def copy(self, files: Files) -> Files:
        """`files` with their tensors copied to the host. The next call overwrites those copies.

        The buffers are reused, because fresh memory is several times slower to fill.
        """
        sources = {
            (name, key, tensor.shape, tensor.dtype): tensor.detach()
            for name, content in files.items()
            if not isinstance(content, bytes)
            for key, tensor in content.items()
        }
        buffers = self._buffers = {s: b for s, b in self._buffers.items() if s in sources}
        new = [slot for slot in sources if slot not in buffers]
        buffers.update(zip(new, allocate([sources[slot] for slot in new]), strict=True))
        for slot, tensor in sources.items():
            buffers[slot].copy_(tensor, tensor.is_cuda)
        for device in {tensor.device for tensor in sources.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        copies = dict(files)
        for name, content in files.items():
            if not isinstance(content, bytes):
                copies[name] = tensors = copy.copy(content)  # which keeps a TensorFile's metadata
                tensors.update({k: buffers[name, k, t.shape, t.dtype] for k, t in content.items()})
        return copies

    def start(self, write: Callable[[], None]) -> None:
        self._job = Job(write)
        self._job.start(outlive_main=True)

    def finish(self) -> None:
        """Wait for the save that is under way, and raise its error."""
        if (job := self._job) is not None:
            job.wait()
            self._job = None
            job.result()
