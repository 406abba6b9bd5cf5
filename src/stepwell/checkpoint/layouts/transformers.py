"""transformers' layout: the keys that `save_pretrained` writes, the configs, and a model's code."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stepwell.checkpoint.format import lazy
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.layouts.base import CONFIG, WEIGHTS, Layout, WeightFile
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.checkpoint.layouts.pieces import Source, arranged_lazily, renamed
from stepwell.checkpoint.layouts.tracing import Computed, NoCopies, compute, trace
from stepwell.compat import pretrained
from stepwell.compat.modules import original_classes
from stepwell.distributed.regions import is_sharded
from stepwell.distributed.shards import shape_of
from stepwell.errors import CheckpointError
from stepwell.names import canonical

_POSITIONS = re.compile("rope|rotary|position|window|seq")
_TRACES: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Source | Computed]]]
_TRACES = WeakKeyDictionary()
"""A large mixture of experts has tens of thousands of keys, too many to trace at every save."""


class Tokenizer(Protocol):
    def save_pretrained(self, save_directory: str, /) -> object: ...


def is_transformers(module: nn.Module) -> bool:
    """Until something has imported the library, which is slow, there are no such models."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def model_layout(state: ModuleState) -> Layout:
    model: Any = state.module
    tensors, metadata = _unconverted(state)
    names = {key: state.source_of(key, tensor) for key, tensor in tensors.items()}
    for key in pretrained.never_saved(model) | tied_on_load(model, names):
        names.pop(key, None)
    forms = {key: (shape_of(tensors[key]), tensors[key].dtype) for key in names}
    convert = partial(pretrained.to_file_keys, model)
    signature = forms, id(pretrained.conversions_of(model))
    if model not in _TRACES or _TRACES[model][0] != signature:
        _TRACES[model] = signature, trace(convert, _stand_ins(forms))
    traced, values = _TRACES[model][1], {}
    if any(isinstance(each, Computed) for each in traced.values()):
        values = compute(convert, _stand_ins(forms), traced, lambda key: state.gathered(names[key]))
    sources = {
        key: state.source_of(key, values[key])
        if isinstance(each, Computed)
        else renamed(each, names)
        for key, each in traced.items()
    }
    # The parts of a fused tensor lie together in the file, so that a resume reads it in one pass.
    positions = {name: at for at, name in enumerate([*state.tensors, *state.computed])}
    sources = dict(sorted(sources.items(), key=lambda item: _place(item[1], positions)))
    companions = config_files(model) | generation_files(model)
    return Layout("transformers", {WEIGHTS: WeightFile(sources, metadata)}, companions)


def tied_on_load(model: Any, names: Mapping[str, str]) -> set[str]:
    """The keys that `from_pretrained` fills from another key. It knows of no tie made by hand."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    pairs = ((canonical(key), canonical(other)) for key, other in ties.items())
    return {key for key, other in pairs if key in names and names[key] == names.get(other)}


def from_files(state: ModuleState, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A file's tensors under the model's names, converted as `from_pretrained` converts them."""
    model: Any = state.module
    if pretrained.quantizer_of(model) is not None:  # torchao's parts have keys of their own
        names = {key: state.find(tensor) for key, tensor in _unconverted(state)[0].items()}
        saved = {names.get(key) or key: tensor for key, tensor in saved.items()}
    stand_ins = _stand_ins({key: (tensor.shape, tensor.dtype) for key, tensor in saved.items()})
    convert = partial(pretrained.from_file_keys, model, names=state.tensors.keys())
    try:
        with original_classes(model):
            traced = trace(convert, stand_ins)
            values = compute(convert, stand_ins, traced, lambda key: saved[key].read())
    except (RuntimeError, ValueError, LookupError) as cause:
        raise CheckpointError(
            f"transformers cannot convert its tensors ({cause}); are some missing, or was it saved "
            "from another model?"
        ) from cause
    return {
        name: lazy.Computed.of(values[name])
        if isinstance(each, Computed)
        else arranged_lazily(each, saved)
        for name, each in traced.items()
    }


def config_files(model: Any) -> dict[str, bytes]:
    """`config.json`, and the code of a model that is not part of transformers."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)  # the name of the file that the model came from
    with tempfile.TemporaryDirectory() as folder:
        pretrained.copy_code(model, config, folder)
        return _files_in(folder) | {CONFIG: config.to_json_string(use_diff=True).encode()}


def position_settings(module: Any) -> str | None:
    """The parts of the config that rotary frequencies and masks follow from, if it has a config."""
    if not is_transformers(module):
        return None
    configs = [module.config.to_dict(), module.config.get_text_config().to_dict()]
    chosen = [{k: v for k, v in each.items() if _POSITIONS.search(k)} for each in configs]
    return json.dumps(chosen, sort_keys=True, default=str)


def generation_files(model: Any) -> dict[str, bytes]:
    """transformers would refuse to save inconsistent settings, which is no reason to lose a run."""
    if not model.can_generate() or model.generation_config is None:
        return {}
    config = copy.copy(model.generation_config)
    config.compile_config = None
    return {"generation_config.json": config.to_json_string().encode()}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _files_in(folder)


def _unconverted(state: ModuleState) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header's metadata, in the form that any quantizer gives them."""
    tensors, metadata = state.raw, {}
    if (quantizer := pretrained.quantizer_of(state.module)) is not None:
        if not quantizer.is_serializable():
            raise ValueError(f"{type(quantizer).__name__} cannot write its weights")
        with NoCopies():
            own, metadata = quantizer.get_state_dict_and_metadata(state.module)
        if own is not None:
            tensors = {key: tensors[key] if is_sharded(own[key]) else own[key] for key in own}
    return {canonical(k): v for k, v in tensors.items() if isinstance(v, Tensor)}, metadata


def _stand_ins(forms: Mapping[str, tuple[torch.Size, torch.dtype]]) -> dict[str, Tensor]:
    return {
        key: torch.empty(size, dtype=kind, device="meta") for key, (size, kind) in forms.items()
    }


def _place(source: Source, positions: Mapping[str, int]) -> tuple[int, ...]:
    if isinstance(source, str):
        return (positions[source],)
    return *_place(source.pieces[0].source, positions), source.pieces[0].take.offset


def _files_in(folder: str) -> dict[str, bytes]:
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
