"""A rank's pipeline stages as one module."""

from collections.abc import Sequence

from torch import nn


def joined(parts: Sequence[nn.Module]) -> nn.Module:
    """The tensors of all `parts`, under the names that they have in the whole model.

    torchtitan makes each part by deleting the other parts' layers from a copy of that model.
    """
    if len(parts) == 1:
        return parts[0]
    whole, children = nn.Module(), dict[str, list[nn.Module]]()
    for part in parts:
        persistent = part.state_dict().keys()
        for name, param in part.named_parameters(recurse=False):
            whole.register_parameter(name, param)
        for name, buffer in part.named_buffers(recurse=False):
            whole.register_buffer(name, buffer, persistent=name in persistent)
        for name, child in part.named_children():
            children.setdefault(name, []).append(child)
    for name, versions in children.items():
        whole.add_module(name, joined(versions))
    return whole
