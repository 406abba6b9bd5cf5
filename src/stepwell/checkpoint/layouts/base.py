"""What a model library expects in a folder: which files, and which tensors under which keys."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.tensors import AnyTensor, TensorFile
from stepwell.checkpoint.layouts.pieces import Source, from_json, names_in, to_json

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

MAX_SHARD_SIZE = 5 * 10**9

_MODEL_FILES = re.compile(
    r"(adapter_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|pytorch_lora_weights\.safetensors|(\w+_)?config\.json|\w+\.py"
    r"|tokenizer[\w.]*|[\w.-]+\.(model|spm|tiktoken|jinja)|vocab[\w-]*\.\w+|merges\.txt|bpe\.codes"
    r"|(added_tokens|special_tokens_map|normalizer|tekken|target_vocab)\.json|chat_template\.\w+"
)


def is_model_file(path: str) -> bool:
    """Whether a library reads this file of a folder, for the model at the top or its tokenizer."""
    return _MODEL_FILES.fullmatch(path.removeprefix("additional_chat_templates/")) is not None


def displaced_file(name: str) -> str:
    """Where a file of tensors goes if one of the user's has its name."""
    return f"weights/displaced/{name}"


def own_file(entry: str) -> str:
    """The file for those of a module's tensors that no library's file holds."""
    return f"weights/{entry}.safetensors"


def layout_file(entry: str) -> str:
    return f"layouts/{entry}.json"


@dataclass(frozen=True)
class Weights:
    """What a checkpoint has for one module."""

    tensors: Mapping[str, LazyTensor]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names under which the module knows a tensor that is stored under another."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    frozen: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints of the tensors that were left out."""
    hidden: Mapping[str, Any] = field(default_factory=dict)
    """A PEFT method's state outside its state dict."""
    for_peft: Mapping[str, Mapping[str, LazyTensor]] = field(default_factory=dict)
    """By adapter, the files that only PEFT can load."""
    trainable: Mapping[str, bool] = field(default_factory=dict)
    """For the parameters that the run had frozen or unfrozen, whether they take gradients."""
    unlisted: Mapping[str, Any] = field(default_factory=dict)
    """The "buffers" that the state dict leaves out, and the "settings" that they follow from."""
    resumes: bool = False
    """Whether the run that saved them goes on, so that dtypes and frozen tensors must match."""


@dataclass(frozen=True)
class WeightFile:
    tensors: Mapping[str, Source]
    """Where each key's values come from, among the module's tensors."""
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    library: str
    """Which library opens the files: "transformers", "peft" or "diffusers"."""
    files: Mapping[str, WeightFile]
    companions: Mapping[str, bytes] = field(default_factory=dict)
    """Config and code files."""
    is_adapter: bool = False
    base_config: Mapping[str, Any] | None = None
    """For an adapter, the config of the model under it."""

    @property
    def names(self) -> set[str]:
        """Those of the module's tensors that the files draw on."""
        sources = (source for file in self.files.values() for source in file.tensors.values())
        return {name for source in sources for name in names_in(source)}

    def to_json(self) -> dict[str, Any]:
        """The companions are files of the checkpoint, so only their names are here."""
        files = {
            name: {
                "metadata": file.metadata,
                "tensors": {key: to_json(source) for key, source in file.tensors.items()},
            }
            for name, file in self.files.items()
        }
        fields = {"library": self.library, "files": files, "companions": sorted(self.companions)}
        return fields | {"is_adapter": self.is_adapter, "base_config": self.base_config}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], companions: Mapping[str, bytes]) -> Self:
        files = {
            name: WeightFile(
                {key: from_json(source) for key, source in file["tensors"].items()},
                file["metadata"],
            )
            for name, file in data["files"].items()
        }
        return cls(data["library"], files, companions, data["is_adapter"], data["base_config"])


def split(
    path: str, tensors: Mapping[str, AnyTensor], metadata: Mapping[str, str], limit: int
) -> dict[str, TensorFile[AnyTensor] | bytes]:
    """The file `path`, or if that would pass `limit` bytes, its numbered shards and their index."""
    shards: list[list[str]] = [[]]
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += tensor.nbytes
    if len(shards) == 1 or path.endswith((ADAPTER_WEIGHTS, DIFFUSERS_LORA)):  # read with no index
        return {path: TensorFile(tensors, metadata)}
    files: dict[str, TensorFile[AnyTensor] | bytes] = {}
    places: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        file = f"{path.removesuffix('.safetensors')}-{number:05}-of-{len(shards):05}.safetensors"
        files[file] = TensorFile({key: tensors[key] for key in keys}, metadata)
        places |= dict.fromkeys(keys, file.rpartition("/")[2])
    total = {"total_size": sum(tensor.nbytes for tensor in tensors.values()), **metadata}
    files[f"{path}.index.json"] = json_file({"metadata": total, "weight_map": places})
    return files


def json_file(data: object) -> bytes:
    """Sets become sorted lists, so that every process writes the same bytes."""
    return (json.dumps(data, indent=2, sort_keys=True, default=sorted) + "\n").encode()
