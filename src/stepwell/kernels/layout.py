"""Walking tensors of any strides, with temporaries of bounded size."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor


def in_memory_order(tensors: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """Views with their dimensions in the order of `like`'s in memory, outermost first."""
    if like.is_contiguous():
        return list(tensors)
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, each of at most `limit` elements."""
    first = tensors[0]
    if first.numel() <= limit:
        yield tensors
    elif (per_slice := first.numel() // len(first)) <= limit:
        yield from zip(*(tensor.split(limit // per_slice) for tensor in tensors), strict=True)
    else:
        for slices in zip(*tensors, strict=True):
            yield from pieces(slices, limit)


def is_walkable(tensors: Sequence[Tensor]) -> bool:
    """Whether each fills one stretch of memory, with its dimensions in the same order."""
    return all(map(Tensor.is_contiguous, in_memory_order(tensors, like=tensors[0])))


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two of these tensors share memory, if they are walkable."""
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t.numel())
    return any(end > start for (_, end), (start, _) in pairwise(spans))
