"""Tensors that are other tensors rearranged: sliced, joined, transposed or reshaped.

transformers writes each expert of a fused tensor under a key of its own, for example. Knowing which
elements go where lets stepwell stream such a tensor in either direction, without the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import LazyTensor

_BLOCK = 2**20


@dataclass(frozen=True)
class View:
    """Some elements of a contiguous tensor, as `as_strided` takes them."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def end(self) -> int:
        """One past the position of the last element."""
        steps = zip(self.shape, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def has_separate_rows(self) -> bool:
        """Whether each slice of the first dimension ends before the next begins."""
        return bool(self.shape) and self.rows(0, 1).end - self.offset <= self.stride[0]

    def rows(self, start: int, stop: int) -> "View":
        shape = stop - start, *self.shape[1:]
        return View(shape, self.stride, self.offset + start * self.stride[0])

    def within(self, flat: Tensor, first: int = 0) -> Tensor:
        """The elements, where the vector `flat` holds the tensor from position `first` on."""
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset - first)


@dataclass(frozen=True)
class Piece:
    """The elements `take` of `source` become the elements `put` of the result, in order."""

    source: "Source"
    take: View
    put: View

    @property
    def is_divisible(self) -> bool:
        take, put = self.take, self.put
        return take.has_separate_rows and put.has_separate_rows and take.shape[0] == put.shape[0]

    def clipped(self, first: int, end: int) -> "Piece":
        """As little of the piece as still fills the result's positions `first` to `end`."""
        if not self.is_divisible:
            return self
        put = self.put
        start = min(put.shape[0] - 1, max(0, (first - put.offset) // put.stride[0]))
        stop = min(put.shape[0], -((put.offset - end) // put.stride[0]))
        return Piece(self.source, self.take.rows(start, stop), put.rows(start, stop))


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
    parts = [(piece, arranged_lazily(piece.source, tensors)) for piece in source.pieces]
    return _Assembled(torch.Size(source.shape), parts[0][1].dtype, parts)


def inverse(
    sources: Mapping[str, Source], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Source]:
    """How to get back each named tensor of which `sources` hold every element, in their order.

    `shapes` are those of the named tensors that arrangements take from.
    """
    found: dict[str, Source] = {}
    pieces: dict[str, dict[View, Piece]] = {}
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
        Piece(from_json(source), *(View(tuple(v[0]), tuple(v[1]), v[2]) for v in views))
        for source, *views in data["pieces"]
    )
    return Arrangement(tuple(data["shape"]), tuple(pieces))


def _tile(views: list[View], size: int) -> bool:
    """Whether the views hold each of `size` elements exactly once."""
    if sum(prod(view.shape) for view in views) != size:
        return False
    views = sorted(views, key=lambda view: view.offset)
    is_dense = all(view.end - view.offset == prod(view.shape) for view in views)
    if is_dense and all(left.end <= right.offset for left, right in pairwise(views)):
        return True
    seen = torch.zeros(size, dtype=torch.bool, device="cpu")
    for view in views:
        view.within(seen).fill_(True)
    return bool(seen.all())


@dataclass(frozen=True, eq=False)
class _Assembled(LazyTensor):
    parts: Sequence[tuple[Piece, LazyTensor]]

    def rows(self, start: int, stop: int) -> Tensor:
        first, end = start * self._width, stop * self._width
        parts = [
            (piece.clipped(first, end), source)
            for piece, source in self.parts
            if piece.put.offset < end and first < piece.put.end and first < end
        ]
        low = min([first, *(piece.put.offset for piece, _ in parts)])
        high = max([end, *(piece.put.end for piece, _ in parts)])
        flat = torch.empty(high - low, dtype=self.dtype, device="cpu")
        for piece, source in parts:
            width = prod(source.shape[1:])
            top = piece.take.offset // width
            values = source.rows(top, -(-piece.take.end // width)).reshape(-1)
            taken = piece.take.within(values, top * width)
            piece.put.within(flat, low).copy_(taken.reshape(piece.put.shape))
        return flat[first - low : end - low].view(stop - start, *self.shape[1:])

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """A piece that cannot be read in parts, such as a transpose, sets the size of a block."""
        stop = self._height if stop is None else stop
        step = max(1, -(-self._grain // max(1, self._width)))
        return (self.rows(top, min(top + step, stop)) for top in range(start, stop, step))

    @property
    def _grain(self) -> int:
        spans = (p.put.end - p.put.offset for p, _ in self.parts if not p.is_divisible)
        nested = (each._grain for _, each in self.parts if isinstance(each, _Assembled))
        return max([_BLOCK, *spans, *nested])
