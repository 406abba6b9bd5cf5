"""Canonical parameter names: the same whether or not a module is wrapped or compiled."""

import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from stepwell.compat import fsdp1

_WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", fsdp1.WRAPPED_MODULE})


class Modules(nn.ModuleDict):
    """Several modules that one Stepper trains. Each has its own wrappers, which names leave out."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)  # add_module refuses names such as "train" and "values"


def is_deepspeed(module: nn.Module) -> bool:
    """Until something has imported DeepSpeed, which is slow, there are no engines."""
    engines = sys.modules.get("deepspeed.runtime.engine")
    return engines is not None and isinstance(module, engines.DeepSpeedEngine)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, DDP, FSDP1, DeepSpeed and Fabric wrappers."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrap(module.module)
    if isinstance(module, Modules):
        bare = {name: unwrap(each) for name, each in module.items()}
        return module if bare == dict(module.items()) else Modules(bare)
    children = dict(module.named_children())
    if fsdp1.is_wrapper(module):
        return unwrap(children[fsdp1.WRAPPED_MODULE])
    if type(module).__name__ == "_FabricModule":
        return unwrap(children["_forward_module"])
    inner = children.get("module" if is_deepspeed(module) else "_orig_mod")
    return module if inner is None else unwrap(inner)


@lru_cache(maxsize=2**16)
def canonical(name: str) -> str:
    """`name` without the parts that compiling, FSDP1 or activation checkpointing adds."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def reshard(module: nn.Module) -> None:
    """After a forward pass FSDP2 leaves whole copies in place of the parameters that it trains."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for each in module.modules():
            if isinstance(each, fsdp.FSDPModule):
                each.reshard()


def all_names(module: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter once, with its canonical names. Only a tied one has several.

    Under FSDP1 these are the flattened views, with or without use_orig_params.
    """
    reshard(module)
    names: dict[Tensor, list[str]] = {}
    with fsdp1.unflattened(module):
        for name, param in unwrap(module).named_parameters(remove_duplicate=False):
            names.setdefault(param, []).append(canonical(name))
    return names


def named_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each parameter once, under the first of its canonical names."""
    return ((names[0], param) for param, names in all_names(module).items())


def names_of(module: nn.Module) -> dict[Tensor, str]:
    """Each parameter's first canonical name."""
    return {param: names[0] for param, names in all_names(module).items()}
