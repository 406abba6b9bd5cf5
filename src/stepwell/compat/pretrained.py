"""The steps of transformers' and diffusers' `save_pretrained` and `from_pretrained`, one by one.

Both functions hold all the weights in memory, so stepwell cannot call them whole.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor


def to_file_keys(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A transformers model's tensors as `save_pretrained` writes them, with experts split."""
    from transformers.core_model_loading import revert_weight_conversion

    converted: dict[str, Tensor] = revert_weight_conversion(model, state)
    return converted


def from_file_keys(model: Any, saved: dict[str, Tensor], names: Collection[str]) -> dict[str, Any]:
    """A file's tensors as `from_pretrained` puts them into a transformers model with `names`.

    A tensor that has no place in the model keeps its key.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    place = model.base_model_prefix, dict.fromkeys(names, True)
    results: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, *place)
        if name not in names:
            name, pattern = loading.rename_source_key(key, [], [], *place)
        if pattern is None:
            results[name] = saved[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, saved[key])
    for name, step in pending.items():
        for target, value in step.convert(name, model=model, config=model.config).items():
            results[target] = value[0] if isinstance(value, list) else value
    return results


def conversions_of(model: Any) -> object:
    """The conversions that `from_pretrained` applied to a transformers model, if it made it."""
    return vars(model).get("_weight_conversions")


def never_saved(model: Any) -> set[str]:
    """The names that a transformers model leaves out of its files."""
    return set(model._keys_to_ignore_on_save or ())


def may_be_missing(model: Any, names: Iterable[str]) -> set[str]:
    patterns = model._keys_to_ignore_on_load_missing or ()
    return {name for name in names if any(re.search(each, name) for each in patterns)}


def may_be_surplus(model: Any, keys: Iterable[str]) -> set[str]:
    """Such as the layers for multi-token prediction in DeepSeek's files. For either library."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return {key for key in keys if any(re.search(each, key) for each in patterns)}


def quantizer_of(model: Any) -> Any:
    """For either library. None unless `from_pretrained` quantised the model."""
    return vars(model).get("hf_quantizer")


def copy_code(model: Any, config: Any, folder: str) -> None:
    """Put a transformers model's own code in `folder`, and name its classes in `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    for each in (model, config):
        if each._auto_class is not None:
            custom_object_save(each, folder, config=config)


def with_current_attention_names(model: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Old diffusers files say `query` where the model now says `to_q`."""
    renamed = dict(saved)
    model._fix_state_dict_keys_on_load(renamed)
    return renamed
