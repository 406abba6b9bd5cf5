"""Adapters: PEFT's own files, and those of transformers' and diffusers' `add_adapter`."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.layouts import diffusers, transformers
from stepwell.checkpoint.layouts.base import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DIFFUSERS_LORA,
    Layout,
    WeightFile,
    json_file,
)
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.distributed.regions import is_sharded
from stepwell.distributed.shards import shape_of
from stepwell.names import canonical

PREFIX = "base_model.model."
"""Begins each key of a PEFT file."""

LORA_METADATA = "lora_adapter_metadata"
"""The key under which diffusers keeps an adapter's config in the header of its file."""


def is_peft_model(module: nn.Module) -> bool:
    library = sys.modules.get("peft.peft_model")
    return library is not None and isinstance(module, library.PeftModel)


def adapters_of(module: nn.Module) -> dict[str, Any]:
    """The config of each adapter, if the module's library saves adapters in files of their own."""
    model: Any = module
    if is_peft_model(module):
        return dict(model.peft_config)
    library = sys.modules.get("peft.tuners.tuners_utils")
    is_host = transformers.is_transformers(module) or diffusers.is_diffusers(module)
    if not (library and is_host and vars(module).get("peft_config")):
        return {}
    has_layers = any(isinstance(each, library.BaseTunerLayer) for each in module.modules())
    return dict(model.peft_config) if has_layers else {}


def in_use(module: nn.Module) -> list[str]:
    """The names of the active adapters, or of the first adapter if none is active."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    model: Any = module
    if not is_peft_model(module):
        model = next(each for each in module.modules() if isinstance(each, BaseTunerLayer))
    adapters = list(adapters_of(module))
    return [name for name in model.active_adapters if name in adapters] or adapters[:1]


def is_adapters_own(name: str, adapters: Mapping[str, Any]) -> bool:
    """Whether the tensor `name` came with an adapter, and so is in no base model's files."""
    parts = name.split(".")
    is_unnamed = parts[-1].startswith("adaption_") or "internal_xlora_classifier" in parts
    return is_unnamed or not adapters.keys().isdisjoint(parts)


def adapter_layout(state: ModuleState, trained: set[str]) -> Layout:
    """`trained` names the tensors that take gradients, or did earlier in the run."""
    model, adapters = state.module, adapters_of(state.module)
    base: Any = model.get_base_model() if is_peft_model(model) else model  # type: ignore[operator]
    library = "peft" if is_peft_model(model) else "transformers"
    library = "diffusers" if diffusers.is_diffusers(model) else library
    # PEFT and transformers drop a layer of the base that the user unfroze, yet load it if given.
    unfrozen = sorted(name for name in trained if not is_adapters_own(name, adapters))
    files, companions = {}, {}
    for name, folders in _folders(model).items():
        sources = adapter_sources(state, name)
        if library != "diffusers":
            written = set(sources.values())
            sources |= {each: each for each in unfrozen if each not in written}
        if library == "transformers":
            sources = {PREFIX + key: source for key, source in sources.items()}
        for folder in folders:
            if library == "diffusers":
                metadata = {LORA_METADATA: json_file(adapters[name].to_dict()).decode()}
                files[folder + DIFFUSERS_LORA] = WeightFile(sources, metadata)
            else:
                files[folder + ADAPTER_WEIGHTS] = WeightFile(sources)
                companions[folder + ADAPTER_CONFIG] = _config_file(model, base, adapters[name])
    if transformers.is_transformers(base):
        companions |= transformers.generation_files(base)
    return Layout(library, files, companions, is_adapter=True, base_config=_base_config(base))


