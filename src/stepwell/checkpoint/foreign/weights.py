"""Another tool's weights under a live module's names, as its own library would map them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stepwell.checkpoint.entries.base import Entry, resuming
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.format.lazy import Computed, LazyTensor
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.layouts import diffusers, peft, transformers
from stepwell.checkpoint.layouts.base import ADAPTER_CONFIG, CONFIG, Weights
from stepwell.checkpoint.layouts.frozen import UNCHECKED
from stepwell.checkpoint.layouts.module_state import COMPUTED, ModuleState
from stepwell.checkpoint.saved import SavedRun
from stepwell.compat import pretrained
from stepwell.compat.fsdp1 import unflattened
from stepwell.compat.modules import original_classes
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError, listing
from stepwell.names import canonical

Tensors = dict[str, LazyTensor]

_OBSOLETE = re.compile(r"(inv_freq|position_ids|attn\.bias|attention\.bias|masked_bias)$")
"""Buffers that older versions of transformers saved."""

_ADAPTER_PREFIXES = (peft.PREFIX, "unet.", "transformer.", "text_encoder.", "text_encoder_2.")
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")


class ForeignRun(SavedRun):
    """It has one model's weights, and no names for the entries of a state."""

    def states_for(
        self, entries: Mapping[str, Entry], ranks: Ranks, *, weights_only: bool
    ) -> dict[str, Any]:
        model = self.model_among(entries)
        with resuming(self.folder, model), unflattened(model.target):
            return {model.name: _weights_for(self, model.target)}

    def model_among(self, entries: Mapping[str, Entry]) -> ModuleEntry:
        modules = {name: each for name, each in entries.items() if isinstance(each, ModuleEntry)}
        if "model" not in modules and len(modules) != 1:
            raise CheckpointError(f"{self.folder} has one model's weights; call that entry 'model'")
        return modules.get("model") or next(iter(modules.values()))


def _weights_for(saved: SavedRun, target: nn.Module) -> Weights:
    state, weights = ModuleState(target), saved.weights()
    tensors = {**weights.tensors, **saved.engine_masters()}
    tensors |= {name: tensors[key] for name, key in weights.aliases.items()}
    tensors = {canonical(name): tensor for name, tensor in tensors.items()}
    if saved.kind == "lightning":
        tensors = _within_task(state, tensors)
    adapters = peft.adapters_of(state.module)
    if adapters and not any(
        peft.is_adapters_own(name, adapters) for name in tensors.keys() & state.tensors
    ):
        return _adapters_for(saved, state, tensors)
    is_published = saved.kind in ("huggingface", "trainer") and (saved.folder / CONFIG).exists()
    fitted = fitted_model(state, tensors, is_published=is_published)
    if adapters:  # FSDP and DeepSpeed save only the adapter too, but under the module's names
        base = (n for n in state.tensors if not peft.is_adapters_own(n, adapters))
        fitted = _keeping(state, dict(fitted.tensors), [*base, *fitted.frozen])
    return fitted


def fitted_model(state: ModuleState, tensors: Tensors, *, is_published: bool) -> Weights:
    """`is_published` says that `save_pretrained` wrote the tensors, and not `state_dict`."""
    model, live = state.module, state.tensors
    if all(name.startswith("module.") for name in tensors) and tensors.keys().isdisjoint(live):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    optional = {name for name in live if name.endswith("num_batches_tracked")}
    surplus = set()
    if transformers.is_transformers(model):
        if is_published or not tensors.keys() <= live.keys():
            tensors = transformers.from_files(state, tensors)
        optional |= pretrained.never_saved(model) | pretrained.may_be_missing(model, live)
        surplus = pretrained.may_be_surplus(model, tensors)
    elif diffusers.is_diffusers(model):
        tensors = pretrained.with_current_attention_names(model, tensors)
        if pretrained.quantizer_of(model) is not None:
            names = {key: state.find(t) for key, t in diffusers.file_tensors(state)[0].items()}
            tensors = {names.get(key) or key: tensor for key, tensor in tensors.items()}
        surplus = pretrained.may_be_surplus(model, tensors)
    surplus |= {name for name in tensors if _OBSOLETE.search(name)}
    return _keeping(
        state, {n: t for n, t in tensors.items() if n in live or n not in surplus}, optional
    )


