"""Tensors that are other tensors rearranged: sliced, joined, transposed or reshaped.

transformers writes each expert of a fused tensor under a key of its own, for example. Knowing which
elements go where lets stepwell stream such a tensor in either direction, without the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import Assembled, LazyTensor, Part
from stepwell.checkpoint.format.tensors import checked_shape
from stepwell.distributed.regions import Region


@dataclass(frozen=True)
class Piece:
    """The elements `take` of `source` become the elements `put` of the result, in order."""

    source: "Source"
    take: Region
    put: Region


@dataclass(frozen=True)
class Arrangement:
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]


Source = str | Arrangement
"""The name of a tensor, or an arrangement of named tensors."""


def names_in(source: Source) -> set[str]:
    if isinstance(source, str):
        return {source}
    return {name for piece in source.pieces for name in names_in(piece.source)}


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    if isinstance(source, str):
        return names[source]
    pieces = (Piece(renamed(each.source, names), each.take, each.put) for each in source.pieces)
    return Arrangement(source.shape, tuple(pieces))


def arranged(source: Source, tensors: Mapping[str, Tensor]) -> Tensor:
    """From live tensors. A single slice is a view of its tensor; the rest is built on the host."""
    if isinstance(source, str):
        return tensors[source]
    parts = [
        (piece.put, piece.take.within(arranged(piece.source, tensors).detach().reshape(-1)))
        for piece in source.pieces
    ]
    if len(parts) == 1 and parts[0][1].shape == source.shape:
        return parts[0][1]
    flat = torch.empty(prod(source.shape), dtype=parts[0][1].dtype, device="cpu")
    for put, values in parts:
        put.within(flat).copy_(values.reshape(put.shape))
    return flat.view(source.shape)


def arranged_lazily(source: Source, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    if isinstance(source, str):
        return tensors[source]
    parts = [Part(arranged_lazily(p.source, tensors), p.take, p.put) for p in source.pieces]
    if sum(prod(part.put.shape) for part in parts) != prod(source.shape):
        raise ValueError("the pieces do not make up their tensor")
    return Assembled.of(source.shape, parts[0].source.dtype, parts)


def inverse(
    sources: Mapping[str, Source], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Source]:
    """How to get back each named tensor of which `sources` hold every element, in their order.

    `shapes` are those of the named tensors that arrangements take from.
    """
    found: dict[str, Source] = {}
    pieces: dict[str, dict[Region, Piece]] = {}
    for key, source in sources.items():
        if isinstance(source, str):
            found.setdefault(source, key)
            continue
        for piece in source.pieces:
            if isinstance(piece.source, str):
                back = Piece(key, piece.put, piece.take)
                pieces.setdefault(piece.source, {}).setdefault(piece.take, back)
    for name, by_view in pieces.items():
        if name not in found and _tile(list(by_view), prod(shapes[name])):
            found[name] = Arrangement(tuple(shapes[name]), tuple(by_view.values()))
    order = dict.fromkeys(name for source in sources.values() for name in sorted(names_in(source)))
    return {name: found[name] for name in order if name in found}


def to_json(source: Source) -> Any:
    if isinstance(source, str):
        return source
    pieces = [
        [to_json(piece.source), *([v.shape, v.stride, v.offset] for v in (piece.take, piece.put))]
        for piece in source.pieces
    ]
    return {"shape": source.shape, "pieces": pieces}


def from_json(data: Any) -> Source:
    if isinstance(data, str):
        return data
    pieces = (
        Piece(from_json(source), *(Region(tuple(v[0]), tuple(v[1]), v[2]) for v in views))
        for source, *views in data["pieces"]
    )
    return Arrangement(tuple(checked_shape(data["shape"])), tuple(pieces))


def _tile(views: list[Region], size: int) -> bool:
    """Whether the views hold each of `size` elements exactly once."""
    if sum(prod(view.shape) for view in views) != size:
        return False
    if not all(view.lies_in([size]) for view in views):
        return False
    views = sorted(views, key=lambda view: view.offset)
    is_dense = all(view.end - view.offset == prod(view.shape) for view in views)
    if is_dense and all(left.end <= right.offset for left, right in pairwise(views)):
        return True
    seen = torch.zeros(size, dtype=torch.bool, device="cpu")
    for view in views:
        view.within(seen).fill_(True)
    return bool(seen.all())