def adapter_sources(state: ModuleState, adapter: str) -> dict[str, str]:
    """For each key that PEFT saves for one adapter, the name of the tensor.

    PEFT gathers any sharded tensor that it is given, so it gets stand-ins. Only where it computes
    something, as when AdaLoRA drops pruned ranks, is it asked again with the adapter's real values.
    """
    stand_ins = {
        name: torch.zeros((), dtype=tensor.dtype).expand(shape_of(tensor))
        for name, tensor in state.tensors.items()
        if is_sharded(tensor) or shape_of(tensor) != tensor.shape
    }
    prompt = f"prompt_encoder.{adapter}."
    stand_ins |= {name: state.gathered(name) for name in stand_ins if name.startswith(prompt)}
    chosen = _saved_by_peft(state, adapter, stand_ins)
    stood_for = {id(tensor): state.aliases.get(name, name) for name, tensor in stand_ins.items()}
    names = {key: stood_for.get(id(value)) or state.find(value) for key, value in chosen.items()}
    if stand_ins and None in names.values():
        own = (name for name in stand_ins if is_adapters_own(name, {adapter: None}))
        stand_ins = stand_ins | {name: state.gathered(name) for name in own}
        chosen = _saved_by_peft(state, adapter, stand_ins)
    # A prompt that has no encoder is saved as a copy of its one table.
    tables = [name for name in state.tensors if name.startswith(prompt)]
    if len(tables) == 1 and "prompt_embeddings" in chosen:
        values = stand_ins.get(tables[0], state.tensors[tables[0]]).detach().cpu()
        if torch.equal(values, chosen["prompt_embeddings"].detach().cpu()):
            names["prompt_embeddings"] = tables[0]
    return {canonical(key): names[key] or state.source_of(key, chosen[key]) for key in chosen}


def load_adapter(model: Any, adapter: str, tensors: Mapping[str, LazyTensor]) -> None:
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model, {key: each.read() for key, each in tensors.items()}, adapter)


def _saved_by_peft(
    state: ModuleState, adapter: str, stand_ins: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    model: Any = state.module
    given = {key: stand_ins.get(canonical(key), value) for key, value in state.raw.items()}
    config = model.peft_config[adapter]

    def ask() -> dict[str, Tensor]:
        saved: dict[str, Tensor] = get_peft_model_state_dict(model, given, adapter)
        return {key: value for key, value in saved.items() if isinstance(value, Tensor)}

    with warnings.catch_warnings(), _offline(config), torch.no_grad():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        if not config.is_prompt_learning:
            return ask()
        # PEFT runs the prompt's encoder. That needs whole weights, and must draw no dropout.
        encoder, prefix = model.prompt_encoder[adapter], f"prompt_encoder.{adapter}."
        weights = {
            f"inner.{n[len(prefix) :]}": t for n, t in stand_ins.items() if n.startswith(prefix)
        }
        modes = [(each, each.training) for each in encoder.modules()]
        try:
            found: dict[str, Tensor] = torch.func.functional_call(
                _Call(encoder.eval(), ask), weights
            )
            return found
        finally:
            for each, was_training in modes:
                each.training = was_training


class _Call(nn.Module):
    """Lets `functional_call` run any function while `inner` has other weights."""

    def __init__(self, inner: nn.Module, function: Callable[[], object]) -> None:
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self) -> object:
        return self.function()


@contextmanager
def _offline(config: Any) -> Iterator[None]:
    """PEFT reads the base's config to see if the embeddings were resized, and would ask the Hub."""
    name = config.base_model_name_or_path
    config.base_model_name_or_path = name and local_copy(name) and str(local_copy(name))
    try:
        yield
    finally:
        config.base_model_name_or_path = name


def local_copy(name: str) -> Path | None:
    """The folder of the model `name`, which is a path or is in the Hub's cache on this machine."""
    if (Path(name) / CONFIG).is_file():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(str(name), CONFIG)
    except ValueError:  # a path that is gone is no valid name on the Hub either
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _folders(model: nn.Module) -> dict[str, list[str]]:
    """PEFT puts "default" at the top, and others in folders. Some adapter is always at the top."""
    adapters, active = adapters_of(model), in_use(model)[0]
    top = "default" if is_peft_model(model) else active
    folders = {name: ["" if name == top else f"{name}/"] for name in adapters}
    if top not in adapters:
        folders[active].append("")
    return folders


def _config_file(model: nn.Module, base: nn.Module, config: Any) -> bytes:
    fields = config.to_dict()
    if is_peft_model(model):
        name = config.base_model_name_or_path or vars(base).get("name_or_path") or None
        fields |= {"inference_mode": True, "base_model_name_or_path": name and str(name)}
        if config.task_type is None:  # AutoPeftModel then finds the base's class from this
            kind = type(base)
            mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
            fields["auto_mapping"] = mapping
    return json_file(fields)


def _base_config(base: nn.Module) -> dict[str, Any] | None:
    if transformers.is_transformers(base):
        return dict(json.loads(transformers.config_files(base)[CONFIG]))
    if diffusers.is_diffusers(base):
        return dict(json.loads(diffusers.config_files(base)[CONFIG]))
    return None
