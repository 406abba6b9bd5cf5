"""The JSON in a checkpoint, and its limits. Readers and writers go by the same ones."""

import json
from typing import Any

from stepwell.checkpoint.stores.paths import DamagedError, Location
from stepwell.checkpoint.stores.reading import read_limited
from stepwell.errors import CheckpointError

INDEX_BYTES = 256 * 2**20
"""An index of shards, a layout or a config."""
STATE_BYTES = 2**30
"""An entry's JSON, or `trainer_state.json`."""
NESTING = 100
"""Levels of containers in a state dict, a config or an index."""


def dump_json(data: object, name: str, *, is_state: bool = False) -> bytes:
    """`data` as the file `name`, unless `load_json` would refuse that."""
    try:
        text = json.dumps(data, allow_nan=not is_state).encode()
    except ValueError as cause:
        raise CheckpointError(f"cannot save {name}: {cause}") from cause
    if len(text) > (limit := STATE_BYTES if is_state else INDEX_BYTES):
        raise CheckpointError(
            f"cannot save {name}: without its tensors it takes {len(text):,} bytes, over the "
            f"limit of {limit:,}; have state_dict() give large arrays as a few tensors"
        )
    return text


def load_json(path: Location, *, is_state: bool = False) -> Any:
    """Files that stepwell writes. In a state, one container may take three levels of JSON."""
    return parse_json(read_limited(path, STATE_BYTES if is_state else INDEX_BYTES), path)


def parse_json(text: bytes, path: Location) -> Any:
    try:
        return json.loads(text)
    except ValueError as cause:
        raise DamagedError(f"{path} cannot be read as JSON ({cause})") from cause
    except RecursionError:
        raise _too_deep(path) from None


def read_object(path: Location, *, is_state: bool = False) -> dict[str, Any]:
    """A config, an index or a Trainer's state. Empty if there is no such file."""
    data = load_json(path, is_state=is_state) if path.is_file() else {}
    if not isinstance(data, dict):
        raise DamagedError(f"{path} holds no JSON object")
    level: list[Any] = [data]
    for _ in range(NESTING):
        items = (x for each in level for x in (each.values() if type(each) is dict else each))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise _too_deep(path)
    return data


def _too_deep(path: Location) -> DamagedError:
    return DamagedError(f"{path} is nested too deeply: over {NESTING} levels")
