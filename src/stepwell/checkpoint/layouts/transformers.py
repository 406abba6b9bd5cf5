"""The files that make a checkpoint a folder that `from_pretrained` opens."""

import copy
import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"

_MODEL_FILES = re.compile(
    r"(adapter_)?model\.safetensors|(\w+_)?config\.json|tokenizer[\w.]*|\w+\.model|vocab\.\w+"
    r"|merges\.txt|(added_tokens|special_tokens_map)\.json|chat_template\.\w+"
)


def is_model_file(name: str) -> bool:
    """Whether `from_pretrained` reads it, for a model or its tokenizer."""
    return _MODEL_FILES.fullmatch(name) is not None


class Tokenizer(Protocol):
    def save_pretrained(self, save_directory: str, /) -> object: ...


def as_pretrained(module: nn.Module) -> "PreTrainedModel | None":
    """`module`, if it is a transformers model. If so, that library is loaded already."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from transformers import PreTrainedModel

    return module if isinstance(module, PreTrainedModel) else None


def config_files(model: "PreTrainedModel") -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    files = {"config.json": config.to_json_string(use_diff=True).encode()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    return files


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
