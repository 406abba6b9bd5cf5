"""Finding the recipe within a config, and telling whose spelling it has."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepwell.dialects.base import Dialect
from stepwell.dialects.deepspeed import DeepSpeed
from stepwell.dialects.hf.axolotl import Axolotl
from stepwell.dialects.hf.llamafactory import LlamaFactory
from stepwell.dialects.hf.maxent_grpo import MaxentGRPO
from stepwell.dialects.hparams import HParams
from stepwell.dialects.specforge import SpecForge
from stepwell.dialects.torchtitan import Torchtitan
from stepwell.dialects.verl.base import Verl
from stepwell.dialects.verl.fsdp import VerlFSDP
from stepwell.dialects.verl.megatron import VerlMegatron
from stepwell.dialects.verl.torchtitan import VerlTorchtitan
from stepwell.dialects.verl.veomni import VerlVeOmni
from stepwell.errors import RecipeError, suggestion

NATIVE = "stepwell"

# In the order in which they are tried: the one with the more telling keys first.
DIALECTS: dict[str, type[Dialect]] = {
    each.dialect: each
    for each in (
        *(VerlMegatron, VerlVeOmni, VerlTorchtitan, VerlFSDP, DeepSpeed, Torchtitan),
        *(HParams, SpecForge, MaxentGRPO, Axolotl, LlamaFactory),
    )
}

Path = tuple[str, ...]


def checked_name(dialect: str) -> str:
    name, names = dialect.strip().lower().replace("_", "-"), [NATIVE, *DIALECTS]
    if name not in names:
        raise RecipeError(f"the dialect {dialect!r} is unknown; {suggestion(name, names)}")
    return name


def locate(data: Mapping[str, Any], dialect: str | None, within: Path) -> tuple[Path, str]:
    """The path of the one block in `data`, and its dialect. By default, `data` is native."""
    found = dict(_blocks(data, (), dialect))
    if len(found) > 1:
        choices = ", ".join(f"{'.'.join(within + path)} ({name})" for path, name in found.items())
        raise RecipeError(
            f"there are several optimizer blocks: {choices}; pick one with section= (--section)"
        )
    path, name = found.popitem() if found else ((), NATIVE)
    return path, dialect or name


def detect(block: Mapping[str, Any]) -> str | None:
    if name := next((name for name, each in DIALECTS.items() if each.recognises(block)), None):
        return name
    sections = (isinstance(block.get(key), dict) for key in ("optimizer", "schedule", "clip"))
    return NATIVE if any(sections) else None


def _blocks(data: Mapping[str, Any], path: Path, wanted: str | None) -> Iterator[tuple[Path, str]]:
    name = detect(data)
    if name is None and wanted in DIALECTS and not path:
        kind = DIALECTS[wanted]
        has_keys = not kind.model_fields.keys().isdisjoint(kind.prepared(dict(data)))
        name = wanted if has_keys else None
    if name is not None and not _holds_verls(data):
        yield path, name
        return
    inner = [
        block
        for key, value in data.items()
        if isinstance(value, dict)
        for block in _blocks(value, (*path, key), wanted)
    ]
    # A whole verl config has other keys that look like a trainer's, as in its rollout settings.
    verls = [block for block in inner if block[1].startswith("verl")]
    yield from verls or inner


def _holds_verls(data: Mapping[str, Any]) -> bool:
    optim, kinds = data.get("optim"), [k for k in DIALECTS.values() if issubclass(k, Verl)]
    return isinstance(optim, dict) and any(kind.recognises(optim) for kind in kinds)
