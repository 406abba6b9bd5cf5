"""Merging an adapter into its base, one layer at a time.

The model is built on the meta device. Each adapted layer in turn gets its real weights, and PEFT
merges it, so the arithmetic is PEFT's own for every variant and only one layer is ever in memory.
"""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.checkpoint.discovery import find_checkpoint
from stepwell.checkpoint.export.model import Model, read_model
from stepwell.checkpoint.foreign.weights import adapter_tensors, fitted_model
from stepwell.checkpoint.format.lazy import Computed, LazyTensor, is_castable
from stepwell.checkpoint.layouts import diffusers, peft, transformers
from stepwell.checkpoint.layouts.base import ADAPTER_CONFIG, CONFIG, json_file
from stepwell.checkpoint.layouts.frozen import differing
from stepwell.checkpoint.layouts.module_state import COMPUTED, ModuleState, owner_of
from stepwell.checkpoint.layouts.pieces import arranged_lazily
from stepwell.checkpoint.stores.paths import Location
from stepwell.compat.adapters import merged_layer
from stepwell.errors import CheckpointError, listing

Tensors = dict[str, LazyTensor]

_METHODS = ("LORA", "LOHA", "LOKR", "IA3")
_ALTERS_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings)\.weight$")
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def merged(adapter: Model, place: Location | None, *, trust_remote_code: bool) -> Model:
    """The base at `place`, or where the adapter's config says, with the adapter merged in."""
    settings, keyed = _adapter_in(adapter)
    if find_spec("peft") is None:
        raise CheckpointError("merging needs peft; run: pip install peft")
    found = find_checkpoint(place or _base_named_by(adapter, settings), "weights")
    assert found is not None
    base = read_model(found, None)
    config = json.loads(base.layout.companions.get(CONFIG, "{}"))
    if base.layout.is_adapter or not config or config.get("quantization_config"):
        raise CheckpointError(
            f"{base.saved.folder} is not a whole, unquantised model with a {CONFIG}; give the "
            "folder of one with --base"
        )
    config = adapter.layout.base_config or _with_vocabulary(config, keyed)
    state = ModuleState(skeleton(config, base.saved.folder, trust_remote_code=trust_remote_code))
    fitted = fitted_model(state, _file_tensors(base, precise=False), is_published=True)
    values = {
        **fitted.tensors,
        **{name: fitted.tensors[key] for name, key in fitted.aliases.items()},
    }
    if "quantization_config" not in config:
        _check_base(adapter, values, base.saved.folder)
    dtypes = {name: tensor.dtype for name, tensor in values.items()}
    usual = max(values.values(), key=lambda tensor: tensor.nbytes).dtype

    changed = _merged_tensors(state, settings, keyed, values, _stored_base(adapter, state))
    values |= changed
    absent = [n for n, t in state.tensors.items() if n not in values or values[n].shape != t.shape]
    if absent := [name for name in absent if name not in fitted.frozen]:
        raise CheckpointError(
            f"neither the adapter nor {base.saved.folder} has {listing(absent)} in the model's "
            "shape; give the base that the adapter was trained on with --base"
        )
    model: Any = state.module
    if any(not changed.keys().isdisjoint(pair) for pair in state.aliases.items()):
        for each in (model.config, model.config.get_text_config()):
            each.tie_word_embeddings = False  # an adapter on one of two tied tensors parts them
        state.aliases.clear()
        _untie(model)
        state = ModuleState(model)
    library = transformers if transformers.is_transformers(model) else diffusers
    layout = library.model_layout(state)
    if state.computed or not layout.names <= values.keys():
        raise CheckpointError(
            f"{type(model).__name__} cannot be written without loading it; use PEFT's "
            "merge_and_unload and save_pretrained"
        )
    tensors = {
        name: each.to(dtypes.get(name, usual)) if is_castable(each.dtype) else each
        for name, each in values.items()
    }
    own = json.loads(layout.companions[CONFIG])
    own |= dict.fromkeys(own.keys() & {"dtype"}, str(usual).removeprefix("torch."))
    tokenizer = {
        n: c for n, c in adapter.layout.companions.items() if not n.endswith(ADAPTER_CONFIG)
    }
    companions = {
        **layout.companions,
        **base.layout.companions,
        **tokenizer,
        CONFIG: json_file(own),
    }
    layout = replace(layout, companions=companions)
    return Model(adapter.saved, adapter.entry, layout, tensors, unrounded=values)


