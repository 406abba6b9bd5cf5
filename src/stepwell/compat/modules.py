"""What torch keeps private about modules, their loading hooks and their tensor subclasses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_PLAIN_LOADERS = (nn.Module._load_from_state_dict, _NormBase._load_from_state_dict)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a wrapper subclass is made of, by attribute. A plain tensor has none."""
    if not is_traceable_wrapper_subclass(tensor):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether `module` has code that may take other keys or shapes than its state dict shows."""
    hooks = (vars(each).get("hook", each) for each in module._load_state_dict_pre_hooks.values())
    # FSDP2 and activation checkpointing have hooks that change nothing about what fits.
    if any(not str(hook.__module__).startswith("torch.distributed.") for hook in hooks):
        return True
    return type(module)._load_from_state_dict not in _PLAIN_LOADERS


@contextmanager
def original_classes(module: nn.Module) -> Iterator[None]:
    """Undo for a while what `fully_shard` does to each class: `FSDPLlama` is `Llama` again."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = [(m, type(m)) for m in module.modules() if fsdp and isinstance(m, fsdp.FSDPModule)]
    try:
        for each, kind in sharded:
            each.__class__ = kind.__bases__[-1]
        yield
    finally:
        for each, kind in sharded:
            each.__class__ = kind
