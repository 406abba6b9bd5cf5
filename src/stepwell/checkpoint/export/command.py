"""`export_checkpoint`: its options, which checkpoints it reads, and writing the result."""

from collections.abc import Mapping
from typing import Literal

import torch

from stepwell.checkpoint.discovery import (
    best_of,
    checkpoints_in,
    find_checkpoint,
    newest_of,
    retry_read,
)
from stepwell.checkpoint.export.merge import merged
from stepwell.checkpoint.export.model import (
    Model,
    averaged,
    for_evaluation,
    read_model,
    with_ema,
)
from stepwell.checkpoint.export.trainer import trainer_files
from stepwell.checkpoint.format.lazy import is_castable
from stepwell.checkpoint.format.tensors import Stream
from stepwell.checkpoint.layouts.base import MAX_SHARD_SIZE
from stepwell.checkpoint.saved import SavedRun
from stepwell.checkpoint.stores.paths import Location
from stepwell.checkpoint.stores.reading import untrusted
from stepwell.checkpoint.stores.urls import Address, StorageOptions, locate, store_at
from stepwell.errors import CheckpointError, listing, suggestion

_TARGETS = ("pretrained", "trainer")


def export_checkpoint(
    path: Address,
    out: Address,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int = MAX_SHARD_SIZE,
    to: Literal["pretrained", "trainer"] = "pretrained",
    entry: str | None = None,
    best: bool = False,
    ema: bool = False,
    average: int | None = None,
    merge_lora: bool = False,
    base: Address | None = None,
    trust_remote_code: bool = False,
    storage_options: StorageOptions | None = None,
) -> list[Location]:
    """Write a checkpoint's model to a new folder, in the form that its own library saves.

    Args:
        path: A checkpoint, or a run's folder, from which the newest checkpoint is taken.
        out: A new or empty folder, or its URL.
        dtype: The dtype to write, cast from the master weights. By default, the model's own.
        max_shard_size: The most bytes in one file of weights. A larger tensor gets its own file.
        to: "pretrained" writes what `from_pretrained` opens. "trainer" adds the optimizer's
            moments, the schedule and the random generators, so that the stock Trainer can resume.
        entry: The name in the state of the module to export. By default "model", or the only one.
        best: Take the run's best checkpoint in place of the newest.
        ema: Take the optimizer's EMA of the weights. A schedule-free average is taken unasked.
        average: Take the mean of this many checkpoints, ending with the one that `path` gives.
        merge_lora: Write the base model with the adapter merged into it.
        base: The base model's folder for `merge_lora`. By default, the adapter's config names it.
        trust_remote_code: Let `merge_lora` run the code that is in the base model's folder.
        storage_options: The endpoint and credentials for URLs, as `Checkpoints` takes them.

    Returns:
        The files that were written.
    """
    if to not in _TARGETS:
        raise CheckpointError(f"cannot export to {to!r}; {suggestion(str(to), _TARGETS)}")
    if dtype is not None and not is_castable(dtype):
        raise CheckpointError(f"cannot export as {dtype}; give a floating-point dtype")
    if average is not None and (type(average) is not int or average < 1):
        raise CheckpointError(f"average={average!r} is no number of checkpoints; give 1 or more")
    if best and average:
        raise CheckpointError("--best and --average each choose checkpoints; give one of them")
    if to == "trainer" and (ema or average or merge_lora):
        raise CheckpointError(
            "the optimizer's state does not go with averaged or merged weights; export those "
            "without --to trainer"
        )
    if base is not None and not merge_lora:
        raise CheckpointError("a base is needed only to merge an adapter; add --merge-lora")
    source, target = locate(path, storage_options), locate(out, storage_options)
    store_at(target).check_vacant()

    def export() -> list[Location]:
        saved = find_checkpoint(_best(source) if best else newest_of(source), "weights")
        assert saved is not None
        with untrusted(saved.path):
            runs = [*_before(saved, (average or 1) - 1), saved]
            models = [read_model(each, entry, weights_only=to != "trainer") for each in runs]
            if to != "trainer":
                models = [with_ema(each) if ema else for_evaluation(each) for each in models]
            model = averaged(models) if len(models) > 1 else models[0]
            if merge_lora:
                place = None if base is None else locate(base, storage_options)
                model = merged(model, place, trust_remote_code=trust_remote_code)
            _check_complete(model)
            write = trainer_files if to == "trainer" else Model.files
            _write(target, files := write(model, dtype, max_shard_size))
        return [target / name for name in sorted(files)]

    return retry_read(export)


def _best(run: Location) -> Location:
    if (found := best_of(run)) is None:
        raise CheckpointError(
            f"{run} records no best checkpoint; give the folder of a run that had keep_best, or "
            "pick a checkpoint by the metrics that inspect shows"
        )
    return found


def _before(saved: SavedRun, count: int) -> list[SavedRun]:
    """The `count` checkpoints of the same run that precede `saved`, oldest first."""
    if not count:
        return []
    paths = checkpoints_in(saved.path.parent)
    earlier = paths[: paths.index(saved.path)] if saved.path in paths else []
    if len(earlier) < count:
        raise CheckpointError(
            f"cannot average {count + 1} checkpoints, as there are only {len(earlier) + 1} up to "
            f"{saved.path}; average fewer, or keep more"
        )
    return [each for path in earlier[-count:] if (each := find_checkpoint(path, "weights"))]


def _check_complete(model: Model) -> None:
    if model.notes.get("frozen") and not model.layout.is_adapter:
        raise CheckpointError(
            f"{model.saved.folder} holds only the trained weights; resume it into the model, and "
            "save that with trainable_only=False"
        )
    if beyond := model.notes.get("beyond_adapter"):
        raise CheckpointError(
            f"the base's {listing(beyond)} changed in training, and an adapter's file has no place "
            "for that; export with --merge-lora"
        )


def _write(target: Location, files: Mapping[str, Stream]) -> None:
    """Files may appear one by one, so those that readers look for first come last."""
    store = store_at(target)
    store.check_vacant()
    with store.staged() as draft:
        for name in sorted(files, key=lambda name: (name.endswith(".json"), "config" in name)):
            draft.write("", name, *files[name])