def skeleton(config: Mapping[str, Any], folder: Location, *, trust_remote_code: bool) -> nn.Module:
    """The model that `config` describes, on the meta device. `folder` has any code of its own."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    library = "diffusers" if "_class_name" in config else "transformers"
    if find_spec(library) is None:
        raise CheckpointError(f"this export needs {library}; run: pip install {library}")
    name = str(config.get("_class_name") or (config.get("architectures") or [""])[0])
    name = name.removeprefix("FSDP")
    own = [each for each in config.get("auto_map", {}).values() if str(each).endswith(f".{name}")]
    kind = getattr(import_module(library), name, None)
    if own and trust_remote_code and library == "transformers":
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        kind = get_class_from_dynamic_module(own[0], str(folder), local_files_only=True)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        way_out = "give --trust-remote-code to run its own code" if own else f"upgrade {library}"
        raise CheckpointError(f"{library} has no model class {name!r}; {way_out}")
    maker: Any = kind
    with torch.device("meta"):
        model: nn.Module = (
            maker.from_config(config)
            if library == "diffusers"
            else maker(maker.config_class.from_dict(config))
        )
    return model


def _adapter_in(model: Model) -> tuple[dict[str, Any], Tensors]:
    """The config of the adapter in use, and its file's tensors from the masters."""
    active = model.notes.get("active_adapters") or [""]
    if not model.layout.is_adapter:
        raise CheckpointError(f"{model.saved.folder} holds no adapter; leave --merge-lora out")
    if len(active) > 1:
        raise CheckpointError(
            f"the adapters {listing(active)} were in use at once; merge them with PEFT's "
            "merge_and_unload"
        )
    paths = sorted(
        model.layout.files, key=lambda path: (not path.startswith(f"{active[0]}/"), "/" in path)
    )
    file, folder = model.layout.files[paths[0]], paths[0][: paths[0].rfind("/") + 1]
    text = model.layout.companions.get(folder + ADAPTER_CONFIG) or file.metadata.get(
        peft.LORA_METADATA
    )
    settings = json.loads(text or "{}")
    if (method := settings.get("peft_type")) not in _METHODS:
        raise CheckpointError(
            f"stepwell merges {listing(_METHODS)}, and this adapter is {method or 'unknown'}; "
            "load it with its library, and merge it there"
        )
    if str(start := settings.get("init_lora_weights")).lower().startswith(_ALTERS_BASE):
        raise CheckpointError(
            f"init_lora_weights={start!r} alters the base as it is loaded; use PEFT's "
            "merge_and_unload"
        )
    return settings, _file_tensors(
        replace(model, layout=replace(model.layout, files={"": file})), precise=True
    )


def _with_vocabulary(config: dict[str, Any], keyed: Tensors) -> dict[str, Any]:
    """PEFT records no config. If tokens were added, it saves the embeddings with the adapter."""
    rows = [tensor.shape[0] for key, tensor in keyed.items() if _EMBEDDINGS.search(_plain(key))]
    return config | {"vocab_size": rows[0]} if rows and "vocab_size" in config else config


def _file_tensors(model: Model, *, precise: bool) -> Tensors:
    values = {**model.tensors, **(model.precise if precise else {})}
    (file,) = model.layout.files.values()
    return {key: arranged_lazily(source, values) for key, source in file.tensors.items()}


def _base_named_by(adapter: Model, settings: Mapping[str, Any]) -> Path:
    recorded = (adapter.layout.base_config or {}).get("_name_or_path")
    name = settings.get("base_model_name_or_path") or recorded
    if not name or (folder := peft.local_copy(name)) is None:
        problem = (
            f"its base {name!r} is not on this machine" if name else "it does not name its base"
        )
        raise CheckpointError(
            f"cannot merge {adapter.saved.folder}, as {problem}; give the base's folder with --base"
        )
    return folder.absolute()


def _plain(name: str) -> str:
    """The base model's name for a tensor that PEFT has wrapped."""
    return _WRAPPED.sub("", name.removeprefix(peft.PREFIX))


