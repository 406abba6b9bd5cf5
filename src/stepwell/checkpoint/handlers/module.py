"""Saving a module's weights and buffers, under canonical names, with tied tensors written once."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from stepwell.checkpoint.format.tensors import Files, check_storable
from stepwell.checkpoint.handlers.base import Restore, state_files
from stepwell.checkpoint.layouts.peft import (
    adapter_config,
    adapter_keys,
    as_peft,
    fingerprint,
    frozen_names,
)
from stepwell.checkpoint.layouts.transformers import (
    ADAPTER_WEIGHTS,
    WEIGHTS,
    as_pretrained,
    config_files,
)
from stepwell.checkpoint.load_weights import is_extra, live_state, prepare_weights
from stepwell.checkpoint.readers.native import NativeReader
from stepwell.distributed.shards import is_dtensor, shape_of
from stepwell.errors import CheckpointError, listing
from stepwell.names import canonical, unwrap


@dataclass(frozen=True)
class ModuleEntry:
    kind: ClassVar[str] = "module"
    per_rank: ClassVar[bool] = False
    name: str
    target: nn.Module
    trainable_only: bool | None = None
    """By default, for a PEFT model."""
    in_engine: bool = False
    """Whether DeepSpeed runs it. Under ZeRO-3 the weights are then only in the engine's shards."""

    def files(self) -> Files:
        module, is_main = unwrap(self.target), self.name == "model"
        state = live_state(module)
        extra = {canonical(key): value for key, value in state.items() if is_extra(key, value)}
        live = {canonical(key): value for key, value in state.items() if not is_extra(key, value)}
        hollow = [name for name, tensor in live.items() if shape_of(tensor) != tensor.shape]
        if hollow and not self.in_engine:
            raise CheckpointError(
                f"cannot save {self.name!r}: {listing(hollow)} are ZeRO-3's empty placeholders; "
                "put the Stepper or the DeepSpeed engine in the state"
            )
        peft = as_peft(module) if is_main and self.trainable_only is not False else None
        keys = adapter_keys(peft, state) if peft else {}
        partial = bool(self.trainable_only or peft)
        frozen = frozen_names(module, state) - {*keys, *extra} if partial and not hollow else set()

        pretrained = as_pretrained(module) if is_main and not partial else None
        # from_pretrained only fills in a tied tensor that the config knows of.
        share = pretrained is None or pretrained.config.to_dict().get("tie_word_embeddings", True)
        rest = {name: t for name, t in live.items() if name not in frozen and name not in keys}
        aliases = _aliases(rest) if share else {}
        main = WEIGHTS if is_main and not partial else f"weights/{self.name}.safetensors"
        names = {
            main: {name: name for name in rest if name not in aliases},
            ADAPTER_WEIGHTS: {key: name for name, key in keys.items()},
        }
        notes: dict[str, Any] = {"aliases": aliases | keys, "extra": extra}
        files: Files = {} if pretrained is None else {**config_files(pretrained)}
        if peft:
            files["adapter_config.json"] = adapter_config(peft)
        if frozen:
            notes["frozen"] = {name: fingerprint(live[name]) for name in sorted(frozen)}
        if hollow:
            notes["in_engine"] = names[main] | names[ADAPTER_WEIGHTS]
        else:
            check_storable(live, self.name)
            chosen = {file: keys for file, keys in names.items() if keys or file == WEIGHTS}
            files |= {f: {key: live[name] for key, name in chosen[f].items()} for f in chosen}
        return files | state_files(f"state/{self.name}", notes)

    def prepare(self, saved: NativeReader, *, weights_only: bool = False) -> Restore:
        restore = prepare_weights(self.target, saved.weights(self.name), exact=not weights_only)
        return (lambda: None) if self.in_engine and not weights_only else restore


def _aliases(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each name but the first of a tied tensor, that first one."""
    first_names: dict[object, str] = {}
    aliases = {}
    for name, tensor in tensors.items():
        place: object = id(tensor)
        if tensor.numel() and not is_dtensor(tensor):
            place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if first_names.setdefault(place, name) != name:
            aliases[name] = first_names[place]
    return aliases
