"""diffusers' layout: a model as `save_pretrained` writes it."""

import sys
from typing import Any

from torch import Tensor, nn

from stepwell.checkpoint.layouts.base import CONFIG, DIFFUSERS_WEIGHTS, Layout, WeightFile
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.checkpoint.layouts.tracing import NoCopies
from stepwell.compat import pretrained
from stepwell.distributed.regions import is_sharded
from stepwell.names import canonical


def is_diffusers(module: nn.Module) -> bool:
    """A container such as `MultiControlNetModel` has no config, and is saved as any module is."""
    library = sys.modules.get("diffusers.models.modeling_utils")
    if library is None or not isinstance(module, library.ModelMixin):
        return False
    return isinstance(module, sys.modules["diffusers.configuration_utils"].ConfigMixin)


def model_layout(state: ModuleState) -> Layout:
    tensors, metadata = file_tensors(state)
    sources = {key: state.source_of(key, tensor) for key, tensor in tensors.items()}
    files = {DIFFUSERS_WEIGHTS: WeightFile(sources, metadata)}
    return Layout("diffusers", files, config_files(state.module))


def file_tensors(state: ModuleState) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header's metadata, in the form that any quantizer gives them."""
    tensors = {canonical(k): v for k, v in state.raw.items() if isinstance(v, Tensor)}
    if (quantizer := pretrained.quantizer_of(state.module)) is None:
        return tensors, {}
    if not (quantizer.is_serializable and quantizer.supports_safetensors_serialization):
        raise ValueError(f"{type(quantizer).__name__} cannot write safetensors")
    with NoCopies():
        detached = {key: t if is_sharded(t) else t.detach() for key, t in tensors.items()}
        tensors, metadata = quantizer.get_state_dict_and_metadata(detached, safe_serialization=True)
    return tensors, {key: str(value) for key, value in metadata.items()}


def config_files(model: Any) -> dict[str, bytes]:
    return {CONFIG: model.to_json_string().encode()}