def _stored_base(adapter: Model, state: ModuleState) -> Tensors:
    """What the checkpoint holds of the base: its buffers, and whatever changed in training."""
    values = {**adapter.tensors, **adapter.precise} if adapter.notes else {}
    values |= {name: values[key] for name, key in adapter.notes.get("aliases", {}).items()}
    named = {_plain(name): each for name, each in values.items() if not name.startswith(COMPUTED)}
    shapes = {name: tensor.shape for name, tensor in state.tensors.items()}
    return {name: each for name, each in named.items() if each.shape == shapes.get(name)}


def _check_base(adapter: Model, values: Tensors, folder: Location) -> None:
    """Refuse a base that the adapter was not trained on.

    A fingerprint depends on the dtype in which the run loaded the base, so each dtype is tried.
    """
    dtypes, other = [torch.float32, torch.bfloat16, torch.float16, torch.float64], []
    for name, mark in adapter.notes.get("frozen", {}).items():
        if (saved := values.get(_plain(name))) is None or not saved.dtype.is_floating_point:
            continue
        tensor = saved.read()
        # peft's prepare_model_for_kbit_training widens a base that was loaded in 16 bits.
        casts = (t for d in dtypes for t in (tensor.to(d), tensor.to(d).float()))
        if all(differing({name: cast}, {name: mark}) for cast in casts):
            other.append(_plain(name))
    if other:
        raise CheckpointError(
            f"the adapter was trained on another base than {folder}: {listing(other)} differ; give "
            "the right one with --base, or merge into this one with PEFT's merge_and_unload"
        )


def _merged_tensors(
    plain: ModuleState, settings: Mapping[str, Any], keyed: Tensors, base: Tensors, stored: Tensors
) -> Tensors:
    """Each of the plain model's tensors that is not as the base's files have it."""
    from peft import PeftConfig, inject_adapter_in_model
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    fields = {key: value for key, value in settings.items() if key != "auto_mapping"}
    with torch.device("meta"):
        config = PeftConfig.from_peft_type(**fields | {"base_model_name_or_path": None})
        state = ModuleState(inject_adapter_in_model(config, copy.deepcopy(plain.module)))
    # With added tokens, PEFT saves a trained copy of the embeddings a second time.
    twice = [
        k for k in keyed if k != (once := k.replace(".modules_to_save.", ".")) and once in keyed
    ]
    trained, _ = adapter_tensors(state, "default", {k: keyed[k] for k in keyed.keys() - twice})
    if surplus := [name for name in trained if name not in state.tensors]:
        raise CheckpointError(
            f"the adapter has {listing(surplus)}, and {type(plain.module).__name__} does not; "
            "give the base that it was trained on with --base"
        )
    trained = {
        name: trained[first] for name, first in state.aliases.items() if first in trained
    } | trained
    known = {**base, **stored}
    values = {
        name: known[_plain(name)] for name in state.tensors if _plain(name) in known
    } | trained
    layers: dict[str, nn.Module] = {}
    for path, module in state.module.named_modules():
        is_peft = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
        if is_peft and owner_of(path, layers) not in layers:
            layers[path] = module

    @lru_cache(maxsize=1)
    def merge(path: str) -> dict[str, Tensor]:
        layer, tensors = copy.deepcopy(layers[path]), {}
        for key, blank in layer.state_dict().items():
            value = values.get(f"{path}.{key}")
            if value is not None and value.shape == blank.shape:
                tensor = value.read()
                tensors[key] = tensor.float() if tensor.dtype.itemsize == 2 else tensor
            elif not key.startswith("original_module."):  # which the trained copy replaces
                raise CheckpointError(
                    f"found no {_plain(f'{path}.{key}')} of shape {list(blank.shape)}; give the "
                    "base that the adapter was trained on with --base"
                )
        layer.load_state_dict(tensors, strict=False, assign=True)
        with torch.no_grad():
            return dict(merged_layer(layer).state_dict())

    def merged_tensor(path: str, key: str) -> Tensor:
        return merge(path)[key]

    changed = stored | {name: each for name, each in trained.items() if name in plain.tensors}
    for name, blank in plain.tensors.items():
        if (path := owner_of(name, layers)) in layers:
            work = partial(merged_tensor, path, name.removeprefix(f"{path}."))
            dtype = torch.float32 if blank.is_floating_point() else blank.dtype
            changed[name] = Computed(blank.shape, dtype, work)
    return changed


def _untie(model: nn.Module) -> None:
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            module.register_parameter(name, nn.Parameter(torch.empty_like(param), False))
