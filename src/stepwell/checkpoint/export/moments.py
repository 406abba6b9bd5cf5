"""A parameter's state, in the form that the stock Trainer's optimizer keeps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoint.foreign.moments import BNB, BNB_BLOCK
from stepwell.checkpoint.format.lazy import Computed, LazyTensor
from stepwell.checkpoint.format.tensors import raw_blocks
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.saved import HIDDEN
from stepwell.compat.archives import Streamed
from stepwell.errors import CheckpointError
from stepwell.optim.adam import AdamW
from stepwell.optim.lion import Lion

_CODED = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_ONLY_OURS = (*HIDDEN, "ema", "y", "step")
_BNB_LEAST = 4096
"""The Trainer's bitsandbytes keeps 32-bit moments for smaller tensors, and for embeddings."""


def is_bitsandbytes(optim: str) -> bool:
    words = ("bnb", "paged", "8bit", "32bit", "ademamix")
    return "torch" not in optim and any(word in optim for word in words)


def is_torchao(optim: str) -> bool:
    return optim.startswith("adamw_torch_") and optim.endswith("bit")


def group_for(group: Mapping[str, Any], optim: str) -> dict[str, Any]:
    """With the options that the Trainer's optimizer reads, and ours may lack."""
    if is_bitsandbytes(optim):
        return {"eps": 0.0, "alpha": 0.0, "t_alpha": None, "t_beta3": None, **group}
    if is_torchao(optim):
        return {**group, "lr": _streamed(torch.tensor(group["lr"], dtype=torch.float32))}
    return {**group, "decoupled_weight_decay": True}


def handed_back(
    state: Mapping[str, Any], weight: LazyTensor, optim: str, is_embedding: bool
) -> dict[str, Any]:
    """For the Trainer's `optim`. The tensors are made only as they are written."""
    count = read_all(state.get("step", 0))
    is_plain = is_bitsandbytes(optim) or optim == "adafactor"
    step = int(count) if is_plain else _streamed(torch.as_tensor(count, dtype=torch.float32))
    if BNB in state:
        return {"step": step, BNB: {key: _streamed(each) for key, each in state[BNB].items()}}
    moments = {
        key: _unpacked(state, key, weight)
        for key, value in state.items()
        if isinstance(value, LazyTensor | Tensor) and key not in _ONLY_OURS
        if not key.endswith("_scale")
    }
    if is_bitsandbytes(optim):
        in_8_bits = "8bit" in optim and weight.shape.numel() >= _BNB_LEAST and not is_embedding
        moments = _as_bitsandbytes(moments, in_8_bits=in_8_bits)
    return {"step": step} | {key: _streamed(each) for key, each in moments.items()}


def _streamed(tensor: LazyTensor | Tensor) -> Streamed:
    lazy = Computed.of(tensor) if isinstance(tensor, Tensor) else tensor

    def blocks() -> Iterator[memoryview]:
        return (raw for block in lazy.blocks() for raw in raw_blocks(block))

    return Streamed(tuple(lazy.shape), lazy.dtype, blocks)


def _unpacked(state: Mapping[str, Any], key: str, weight: LazyTensor) -> LazyTensor:
    dtype, value = torch.promote_types(weight.dtype, torch.float32), state[key]
    if isinstance(value, Tensor):  # one of torchao's
        return Computed.of(value.dequantize()).to(dtype)
    if f"{key}_scale" not in state:
        moment: LazyTensor = value.to(dtype)
        return moment
    coded = {name: each for name, each in state.items() if name.removesuffix("_scale") in _CODED}
    return _Decoded(weight.shape, dtype, key, coded)


@dataclass(frozen=True, eq=False)
class _Decoded(LazyTensor):
    """Low-bit codes never span rows, so some rows go at a time."""

    key: str
    fields: Mapping[str, LazyTensor]

    def rows(self, start: int, stop: int) -> Tensor:
        is_vector = len(self.shape) < 2
        part = {n: t.read() if is_vector else t.rows(start, stop) for n, t in self.fields.items()}
        shape = self.shape if is_vector else (stop - start, *self.shape[1:])
        param = nn.Parameter(torch.empty(shape, dtype=self.dtype, device="cpu"))
        # An optimizer with 32-bit state converts whatever precision it is given.
        kind = partial(AdamW, amsgrad=_CODED[2] in part) if _CODED[1] in part else Lion
        optimizer = kind([param], lr=1.0, state_bits=32, backend="reference")
        state = part | {"step": torch.ones(())}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}}, assign=True)
        values: Tensor = optimizer.state[param][self.key]
        return values.reshape(-1)[start:stop] if is_vector else values


def _as_bitsandbytes(moments: Mapping[str, LazyTensor], *, in_8_bits: bool) -> dict[str, Any]:
    """AdEMAMix stacks its two first moments."""
    firsts = [moments[key] for key in ("exp_avg", "exp_avg_slow") if key in moments]
    seconds = [moments["exp_avg_sq"]] if "exp_avg_sq" in moments else []
    result: dict[str, Any] = {}
    for number, parts in enumerate(filter(None, (firsts, seconds)), 1):
        height = [2] * (len(parts) - 1)
        shape, table = torch.Size([*height, *parts[0].shape]), None
        if in_8_bits:
            result[f"qmap{number}"] = table = _table(signed=number == 1)
            blocks = torch.Size([*height, -(-prod(parts[0].shape) // BNB_BLOCK)])
            scales = partial(_joined, tuple(parts), table, blocks, 1)
            result[f"absmax{number}"] = Computed.once(blocks, torch.float32, scales)
        values = partial(_joined, tuple(parts), table, shape, 0)
        result[f"state{number}"] = Computed.once(
            shape, torch.uint8 if in_8_bits else torch.float32, values
        )
    return result


def _joined(
    parts: tuple[LazyTensor, ...], table: Tensor | None, shape: torch.Size, which: int
) -> Tensor:
    """The values, or with a `table` either their codes or their blocks' scales."""
    values = (each.read().float() for each in parts)
    chosen = [each if table is None else _coded(each, table)[which] for each in values]
    return torch.stack(chosen).view(shape)


def _coded(values: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    flat = values.flatten()
    blocks = nn.functional.pad(flat, (0, -len(flat) % BNB_BLOCK)).view(-1, BNB_BLOCK)
    scales = blocks.abs().amax(1)
    shares = (blocks / scales[:, None]).nan_to_num_(0).flatten()[: len(flat)]
    return torch.bucketize(shares, (table[1:] + table[:-1]) / 2).to(torch.uint8), scales


def _table(*, signed: bool) -> Tensor:
    try:
        from bitsandbytes.functional import create_dynamic_map
    except ImportError as cause:
        raise CheckpointError(
            "the Trainer's 8-bit optimizers are bitsandbytes'; run: pip install bitsandbytes"
        ) from cause
    table: Tensor = create_dynamic_map(signed=signed)  # type: ignore[no-untyped-call]
    return table
