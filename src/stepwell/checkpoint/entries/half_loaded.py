"""The objects that a resume began to load and did not finish. No `Checkpoints` may save them."""

import weakref
from collections.abc import Callable, Iterable, Mapping

from stepwell.errors import CheckpointError, listing

_MARKED: dict[int, Callable[[], object]] = {}
"""By id, a reference to each object: a weak one, if its class allows that."""


def mark(targets: Iterable[object]) -> None:
    for target in targets:
        try:
            _MARKED[id(target)] = weakref.ref(target)
        except TypeError:
            _MARKED[id(target)] = _strong(target)


def unmark(targets: Iterable[object]) -> None:
    for target in targets:
        _MARKED.pop(id(target), None)


def among(state: Mapping[str, object]) -> list[str]:
    return [
        name for name, each in state.items() if id(each) in _MARKED and _MARKED[id(each)]() is each
    ]


def check(state: Mapping[str, object]) -> None:
    if names := among(state):
        raise CheckpointError(
            f"cannot save {listing(map(repr, names))}, which a failed resume left half loaded; "
            "resume() again, or build the state afresh"
        )


def _strong(target: object) -> Callable[[], object]:
    return lambda: target
