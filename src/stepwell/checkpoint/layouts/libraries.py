"""Which library, if any, decides a module's layout."""

from dataclasses import replace

from torch.optim.swa_utils import AveragedModel

from stepwell.checkpoint.layouts import diffusers, peft, transformers
from stepwell.checkpoint.layouts.base import Layout
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.checkpoint.layouts.pieces import renamed


def layout_of(state: ModuleState, trained: set[str]) -> Layout | None:
    """`trained` names the tensors that take gradients, or did earlier in the run."""
    module = state.module
    if peft.adapters_of(module):
        return peft.adapter_layout(state, trained)
    if transformers.is_transformers(module):
        return transformers.model_layout(state)
    if diffusers.is_diffusers(module):
        return diffusers.model_layout(state)
    return _of_averaged(state) if isinstance(module, AveragedModel) else None


def _of_averaged(state: ModuleState) -> Layout | None:
    """torch's EMA opens as the model that it wraps."""
    inner = ModuleState(state.module.get_submodule("module"))
    if (layout := layout_of(inner, set())) is None:
        return None
    state.computed |= inner.computed
    names = {name: name for name in inner.computed}
    names |= {
        name: state.find(tensor) or f"module.{name}" for name, tensor in inner.tensors.items()
    }
    files = {
        path: replace(file, tensors={k: renamed(each, names) for k, each in file.tensors.items()})
        for path, file in layout.files.items()
    }
    return replace(layout, files=files)
