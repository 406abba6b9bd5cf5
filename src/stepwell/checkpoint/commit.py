"""Writing one checkpoint. Each rank writes its part, and rank 0 commits once all have."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from stepwell.checkpoint.format import manifest as manifests
from stepwell.checkpoint.format.manifest import FileRecord, Manifest
from stepwell.checkpoint.format.shards import is_sharded
from stepwell.checkpoint.format.tensors import Files, serialised
from stepwell.checkpoint.handlers.deepspeed import ZeroEntry
from stepwell.checkpoint.layouts.transformers import ADAPTER_WEIGHTS, WEIGHTS
from stepwell.checkpoint.ranks import Ranks
from stepwell.checkpoint.readers.native import NativeReader
from stepwell.checkpoint.stores.posix import RunFolder, adopt_file, write_file
from stepwell.errors import CheckpointError


@dataclass(frozen=True)
class Draft:
    manifest: Manifest
    """Without its files."""
    files: Files
    """This rank's."""
    engine: ZeroEntry | None
    consolidate: bool


def commit(draft: Draft, run: RunFolder, ranks: Ranks) -> None:
    step = draft.manifest.step
    try:
        with ExitStack() as cleanup:
            if not ranks.rank:
                cleanup.callback(run.tidy)
            folder = ranks.first(lambda: run.begin(step))
            records = _merged(ranks.each(lambda: _write(folder, draft.files)))
            if engine := draft.engine:
                records |= _merged(ranks.each(lambda: _write_engine(folder, engine, step)))
            ranks.first(lambda: _finish(draft, folder, records, run))
    except OSError as cause:
        raise CheckpointError(
            f"cannot save {run.path(step)}: {cause.strerror or cause}. Earlier checkpoints are "
            "whole; make room or mend the folder, then save or resume again"
        ) from cause


def _write(folder: Path, files: Files) -> dict[str, FileRecord]:
    if not folder.is_dir():
        raise CheckpointError(
            f"this rank cannot see {folder}, which rank 0 made; all need one file system"
        )
    records = {}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        blocks = [content] if isinstance(content, bytes) else serialised(content)
        records[name] = write_file(folder / name, blocks)
    return records


def _write_engine(folder: Path, engine: ZeroEntry, step: int) -> dict[str, FileRecord]:
    return {name: adopt_file(folder / name) for name in engine.write(folder, step)}


def _finish(draft: Draft, folder: Path, records: dict[str, FileRecord], run: RunFolder) -> None:
    manifest = replace(draft.manifest, files=records)
    if draft.engine:  # DeepSpeed's own tools look for this
        records["latest"] = write_file(folder / "latest", [b"global_step%d" % manifest.step])
    if draft.consolidate and manifest.entries.get("model") == "module":
        records |= _consolidated(folder, manifest)
    write_file(folder / manifests.NAME, [manifest.to_bytes()])
    run.publish(manifest.step, folder)


def _consolidated(folder: Path, manifest: Manifest) -> dict[str, FileRecord]:
    """Whole weights, streamed from the shards on disk, so that no rank has to gather them."""
    saved = NativeReader(folder)
    saved.manifest = manifest
    name = ADAPTER_WEIGHTS if "adapter_config.json" in manifest.files else WEIGHTS
    if is_sharded(name, manifest.files):
        return {name: write_file(folder / name, serialised(saved.tensors(name)))}
    if "in_engine" not in saved.state("state/model"):
        return {}
    weights = saved.weights()
    own = set(weights.aliases.values()) if name == ADAPTER_WEIGHTS else weights.tensors.keys()
    tensors = {key: tensor for key, tensor in weights.tensors.items() if key in own}
    return {name: write_file(folder / name, serialised(tensors))}


def _merged(records: list[dict[str, FileRecord]]) -> dict[str, FileRecord]:
    return {name: record for each in records for name, record in each.items()}
