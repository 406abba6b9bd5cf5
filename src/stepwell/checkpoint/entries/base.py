"""What a handler does: it turns one entry of a run's state into files, and back."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor, nn

from stepwell.checkpoint.format import limits
from stepwell.checkpoint.format.tensors import Files, check_storable
from stepwell.checkpoint.format.values import encode
from stepwell.checkpoint.native import NativeReader
from stepwell.errors import CheckpointError
from stepwell.names import named_parameters

Restore = Callable[[], object]


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Entry(Protocol):
    kind: ClassVar[str]
    per_rank: ClassVar[bool]
    """Whether each rank writes its own. If not, all give the same files, and share the writing."""

    def files(self) -> Files:
        """What to write. The tensors are the live ones, not copies."""

    def prepare(self, saved: NativeReader) -> Restore:
        """Check the saved state, changing nothing. The result puts it in place."""


def state_files(stem: str, state: object) -> Files:
    """`stem`.json, and `stem`.safetensors if there are tensors."""
    name = Path(stem).name
    data, tensors = encode(state, name)
    check_storable(tensors, name)
    if len(text := json.dumps(data, allow_nan=False).encode()) > limits.STATE_BYTES:
        raise CheckpointError(
            f"cannot save {name!r}: without its tensors it takes {len(text):,} bytes, over the "
            f"limit of {limits.STATE_BYTES:,}; have state_dict() give large arrays as tensors"
        )
    files: Files = {f"{stem}.json": text}
    if tensors:
        files[f"{stem}.safetensors"] = tensors
    return files


def parameter_names(modules: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    """Names across all of a state's modules: "fc.bias" in "model", "critic:fc.bias" in "critic"."""
    names: dict[Tensor, str] = {}
    for entry in sorted(modules, key=lambda entry: (entry != "model", entry)):
        for name, param in named_parameters(modules[entry]):
            names.setdefault(param, name if entry == "model" else f"{entry}:{name}")
    return names
