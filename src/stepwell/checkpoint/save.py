"""The steps of a save, which `Checkpoints.save` takes in turn. All ranks take each of them."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

import torch
from torch import nn

from stepwell.checkpoint.entries.base import Entry
from stepwell.checkpoint.entries.deepspeed import ZeroEntry
from stepwell.checkpoint.entries.optimizer import OptimizerEntry, StepperEntry
from stepwell.checkpoint.entries.state import check_loaded, parameter_names
from stepwell.checkpoint.format.shards import DIFFERENCES
from stepwell.checkpoint.format.tensors import Files, stream_of
from stepwell.checkpoint.format.text import dump_json
from stepwell.checkpoint.format.values import too_deep
from stepwell.checkpoint.layouts.base import displaced_file
from stepwell.checkpoint.native import NativeRun
from stepwell.checkpoint.plan import Digests, SavePlan, describe, plans_for, still_holds
from stepwell.checkpoint.stored import LazyFiles
from stepwell.checkpoint.stores.base import Store
from stepwell.checkpoint.stores.manifest import Manifest, Records
from stepwell.checkpoint.stores.paths import StoreError, check_new_name
from stepwell.checkpoint.stores.urls import store_at
from stepwell.checkpoint.writer import Writer
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.replicas import Sides, compare
from stepwell.errors import CheckpointError, TrainingError
from stepwell.logs import history
from stepwell.runtime.state.placement import wait_for_kernels

_NOT_WEIGHTS = re.compile(r"(^|/)(state/|generators\.)")
_RESERVED = re.compile(
    r"\.*|manifest\.json|generators\.(json|safetensors)|(state|weights|shards|ranks|layouts)(/.*)?"
)


@dataclass(frozen=True)
class Draft:
    """One rank's part of a checkpoint, not yet written."""

    manifest: Manifest
    """Its list of files is still empty."""
    files: Files
    progress: Mapping[str, object]
    rows: list[bytes] | None
    """With `progress` these make `trainer_state.json`, if this rank is to write it."""
    engine: ZeroEntry | None
    consolidate: bool
    went_on_from: int
    """The step that the run last saved or resumed."""
    copied: Future[None] | None = None
    """In a background save, the tensors of `files` have their values once this is done."""


def checked_step(step: int, earliest: int) -> int:
    try:
        step = operator.index(step)
    except TypeError:
        raise CheckpointError(f"step={step!r} is not a whole number; give one") from None
    if step < earliest:
        raise CheckpointError(
            f"cannot save step {step}, which is before step {earliest}; to go back, resume() an "
            "earlier checkpoint"
        )
    return step


def is_reserved(name: str) -> bool:
    """Whether only stepwell's own files have this path within a checkpoint."""
    return _RESERVED.fullmatch(name) is not None


def collect(
    entries: Mapping[str, Entry], beside: Mapping[str, bytes], extra: Mapping[str, bytes]
) -> tuple[Files, Files]:
    """The files that the ranks share, and this rank's own. The tensors are the live ones.

    `extra` are the user's files, which take the place of any that have their names.
    """
    check_loaded(entries)
    shared, own = Files(beside), Files()
    for entry in entries.values():
        try:
            (own if entry.per_rank else shared).update(entry.collect())
        except RecursionError as cause:
            raise too_deep(repr(entry.name)) from cause
    for name in extra:
        check_new_name(name)
        if PurePosixPath(name).as_posix() != name or is_reserved(name):
            raise CheckpointError(f"{name!r} cannot name a file here; give a plain name")
        if not isinstance(ours := shared.pop(name, b""), bytes):
            shared[displaced_file(name)] = ours
    return shared, own


def divide(
    step: int, shared: Files, earlier: SavePlan, entries: Mapping[str, Entry], ranks: Ranks
) -> tuple[SavePlan, TrainingError | None]:
    """This rank's plan, which is the `earlier` one while that holds.

    Also the error that ends the run once it is saved, if trained parameters differ between ranks.
    """
    description = ranks.each(partial(describe, shared, ranks.topology, alone=ranks.size == 1))
    if ranks.decide((step, earlier.digests(description)), _agree):
        return earlier, None
    plan, error = ranks.exchange(description, plans_for), None
    if plan.has_differences:
        record, error = _differences(entries, ranks)
        plan.indices |= {} if ranks.rank else {DIFFERENCES: dump_json(record, DIFFERENCES)}
    plan.contents = None if error else description.contents
    return plan, error


