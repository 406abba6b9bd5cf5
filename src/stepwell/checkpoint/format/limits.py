"""The most that the text in a checkpoint may hold. A file past its limit is refused unread."""

MANIFEST_BYTES = 64 * 2**20
HEADER_BYTES = 100_000_000
"""Of a safetensors file, as that library has it."""
INDEX_BYTES = 256 * 2**20
"""An index of shards, or a config."""
STATE_BYTES = 2**30
"""An entry's JSON, or `trainer_state.json`."""
NESTING = 100
"""Levels of containers in a state dict, a config or an index."""
