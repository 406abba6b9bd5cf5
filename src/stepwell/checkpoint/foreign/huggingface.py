"""Weights as transformers, diffusers, PEFT and Accelerate write them: whole, or with an index."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Self

from stepwell.checkpoint.foreign.weights import ForeignRun
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.format.pickles import check_archive, load_archive
from stepwell.checkpoint.format.tensors import read_tensors
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.saved import check_placeholders
from stepwell.checkpoint.stores.paths import DamagedError, Location, inside, matching
from stepwell.checkpoint.stores.snapshot import Check
from stepwell.errors import CheckpointError, listing

_NAMES = (
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    *("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", "pytorch_model_fsdp.bin"),
)
_NUMBERED = re.compile(r"(checkpoint|step)[-_]\d+")


class HuggingFace(ForeignRun):
    kind = "huggingface"

    def __init__(self, main: Location) -> None:
        """`main` is the one file of weights, or the index of several."""
        super().__init__(main.parent)
        self.path_of_weights = main

    @classmethod
    def found_in(cls, folder: Location) -> Self | None:
        for name in _NAMES:
            whole, index = folder / name, folder / f"{name}.index.json"
            if whole.is_file() or index.is_file():
                return cls(whole if whole.is_file() else index)
            if any(folder.glob(f"{whole.stem}-*-of-*{whole.suffix}")):
                return cls(index)  # which is missing
        # PEFT keeps an adapter that is not called "default" in a folder of that name.
        adapters = matching(folder, f"*/{_NAMES[2]}") if (folder / "README.md").is_file() else []
        is_named = len(adapters) == 1 and not _NUMBERED.search(adapters[0].parent.name)
        return cls(adapters[0]) if is_named else None

    def metadata(self) -> dict[str, str]:
        """That of the first file's header, where torchao and diffusers keep settings."""
        first = next(iter(self._shards()))
        return dict(read_tensors(first).metadata) if first.suffix == ".safetensors" else {}

    def weights(self, entry: str | None = None) -> Weights:
        tensors: dict[str, LazyTensor] = {}
        for path, names in self._shards().items():
            tensors |= self._tensors(path, names)
        return Weights(tensors)

    def checks(self) -> Sequence[Check]:
        return [partial(self._check, path, names) for path, names in self._shards().items()]

    def files(self) -> list[Location]:
        return sorted(path for path in self.folder.iterdir() if path.is_file())

    def _shards(self) -> dict[Location, list[str]]:
        if self.path_of_weights.suffix != ".json":
            return {self.path_of_weights: []}
        if not isinstance(places := read_object(self.path_of_weights).get("weight_map"), dict):
            problem = "has no weight_map" if self.path_of_weights.exists() else "is missing"
            raise DamagedError(f"{self.path_of_weights} {problem}")
        shards: dict[Location, list[str]] = {}
        for name, file in places.items():
            shards.setdefault(inside(self.folder, file, self.path_of_weights), []).append(name)
        return shards

    def _check(self, path: Location, names: list[str]) -> None:
        if path.suffix != ".safetensors":
            check_archive(path)
        check_placeholders(self._tensors(path, names), path)

    def _tensors(self, path: Location, names: list[str]) -> dict[str, LazyTensor]:
        data = read_tensors(path) if path.suffix == ".safetensors" else load_archive(path)
        for key in ("state_dict", "model", "module"):  # as people write them by hand
            if isinstance(data, dict) and isinstance(data.get(key), dict):
                data = data[key]
        items = data.items() if isinstance(data, dict) else ()
        tensors = {
            name: value
            for name, value in items
            if isinstance(value, LazyTensor) and type(name) is str
        }
        if not tensors:
            raise CheckpointError(f"{path} holds no weights; name a model's state dict")
        if missing := [name for name in names if name not in tensors]:
            raise DamagedError(
                f"{path} lacks {listing(missing)}, which {self.path_of_weights.name} lists"
            )
        return tensors
