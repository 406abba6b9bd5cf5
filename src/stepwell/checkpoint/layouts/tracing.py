"""Finding out what a library's conversion does to a state dict, by running it on meta tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwell.checkpoint.layouts.pieces import Arrangement, Piece, Source, names_in
from stepwell.distributed.regions import Region

Conversion = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

_COPIES = (Tensor.contiguous, Tensor.clone, torch.clone)
_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten)
_EDITS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_JOINS = (torch.cat, torch.concat, torch.stack)


@dataclass(frozen=True)
class Computed:
    """A result that is more than its inputs rearranged, so the library has to work it out."""

    needs: frozenset[str]


def trace(convert: Conversion, stand_ins: Mapping[str, Tensor]) -> dict[str, Source | Computed]:
    """Where each of `convert`'s results comes from. `stand_ins` are contiguous meta tensors."""
    tracer = _Tracer(stand_ins)
    with tracer, torch.no_grad():
        results = convert(dict(stand_ins))
    return {key: tracer.origin(result) for key, result in results.items()}


def compute(
    convert: Conversion,
    stand_ins: Mapping[str, Tensor],
    traced: Mapping[str, Source | Computed],
    read: Callable[[str], Tensor],
) -> dict[str, Tensor]:
    """The values of the computed results. Only the inputs that those need are read."""
    computed = {key: each for key, each in traced.items() if isinstance(each, Computed)}
    if not computed:
        return {}
    needs = sorted({name for each in computed.values() for name in each.needs})
    with torch.no_grad():
        results = convert({**stand_ins, **{name: read(name) for name in needs}})
    return {key: results[key] for key in computed}


class NoCopies(TorchFunctionMode):
    """Makes `clone` and `contiguous` return their argument, so results show where they are from."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in _COPIES else func(*args, **(kwargs or {}))


class _Tracer(TorchFunctionMode):
    """A view shares its base's storage, so only operations that make a new storage need notes."""

    def __init__(self, stand_ins: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._shapes = {name: tuple(tensor.shape) for name, tensor in stand_ins.items()}
        self._dtypes = {tensor.untyped_storage(): tensor.dtype for tensor in stand_ins.values()}
        self._origins: dict[object, Source | Computed] = {
            tensor.untyped_storage(): name for name, tensor in stand_ins.items()
        }

    def origin(self, tensor: Tensor) -> Source | Computed:
        storage = tensor.untyped_storage()
        base = self._origins.get(storage, Computed(frozenset()))
        if isinstance(base, Computed):
            return base
        shape = self._shapes[base] if isinstance(base, str) else base.shape
        is_alike = tensor.dtype == self._dtypes[storage]
        if is_alike and tensor.shape == shape and tensor.is_contiguous():
            return base
        if not is_alike or not tensor.numel():
            return Computed(frozenset(names_in(base)))
        piece = Piece(base, Region.of(tensor), Region.whole(tensor.shape))
        return Arrangement(tuple(tensor.shape), (piece,))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COPIES and self._is_moved(args[0]):
            return args[0]
        is_reshape = func in _RESHAPES and not any(isinstance(a, torch.dtype) for a in args)
        if is_reshape and func is Tensor.view:  # the skipped copy may have made the view possible
            func = Tensor.reshape
        result = func(*args, **kwargs)
        inputs = list(_tensors_in([args, list(kwargs.values())]))
        fresh = [t for t in _tensors_in(result) if t.untyped_storage() not in self._origins]
        name = func.__name__
        if name in _EDITS or (name.endswith("_") and not name.endswith("__")):
            fresh = inputs[:1]
        if not fresh:
            return result
        origin: Source | Computed
        can_move = all(self._is_moved(t) and t.dtype == fresh[0].dtype for t in inputs)
        if can_move and is_reshape:
            piece = self._piece(args[0], Region.whole(args[0].shape))
            origin = Arrangement(tuple(result.shape), (piece,))
        elif can_move and func in _JOINS:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            result = fresh[0] = torch.empty(result.shape, dtype=result.dtype, device="meta")
            places = (
                result.unbind(dim)
                if func is torch.stack
                else result.split([part.shape[dim] for part in inputs], dim)
            )
            pieces = map(self._piece, inputs, map(Region.of, places))
            origin = Arrangement(tuple(result.shape), tuple(pieces))
        else:
            origin = Computed(frozenset(name for each in inputs for name in self._needs(each)))
        for tensor in fresh:
            self._origins[tensor.untyped_storage()] = origin
            self._dtypes[tensor.untyped_storage()] = tensor.dtype
        return result

    def _piece(self, tensor: Tensor, put: Region) -> Piece:
        base = self._origins[tensor.untyped_storage()]
        assert not isinstance(base, Computed)
        return Piece(base, Region.of(tensor), put)

    def _is_moved(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and not isinstance(self.origin(tensor), Computed)

    def _needs(self, tensor: Tensor) -> frozenset[str]:
        origin = self.origin(tensor)
        return origin.needs if isinstance(origin, Computed) else frozenset(names_in(origin))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
