"""The commit, the same on every store. Each rank writes its part, and rank 0 publishes it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stepwell.checkpoint.draft import Draft
from stepwell.checkpoint.format.tensors import Files, serialised
from stepwell.checkpoint.native import NativeReader
from stepwell.checkpoint.stored import LazyFiles, StoredModule
from stepwell.checkpoint.stores.base import Staging
from stepwell.checkpoint.stores.manifest import FileRecord, Manifest
from stepwell.checkpoint.stores.paths import StoreError
from stepwell.checkpoint.stores.snapshot import Snapshot
from stepwell.checkpoint.writer import Writer
from stepwell.distributed.ranks import Ranks
from stepwell.errors import CheckpointError
from stepwell.logs import history

Records = dict[str, FileRecord]


def commit(draft: Draft, writer: Writer, ranks: Ranks, then: Callable[[], None]) -> None:
    """All ranks call this. They call `then` after the commit, while rank 0 is still the writer."""
    step = draft.manifest.step
    began = False

    def write_and_publish() -> None:
        nonlocal began
        began = True
        try:
            name = ranks.first(lambda: writer.begin(step))
            staging = writer.store.staging(name)
            records = _from_all(ranks, name, lambda: _write(staging, draft))
            if engine := draft.engine:
                records |= _from_all(ranks, name, lambda: engine.write(staging, step))
            ranks.first(lambda: writer.publish(name, _completed(draft, staging, records)))
        except Exception:
            if not ranks.rank:
                writer.abandon()
            raise
        ranks.each(then)

    def lead() -> None:
        try:
            writer.changing(write_and_publish)
        except CheckpointError as refusal:
            if not began:  # the other ranks are waiting for the staging folder's name
                ranks.first(partial(_raise, refusal))
            raise

    try:
        write_and_publish() if ranks.rank else lead()
    except (OSError, StoreError) as cause:
        reason = (cause.strerror if isinstance(cause, OSError) else None) or cause
        raise CheckpointError(
            f"cannot save {writer.store.root}/checkpoint-{step}: {reason}. Earlier checkpoints are "
            "whole; make room or mend the folder, then save or resume again"
        ) from cause


def _raise(error: Exception) -> None:
    raise error


def _from_all(ranks: Ranks, name: str, write: Callable[[], Records]) -> Records:
    parts = ranks.each(lambda: (name, write()))
    if not all(isinstance(part, tuple) and part[0] == name for part in parts):
        raise CheckpointError(
            "the ranks are not in the same save, as when some were interrupted. Committed "
            "checkpoints are whole; restart the run"
        )
    return {file: record for _, records in parts for file, record in records.items()}


def _write_files(staging: Staging, files: Files | LazyFiles) -> Records:
    records = {}
    for name, content in files.items():
        if isinstance(content, bytes):
            records[name] = staging.write(name, [content], len(content))
        else:
            size = sum(tensor.nbytes for tensor in content.values())
            records[name] = staging.write(name, serialised(content), size)
    return records


def _write(staging: Staging, draft: Draft) -> Records:
    records = _write_files(staging, draft.files)
    if draft.history:
        records[history.NAME] = staging.write(history.NAME, draft.history)
    return records


def _completed(draft: Draft, staging: Staging, records: Records) -> Manifest:
    manifest = replace(draft.manifest, files=records)
    if draft.consolidate:
        saved = NativeReader(Snapshot(staging.folder, manifest))
        return replace(manifest, files=records | _consolidated(saved, staging))
    return manifest


def _consolidated(saved: NativeReader, staging: Staging) -> Records:
    """Whole weights, streamed from the shards in the store, so that no rank has to gather them."""
    records: Records = {}
    for entry, kind in saved.manifest.entries.items():
        if kind == "module":
            records |= _write_files(staging, StoredModule(saved, entry).consolidated())
    return records
