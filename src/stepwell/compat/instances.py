"""Finding the objects around an optimizer, which has a link to nothing but its parameters."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """Every live instance of a class that is written in Python. It takes tens of milliseconds."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
