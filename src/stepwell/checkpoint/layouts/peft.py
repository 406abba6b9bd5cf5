"""Saving only what is trained: a PEFT adapter's files, and fingerprints of the frozen base."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepwell.checkpoint.format.tensors import raw_blocks
from stepwell.distributed.shards import shape_of, whole
from stepwell.names import canonical

_FINGERPRINTS: Any = WeakIdKeyDictionary()


def as_peft(module: nn.Module) -> Any:
    """`module`, if it is a PEFT model with one adapter in use. If so, peft is loaded already."""
    peft = sys.modules.get("peft")
    is_peft = peft is not None and isinstance(module, peft.PeftModel)
    return module if is_peft and not module.active_peft_config.is_prompt_learning else None  # type: ignore[union-attr]


def adapter_keys(model: Any, live: Mapping[str, Any]) -> dict[str, str]:
    """The key in the adapter's file for each of its tensors, which peft works out on stand-ins."""
    from peft import get_peft_model_state_dict

    tensors = {name: value for name, value in live.items() if isinstance(value, Tensor)}
    stand_ins = {name: torch.empty(shape_of(t), device="meta") for name, t in tensors.items()}
    names = {stand_in: canonical(name) for name, stand_in in stand_ins.items()}
    chosen = get_peft_model_state_dict(
        model, stand_ins, model.active_adapter, save_embedding_layers=False
    )
    return {names[value]: canonical(key) for key, value in chosen.items() if value in names}


def adapter_config(model: Any) -> bytes:
    config = {**model.active_peft_config.to_dict(), "inference_mode": True}
    return json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()


def frozen_names(module: nn.Module, live: Mapping[str, Any]) -> set[str]:
    """Those of the tensors in its state dict that are neither trained nor buffers."""
    changing = {*module.buffers(), *(param for param in module.parameters() if param.requires_grad)}
    tensors = ((name, value) for name, value in live.items() if isinstance(value, Tensor))
    return {canonical(name) for name, tensor in tensors if tensor not in changing}


def fingerprint(tensor: Tensor) -> str:
    """The same however it is sharded. It is worked out again only after an edit in place."""
    state = tensor._version, tensor.dtype, tensor.shape
    if (known := _FINGERPRINTS.get(tensor)) is None or known[0] != state:
        digest = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
        for block in raw_blocks(whole(tensor.detach())):
            digest.update(block)
        known = _FINGERPRINTS[tensor] = state, digest.hexdigest()
    return str(known[1])
