"""Host memory for a background save's copy of the state, kept from one save to the next."""

import torch
from torch import Tensor

from stepwell.checkpoint.format.tensors import Files


class Buffers:
    def __init__(self) -> None:
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    @torch.no_grad()
    def copy(self, files: Files) -> Files:
        """It lasts until the next call. Fresh memory would be several times slower to fill."""
        earlier, self._buffers = self._buffers, {}
        copied: Files = {}
        devices = set()
        for name, content in files.items():
            if isinstance(content, bytes):
                copied[name] = content
                continue
            copies = copied[name] = {}
            for key, tensor in content.items():
                slot = name, key, tensor.shape, tensor.dtype
                if (buffer := earlier.pop(slot, None)) is None:
                    buffer = torch.empty(
                        tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
                    )
                copies[key] = self._buffers[slot] = buffer.copy_(tensor, tensor.is_cuda)
                devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        return copied