def commit(draft: Draft, writer: Writer, ranks: Ranks) -> None:
    """Each rank writes its files where no reader looks, and rank 0 publishes them."""
    step, store, key = draft.manifest.step, writer.store, None
    try:
        key = ranks.first(partial(writer.begin, step, draft.went_on_from))
        records, not_finite = ranks.each(partial(_write_draft, writer, key, draft))
        if draft.engine is not None:
            records |= ranks.each(partial(draft.engine.write, store, key, step))
        ranks.decide((key, records, not_finite), partial(_publish, draft, writer, key))
    except Exception as cause:
        if key is not None and not ranks.rank:
            writer.abandon()
        if not isinstance(cause, OSError | StoreError):
            raise
        reason = (cause.strerror if isinstance(cause, OSError) else None) or cause
        raise CheckpointError(
            f"cannot save {store.root}/checkpoint-{step}: {reason}. Earlier checkpoints are "
            "whole; make room or mend the folder, then save or resume again"
        ) from cause


def _agree(reports: list[tuple[int, Digests]]) -> bool:
    if len(set(steps := [step for step, _ in reports])) > 1:
        raise CheckpointError(f"the ranks are saving steps {steps}; give all the same one")
    return still_holds([digests for _, digests in reports])


def _differences(
    entries: Mapping[str, Entry], ranks: Ranks
) -> tuple[dict[str, object], TrainingError | None]:
    """Which parameters are meant to differ, and which are not. Buffers may differ freely."""
    targets = {name: each.target for name, each in entries.items()}
    modules = {name: each for name, each in targets.items() if isinstance(each, nn.Module)}
    trained = {name: e.target.model for name, e in entries.items() if isinstance(e, StepperEntry)}
    names = parameter_names(modules)
    names |= {param: name for param, name in parameter_names(trained).items() if param not in names}
    optimizers = [each.optimizer for each in entries.values() if isinstance(each, OptimizerEntry)]
    topology = ranks.topology.including(names)

    def compared() -> tuple[dict[str, Sides], TrainingError | None]:
        with closing(topology.side_group()) as group:
            wait_for_kernels(names)
            return compare(names, optimizers, topology, group)

    diverged, error = ranks.each(compared)
    kinds = {name: topology.kind(param) for param, name in names.items()}
    own = ranks.decide((topology.stage, kinds), _meant_to_differ)
    return {"stages": topology.stages, "own": own, "diverged": list(diverged)}, error


def _meant_to_differ(reports: Sequence[tuple[int, Mapping[str, str]]]) -> list[str]:
    stages, own = defaultdict[str, set[int]](set), set()
    for stage, kinds in reports:
        for name, kind in kinds.items():
            stages[name].add(stage)
            if kind == "per_rank" or len(stages[name]) > 1:
                own.add(name)
    return sorted(own)


def _write_draft(writer: Writer, key: str, draft: Draft) -> tuple[Records, int]:
    """Also how many of the modules' tensors are not finite."""
    if draft.copied is not None:
        draft.copied.result()
    records = _write(writer.store, key, draft.files)
    if draft.rows is not None:
        blocks = history.file_of({**draft.progress, **writer.best_with(draft.manifest)}, draft.rows)
        records[history.NAME] = writer.store.write(key, history.NAME, blocks)
    files = (each for name, each in draft.files.items() if not _NOT_WEIGHTS.search(name))
    weights = (t for each in files if not isinstance(each, bytes) for t in each.values())
    ends = [
        torch.stack(torch.aminmax(tensor.detach()))
        for tensor in weights
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
    ]
    return records, sum(not all(map(math.isfinite, each.tolist())) for each in ends)


def _write(store: Store, key: str, files: Files | LazyFiles) -> Records:
    return {name: store.write(key, name, *stream_of(content)) for name, content in files.items()}


def _publish(draft: Draft, writer: Writer, key: str, parts: list[tuple[str, Records, int]]) -> None:
    if not all(isinstance(part, tuple) and part[0] == key for part in parts):
        raise CheckpointError(
            "the ranks are not in the same save, as when some were interrupted. Committed "
            "checkpoints are whole; restart the run"
        )
    records = {name: record for _, theirs, _ in parts for name, record in theirs.items()}
    if draft.consolidate:  # streamed from the shards in the store, so no rank gathers the weights
        staged = store_at(writer.store.root / key)
        saved = NativeRun(staged.snapshot(replace(draft.manifest, files={**records}), lambda: True))
        for name in saved.modules:
            whole = saved.module(name).consolidated()
            records |= _write(writer.store, key, {n: whole[n] for n in whole if n not in records})
    not_finite = sum(count for _, _, count in parts)
    writer.publish(key, replace(draft.manifest, files=records, not_finite=not_finite))
