"""An optimizer's parameter groups: what they hold, and what to call each parameter."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.errors import OptimizerError

Group = dict[str, Any]

_PARAMS = itemgetter("params")


def parameters_in(groups: Iterable[Group]) -> list[Tensor]:
    return list(chain.from_iterable(map(_PARAMS, groups)))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return parameters_in(optimizer.param_groups)


def descriptions(groups: Sequence[Group]) -> dict[Tensor, str]:
    """Each parameter's name if its group has names, and otherwise its place."""
    found: dict[Tensor, str] = {}
    for at, group in enumerate(groups):
        names = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            shape = "unknown" if is_lazy(param) else list(param.shape)
            place = f"parameter {index} of group {at} (shape {shape})"
            found.setdefault(param, str(names[index]) if index < len(names) else place)
    return found


def describe(groups: Sequence[Group], param: Tensor) -> str:
    return descriptions(groups).get(param) or f"a parameter of shape {list(param.shape)}"


def require(groups: Sequence[Group], param: Tensor, problem: str | None) -> None:
    """Raise if there is a `problem`, which is the end of a sentence about `param`."""
    if problem is not None:
        raise OptimizerError(f"{describe(groups, param)} {problem}")


class Places:
    """Finds a parameter's group at once, and notices when the groups have been edited."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}

    def group_of(self, groups: Sequence[Group], param: Tensor) -> int:
        at, index = self._known.get(id(param), (len(groups), 0))
        found = groups[at]["params"][index : index + 1] if at < len(groups) else []
        if not found or found[0] is not param:
            numbered = ((at, enumerate(group["params"])) for at, group in enumerate(groups))
            self._known = {id(p): (at, index) for at, params in numbered for index, p in params}
            if id(param) not in self._known:
                raise OptimizerError("this tensor is not one of the optimizer's parameters")
        return self._known[id(param)][0]
