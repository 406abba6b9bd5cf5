"""A module's weights and buffers, under canonical names, with tied tensors written once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stepwell.checkpoint.entries import Files, Restore, read_state, state_files
from stepwell.checkpoint.huggingface import as_pretrained, config_files
from stepwell.checkpoint.tensors import DTYPE_CODES, check_storable, open_tensors
from stepwell.errors import CheckpointError, listing
from stepwell.names import canonical, unwrap


@dataclass(frozen=True)
class ModuleEntry:
    kind: ClassVar[str] = "module"
    name: str
    target: nn.Module
    cast: bool = False
    """Whether saved tensors may have another dtype than the module's."""

    @property
    def _weights_file(self) -> str:
        return "model.safetensors" if self.name == "model" else f"weights/{self.name}.safetensors"

    def files(self) -> Files:
        module = unwrap(self.target)
        pretrained = as_pretrained(module) if self.name == "model" else None
        # from_pretrained only fills in a tied tensor that the config knows of.
        share = pretrained is None or pretrained.config.to_dict().get("tie_word_embeddings", True)
        tensors: dict[str, Tensor] = {}
        first_names: dict[object, str] = {}
        aliases, extra = {}, {}
        for key, value in module.state_dict().items():
            name = canonical(key)
            if _is_extra(name, value):
                extra[name] = value
                continue
            check_storable({name: value}, self.name)
            place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if share and value.numel() and first_names.setdefault(place, name) != name:
                aliases[name] = first_names[place]
            else:
                tensors[name] = value
        return {
            self._weights_file: tensors,
            **state_files(f"state/{self.name}", {"aliases": aliases, "extra": extra}),
            **({} if pretrained is None else config_files(pretrained)),
        }

    def prepare(self, folder: Path) -> Restore:
        module, path = unwrap(self.target), folder / self._weights_file
        notes = read_state(folder, f"state/{self.name}")
        live = module.state_dict()
        with open_tensors(path) as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            saved = {key: (s.get_shape(), s.get_dtype()) for key, s in slices.items()}
        saved |= {alias: saved[first] for alias, first in notes["aliases"].items()}
        self._check({canonical(key): value for key, value in live.items()}, saved, notes["extra"])

        @torch.no_grad()
        def restore() -> None:
            # One tensor at a time goes into place. load_state_dict then has nothing left to copy,
            # but runs the module's hooks and takes its extra state.
            with open_tensors(path) as file:
                for key, value in live.items():
                    name = canonical(key)
                    if name in notes["extra"]:
                        live[key] = notes["extra"][name]
                    else:
                        value.copy_(file.get_tensor(notes["aliases"].get(name, name)))
            module.load_state_dict(live)

        return restore

    def _check(
        self, live: dict[str, Any], saved: dict[str, tuple[list[int], str]], extra: dict[str, Any]
    ) -> None:
        problems = []
        if missing := [name for name in live if name not in saved and name not in extra]:
            problems.append(f"it lacks {listing(missing)}")
        if surplus := [name for name in (*saved, *extra) if name not in live]:
            problems.append(f"it also has {listing(surplus)}")
        shared = {name: live[name] for name in saved if name in live}
        if shapes := [
            f"{name} is {saved[name][0]}, not {list(tensor.shape)}"
            for name, tensor in shared.items()
            if saved[name][0] != list(tensor.shape)
        ]:
            problems.append(listing(shapes, most=2))
        if problems:
            raise CheckpointError(f"{'; '.join(problems)}; was it saved from another model?")
        for name, tensor in shared.items():
            if tensor.is_meta:
                raise CheckpointError(f"{name} is on the meta device; call to_empty() first")
            if not self.cast and saved[name][1] != DTYPE_CODES.get(tensor.dtype):
                raise CheckpointError(
                    f"{name} was saved as {saved[name][1]}, and is now {tensor.dtype}; use the "
                    "same dtype, or start a new run from these weights with weights_only=True"
                )


def _is_extra(name: str, value: object) -> bool:
    """`get_extra_state` may give anything, even a tensor whose shape changes."""
    return name.rpartition(".")[2] == "_extra_state" or not isinstance(value, Tensor)
