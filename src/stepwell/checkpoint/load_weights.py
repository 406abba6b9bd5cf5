"""Fitting saved weights to a live module, and streaming them into place."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoint.format.lazy_tensor import LazyTensor
from stepwell.checkpoint.layouts.peft import adapter_keys, as_peft, fingerprint
from stepwell.checkpoint.layouts.transformers import as_pretrained
from stepwell.checkpoint.readers.base import Weights
from stepwell.distributed.shards import rank, shape_of
from stepwell.errors import CheckpointError, listing, warn
from stepwell.names import canonical, reshard, unwrap
from stepwell.runtime.checks import check_memory

_OBSOLETE = re.compile(r"(inv_freq|position_ids|attn\.bias|attention\.bias|masked_bias)$")
"""Buffers that older versions of transformers saved."""


def live_state(module: nn.Module) -> dict[str, Any]:
    """Its state dict, with the parameters themselves."""
    reshard(module)
    return module.state_dict(keep_vars=True)


def is_extra(name: str, value: object) -> bool:
    """`get_extra_state` may give anything, even a tensor whose shape changes."""
    return name.rpartition(".")[2] == "_extra_state" or not isinstance(value, Tensor)


def prepare_weights(target: nn.Module, weights: Weights, *, exact: bool) -> Callable[[], None]:
    """Check everything; the result then loads. Unless `exact`, dtypes may differ."""
    module = unwrap(target)
    state = live_state(module)
    live = {canonical(key): value for key, value in state.items()}
    renamed = set(weights.aliases.values()) - live.keys()
    saved = {name: tensor for name, tensor in weights.tensors.items() if name not in renamed}
    saved |= {name: weights.tensors[key] for name, key in weights.aliases.items()}
    _check_fit(live, saved, {**weights.extra, **weights.frozen}, exact=exact)
    checked = {
        n: mark for n, mark in weights.frozen.items() if mark and "ds_id" not in vars(live[n])
    }
    if other := [name for name, mark in checked.items() if fingerprint(live[name]) != mark]:
        problem = f"it was trained on another base, as the frozen {listing(other)} differ"
        if exact:
            raise CheckpointError(f"{problem}; load the same base, in the same dtype")
        warn(problem)

    @torch.no_grad()
    def restore() -> None:
        for key, value in state.items():
            if (name := canonical(key)) in saved:
                _place(saved[name], value)
            elif name in weights.extra:
                state[key] = weights.extra[name]
        # This has nothing left to copy, but runs the module's hooks and takes its extra state.
        if not weights.frozen and not any("ds_id" in vars(p) for p in module.parameters()):
            module.load_state_dict(state)
        elif weights.extra:
            module.load_state_dict(weights.extra, strict=False)

    return restore


def adapted(weights: Weights, target: nn.Module) -> Weights:
    """Another tool's weights, under this module's names."""
    module = unwrap(target)
    state = live_state(module)
    live = {canonical(key): value for key, value in state.items()}
    tensors = {**weights.tensors, **{n: weights.tensors[k] for n, k in weights.aliases.items()}}
    tensors = {canonical(name): tensor for name, tensor in tensors.items()}
    keys = adapter_keys(peft, state) if (peft := as_peft(module)) else {}
    if aliases := {name: key for name, key in keys.items() if key in tensors}:
        base = [name for name in live if name not in keys and name not in tensors]
        return Weights(tensors, aliases, frozen=dict.fromkeys(base, ""))  # with no fingerprints

    pretrained = as_pretrained(module)
    prefixes = ["", *([f"{pretrained.base_model_prefix}."] if pretrained else [])]
    if all(name.startswith("module.") for name in tensors) and tensors.keys().isdisjoint(live):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in live for name in tensors))
    tensors = {prefix + name: tensor for name, tensor in tensors.items()}
    tensors = {n: tensor for n, tensor in tensors.items() if n in live or not _OBSOLETE.search(n)}
    found = {id(live[name]): name for name in tensors if name in live}
    tied = {
        n: found[id(value)] for n, value in live.items() if n not in tensors and id(value) in found
    }
    return Weights(tensors, tied, {n: value for n, value in live.items() if is_extra(n, value)})


def _place(saved: LazyTensor, target: Tensor) -> None:
    """Under ZeRO the engine's master must be set too, or it would overwrite the weight."""
    if "ds_id" in vars(target):
        from deepspeed import utils, zero

        with zero.GatheredParameters([target], modifier_rank=0):
            saved.read_into(target)
        if target.requires_grad and "_z3_optimizer" in vars(target):
            # DeepSpeed's setter for a whole parameter fails unless the ranks divide its size.
            part = torch.zeros_like(utils.safe_get_local_fp32_param(target))
            own = saved.read().flatten()[rank() * len(part) :][: len(part)]
            part[: len(own)] = own
            utils.safe_set_local_fp32_param(target, part)
        return
    saved.read_into(target)
    if "_hp_mapping" in vars(target):
        from deepspeed import utils

        utils.safe_set_full_fp32_param(target, saved.read().to(target.device, torch.float32))


def _check_fit(
    live: Mapping[str, Any],
    saved: Mapping[str, LazyTensor],
    others: Mapping[str, Any],
    *,
    exact: bool,
) -> None:
    problems = []
    if missing := [name for name in live if name not in saved and name not in others]:
        problems.append(f"it lacks {listing(missing)}")
    if surplus := [name for name in (*saved, *others) if name not in live]:
        problems.append(f"it also has {listing(surplus)}")
    shared = {name: live[name] for name in saved if name in live}
    if shapes := [
        f"{name} is {list(saved[name].shape)}, not {list(shape_of(tensor))}"
        for name, tensor in shared.items()
        if saved[name].shape != shape_of(tensor)
    ]:
        problems.append(listing(shapes, most=2))
    if problems:
        raise CheckpointError(f"{'; '.join(problems)}; was it saved from another model?")
    for name, tensor in shared.items():
        if tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device; call to_empty() first")
        if problem := check_memory(tensor):
            raise CheckpointError(f"{name} {problem}")
        if exact and saved[name].dtype != tensor.dtype:
            raise CheckpointError(
                f"{name} was saved as {saved[name].dtype}, and is now {tensor.dtype}; use the "
                "same dtype, or start a new run from these weights with weights_only=True"
            )
