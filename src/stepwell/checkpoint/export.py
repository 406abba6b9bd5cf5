"""Any checkpoint's weights as consolidated safetensors, streamed a few rows at a time."""

import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from stepwell.checkpoint.format.history import read_json
from stepwell.checkpoint.format.lazy_tensor import LazyTensor
from stepwell.checkpoint.format.tensors import serialised
from stepwell.checkpoint.layouts.transformers import ADAPTER_WEIGHTS, WEIGHTS, is_model_file
from stepwell.checkpoint.readers.base import Reader, check_placeholders
from stepwell.checkpoint.readers.discovery import named
from stepwell.checkpoint.stores.paths import files_in
from stepwell.checkpoint.stores.posix import flush_folder, make_durably, write_file
from stepwell.errors import CheckpointError, warn


def export_checkpoint(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int = 5 * 10**9,
) -> list[Path]:
    """Write the weights, with any config and tokenizer, to a new folder. Gives its files.

    By default they keep the model's dtypes. In any other, they come from the master weights.
    """
    target = Path(out).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CheckpointError(f"{target} is there already; export to a new or empty folder")
    saved = named(Path(path).expanduser().absolute(), weights_only=True)
    files = _companions(saved, dtype)
    tensors = _tensors(saved, dtype, files)
    if "adapter_config.json" in files and any(
        "lora_" in name or "base_model" in name for name in tensors
    ):
        shards = {ADAPTER_WEIGHTS: tensors}  # PEFT reads no index
    elif len(shards := _shards(tensors, max_shard_size)) > 1:
        places = {name: file for file, shard in shards.items() for name in shard}
        size = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        files[f"{WEIGHTS}.index.json"] = _json({"metadata": size, "weight_map": places})

    draft = target.with_name(f".{target.name}.staging-{secrets.token_hex(4)}")
    try:
        make_durably(draft)
        for name, shard in shards.items():
            write_file(draft / name, serialised(shard))
        for name, content in files.items():
            write_file(draft / name, [content])
        flush_folder(draft)
        draft.rename(target)
        flush_folder(target.parent)
    except OSError as cause:
        raise CheckpointError(f"cannot write {target}: {cause.strerror}; choose another") from cause
    finally:
        if draft.exists():
            shutil.rmtree(draft)
    return sorted(target.iterdir())


def _tensors(
    saved: Reader, dtype: torch.dtype | None, files: Mapping[str, bytes]
) -> dict[str, LazyTensor]:
    weights = saved.weights()
    check_placeholders(weights.tensors, saved.folder)
    tensors, masters = dict(weights.tensors), {} if dtype is None else saved.masters()
    for name, tensor in tensors.items():
        if dtype is not None and tensor.dtype.is_floating_point and tensor.dtype != dtype:
            tensors[name] = masters.get(name, tensor).to(dtype)
    if "adapter_config.json" in files:
        return tensors
    if weights.frozen:
        warn(f"{saved.folder} holds only the trained weights, so the export does too")
    config = json.loads(files.get("config.json", b'{"tie_word_embeddings": false}'))
    if not config.get("tie_word_embeddings", True):  # otherwise from_pretrained ties them again
        tensors |= {alias: tensors[name] for alias, name in weights.aliases.items()}
    return tensors


def _companions(saved: Reader, dtype: torch.dtype | None) -> dict[str, bytes]:
    folder = saved.folder
    if saved.kind in ("deepspeed", "torch.distributed") and not (folder / "config.json").exists():
        folder = folder.parent
    paths = (path for path in files_in(folder) if is_model_file(path.name))
    files = {path.name: path.read_bytes() for path in paths if path.suffix != ".safetensors"}
    if dtype is not None and "config.json" in files:
        config, name = read_json(folder / "config.json"), str(dtype).removeprefix("torch.")
        files["config.json"] = _json(
            config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, name)
        )
    return files


def _shards(tensors: Mapping[str, LazyTensor], limit: int) -> dict[str, dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > limit:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = tensor, size + tensor.nbytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def _json(data: object) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()
