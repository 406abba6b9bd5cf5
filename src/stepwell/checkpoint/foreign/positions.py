"""Naming the parameters of an optimizer's state dict that has only their positions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.errors import CheckpointError
from stepwell.names import canonical, names_of
from stepwell.recipe.roles import not_decayed


def state_by_name(
    saved: Mapping[str, Any],
    model: nn.Module,
    own_groups: Sequence[Sequence[Tensor]],
    *,
    by_trainer: bool,
) -> dict[str, Any]:
    """The saved state of each parameter, under its name in `model`.

    A state dict that has only positions is matched by trying the usual ways to group parameters.
    That raises unless exactly one assignment fits the saved shapes. `by_trainer` says that
    transformers' Trainer wrote it, and then the first grouping that fits is taken.
    """
    groups, state = saved["param_groups"], saved["state"]
    if all(isinstance(key, str) for key in state):
        return {canonical(key): value for key, value in state.items()}
    keys = [key for group in groups for key in group["params"]]
    if all("param_names" in group for group in groups):
        given = [canonical(name) for group in groups for name in group["param_names"]]
        return {name: state[key] for key, name in zip(keys, given, strict=True) if key in state}

    names = names_of(model)
    sizes, fitting = [len(group["params"]) for group in groups if group["params"]], []
    for grouping in _groupings(model, names, own_groups):
        order = [param for group in grouping for param in group]
        if [len(group) for group in grouping if group] == sizes and all(
            _fits(state.get(key, {}), param) for key, param in zip(keys, order, strict=True)
        ):
            fitting.append(
                {names[p]: key for key, p in zip(keys, order, strict=True) if key in state}
            )
            if by_trainer:  # the Trainer's own grouping is tried first
                break
    if not fitting or any(each != fitting[0] for each in fitting):
        raise CheckpointError(
            f"its optimizer lists parameters by position, in groups of {sizes}, which cannot be "
            "matched to this model's for certain; build the optimizer with the same groups, or "
            "start a new run from these weights with weights_only=True"
        )
    return {name: state[key] for name, key in fitting[0].items()}


def _groupings(
    model: nn.Module, names: Mapping[Tensor, str], own_groups: Sequence[Sequence[Tensor]]
) -> Iterator[Sequence[Sequence[Tensor]]]:
    trained = [param for param in names if param.requires_grad]
    by_name = (
        {param for param, name in names.items() if any(word in name for word in words)}
        for words in (("bias", "LayerNorm.weight"), ("bias", "norm"))
    )
    for params in (trained, list(names)):
        for exempt in (
            not_decayed(model, "biases_and_norms"),
            not_decayed(model, "vectors"),
            *by_name,
        ):
            split = [p for p in params if p not in exempt], [p for p in params if p in exempt]
            yield split
            yield split[::-1]
        yield [params]
    if all(param in names for group in own_groups for param in group):
        yield own_groups


def _fits(state: Mapping[str, Any], param: Tensor) -> bool:
    moment = state.get("exp_avg", state.get("exp_avg_sq"))
    return not isinstance(moment, LazyTensor) or moment.shape == param.shape
