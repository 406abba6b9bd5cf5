"""Other libraries' optimizer state, as the optimizer of this run takes it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint.format.lazy import Computed, LazyTensor
from stepwell.checkpoint.format.pickles import Record
from stepwell.checkpoint.format.values import loaded_subclass, read_all
from stepwell.checkpoint.saved import HIDDEN
from stepwell.errors import CheckpointError, listing
from stepwell.optim.copies import MasterCopies
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.state.layout import AVERAGE, NORM_AVERAGE

State = Mapping[str, Any]

BNB = "__bnb_optimizer_quant_state__"
"""bitsandbytes' state dicts have a parameter's tensors under this key, or else at the top."""
BNB_BLOCK = 256
_NO_MOMENTS = {"step", "RMS", "y", AVERAGE, NORM_AVERAGE, *HIDDEN}
_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "maximize", "initial_lr"}
_SWITCHES |= {"decoupled_weight_decay"}


def for_optimizer(
    states: Mapping[Tensor, State], group: State, optimizer: torch.optim.Optimizer
) -> dict[Tensor, State]:
    """`group` is one of the saved groups. This raises if they are another rule's."""
    inner = optimizer.inner if isinstance(optimizer, MasterCopies) else optimizer
    is_bnb = type(inner).__module__.startswith("bitsandbytes.")
    states = {p: _with_subclasses(each) if is_bnb else _named(each) for p, each in states.items()}
    found = {key.removesuffix("_scale") for each in states.values() for key in each} - _NO_MOMENTS
    if isinstance(inner, Optimizer):
        params = states or [p for own in inner.param_groups for p in own["params"]]
        fits = found == {name for param in params for name in inner.moment_names(param)}
    elif isinstance(inner, torch.optim.Adam):
        fits = {"exp_avg", "exp_avg_sq"} <= found <= {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
    else:
        fits = inner.defaults.keys() - _SWITCHES <= group.keys()
        fits &= not is_bnb or bool(found & {BNB, "state1"})
    if not fits:
        raise CheckpointError(
            f"its optimizer kept {listing(sorted(found)) or 'no moments'}, which is not what "
            f"{type(inner).__name__} keeps; use the same optimizer, or start a new run from these "
            "weights with weights_only=True"
        )
    return dict(states)


def progress_in(group: State, optimizer: torch.optim.Optimizer) -> set[str]:
    """The keys of a saved group that the run changes as it goes."""
    if isinstance(optimizer, Optimizer):
        return group.keys() & {"lr", "initial_lr", "train_mode", *optimizer.group_state_names()}
    if isinstance(optimizer, torch.optim.Adam):
        return group.keys() & {"lr", "initial_lr"}
    return group.keys() & {"initial_lr", *optimizer.defaults} - (_SWITCHES - {"initial_lr"})


def _named(state: State) -> State:
    """bitsandbytes' moments, unpacked, under torch's names. Any others stay as they are."""
    own = {**state, **state.get(BNB, {})}
    if "state1" not in own:
        return _with_subclasses(state)
    moments = {
        name: _unpacked(own[f"state{k}"], own.get(f"qmap{k}"), own.get(f"absmax{k}"))
        for k, name in ((1, "exp_avg"), (2, "exp_avg_sq"))
        if f"state{k}" in own
    }
    first, second = moments["exp_avg"], moments.get("exp_avg_sq")
    if second is not None and first.shape != second.shape:  # AdEMAMix stacks its two
        for index, name in enumerate(("exp_avg", "exp_avg_slow")):
            moments[name] = Computed.once(second.shape, first.dtype, partial(_part, first, index))
    return {"step": own["step"], **moments}


def _unpacked(codes: LazyTensor, table: LazyTensor | None, scales: LazyTensor | None) -> LazyTensor:
    if table is None or scales is None:
        return codes

    def values() -> Tensor:
        rows = len(scales.read()) if len(scales.shape) == 2 else 1
        flat, peaks = table.read()[codes.read().int()].view(rows, -1), scales.read().view(rows, -1)
        # Before version 0.44, a block was eight times as long.
        block = BNB_BLOCK if peaks.shape[1] == -(-flat.shape[1] // BNB_BLOCK) else 8 * BNB_BLOCK
        return flat.mul_(peaks.repeat_interleave(block, 1)[:, : flat.shape[1]]).view(codes.shape)

    return Computed.once(codes.shape, torch.float32, values)


def _part(stacked: LazyTensor, index: int) -> Tensor:
    return stacked.read()[index].clone()


def _with_subclasses(state: State) -> State:
    return {key: _rebuilt(v) if isinstance(v, Record) else v for key, v in state.items()}


def _rebuilt(record: Record) -> Tensor:
    """One of torchao's packed tensors."""
    fields = read_all(record.fields)
    settings = [fields[key] for key in ("signed", "_shape") if key in fields]
    tensor: Tensor = loaded_subclass(record.name).__tensor_unflatten__(fields, settings)
    return tensor
