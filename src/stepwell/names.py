"""Canonical parameter names: the same whether or not a module is wrapped or compiled."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

_WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile` and data-parallel wrappers."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap(inner)


def canonical(name: str) -> str:
    """`name` without the parts that compiling or activation checkpointing a block adds."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def all_names(module: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter once, with its canonical names. Only a tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, param in unwrap(module).named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(canonical(name))
    return names


def named_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each parameter once, under the first of its canonical names."""
    return ((names[0], param) for param, names in all_names(module).items())