def adapter_tensors(state: ModuleState, adapter: str, saved: Tensors) -> tuple[Tensors, Tensors]:
    """Sort one adapter's saved tensors into two dicts.

    The first has those that the module holds, under the module's names. The second has those that
    only PEFT can load, under PEFT's keys.
    """
    with original_classes(state.module):
        names = peft.adapter_sources(state, adapter)
    bare = {key.removeprefix(peft.PREFIX): key for key in (*state.tensors, *names)}
    prefixes = [each for each in _ADAPTER_PREFIXES if any(key.startswith(each) for key in saved)]
    prefix = max(["", *prefixes], key=lambda p: sum(key.removeprefix(p) in bare for key in saved))
    saved = {bare.get(key.removeprefix(prefix), key): tensor for key, tensor in saved.items()}
    # An embedding table of the base is in the file only if PEFT found it resized or targeted.
    wanted = [
        k
        for k, n in names.items()
        if n.startswith(COMPUTED) or peft.is_adapters_own(n, {adapter: None})
    ]
    if missing := [key for key in wanted if key not in saved]:
        raise CheckpointError(f"it lacks {listing(missing)}; does it hold this adapter?")
    known = {key: names.get(key, key) for key in saved}
    rest = {key: saved[key] for key, name in known.items() if name.startswith(COMPUTED)}
    return {name: saved[key] for key, name in known.items() if key not in rest}, rest


def _adapters_for(saved: SavedRun, state: ModuleState, top: Tensors) -> Weights:
    """PEFT keeps "default" at the top of its folder, and each other adapter in a subfolder."""
    from stepwell.checkpoint.foreign.huggingface import HuggingFace  # which is a ForeignRun

    model: Any = state.module
    adapters, active = peft.adapters_of(model), peft.in_use(model)[0]
    apart = {name: each for name in adapters if (each := HuggingFace.found_in(saved.folder / name))}
    sources = {name: (each.folder, dict(each.weights().tensors)) for name, each in apart.items()}
    if not apart or (saved.folder / ADAPTER_CONFIG).exists():
        sources.setdefault(
            "default" if apart and "default" in adapters else active, (saved.folder, top)
        )
    tensors: Tensors = {}
    by_peft: dict[str, Tensors] = {}
    for name, (folder, found) in sources.items():
        config = read_object(folder / ADAPTER_CONFIG)
        _check_scaling(config, adapters[name].to_dict())
        named, rest = adapter_tensors(state, name, found)
        if "prompt_embeddings" in rest:
            raise CheckpointError(
                "PEFT saved the output of the prompt's encoder, and not the encoder, so it cannot "
                "be trained further; resume from one of stepwell's checkpoints"
            )
        if config.get("peft_type") == "ADALORA":
            named = _unpruned(state, named, config.get("rank_pattern") or {}, name)
        tensors |= named
        if rest:
            by_peft[name] = found
    return replace(_keeping(state, tensors, state.tensors), for_peft=by_peft)


def _within_task(state: ModuleState, tensors: Tensors) -> Tensors:
    """If the module is one attribute of a saved `LightningModule`, its tensors without prefix."""
    names = state.tensors.keys() - state.aliases.keys()
    if not names or names <= tensors.keys():
        return tensors
    first = min(names)
    prefixes = [key.removesuffix(first) for key in tensors if key.endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if all(prefix + name in tensors for name in names)]
    if len(fitting) > 1:
        raise CheckpointError(
            f"it has several such networks, under {listing(fitting)}; put the module in an "
            "nn.ModuleDict with the others, or give the whole LightningModule"
        )
    if not fitting:
        return tensors
    return {k.removeprefix(fitting[0]): t for k, t in tensors.items() if k.startswith(fitting[0])}


def _check_scaling(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Refuse an adapter with another scaling: its tensors would fit, but give wrong outputs."""
    for key in _SCALING:
        if key in saved and key in live and (saved[key] or None) != (live[key] or None):
            raise CheckpointError(
                f"the adapter was trained with {key}={saved[key]}, and this one has {live[key]}; "
                "build it with the saved config"
            )


def _unpruned(
    state: ModuleState, tensors: Tensors, pattern: Mapping[str, list[bool]], adapter: str
) -> Tensors:
    """AdaLoRA's file lacks the ranks that it pruned. They come back with a singular value of 0."""
    tensors = dict(tensors)
    for key, mask in pattern.items():
        layer = peft.PREFIX + key.removesuffix(f".{adapter}").removesuffix(".lora_E")
        kept = torch.tensor(mask, dtype=torch.bool).nonzero().flatten()
        for part, dim in (("lora_E", 0), ("lora_A", 0), ("lora_B", 1)):
            name = f"{layer}.{part}.{adapter}"
            if name in tensors and tensors[name].shape[dim] == len(kept) != len(mask):
                values = state.gathered(name).cpu() * (part != "lora_E")
                values.index_copy_(dim, kept, tensors[name].read().to(values.dtype))
                tensors[name] = Computed.of(values)
    return tensors


def _keeping(state: ModuleState, tensors: Tensors, optional: Any) -> Weights:
    """With tied names filled in. Those of `optional` that `tensors` lack keep their live values."""
    found = {state.aliases.get(name, name): name for name in tensors}
    absent = {name: state.aliases.get(name, name) for name in state.tensors if name not in tensors}
    tied = {name: found[first] for name, first in absent.items() if first in found}
    kept = {name: UNCHECKED for name in optional if name in absent and name not in tied}
    extra = {name: value for name, value in state.extra.items() if name not in tensors}
    return Weights(tensors, tied, extra, kept)
