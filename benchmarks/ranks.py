"""What a save and a resume cost a rank as the run grows: simulated for 8B, and on real ranks."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import stepwell
from benchmarks.harness import Shape, llama_shapes, table
from stepwell.checkpoint.entries.state import entries_of, topology_of
from stepwell.checkpoint.format.shards import shard_file
from stepwell.checkpoint.format.tensors import serialised
from stepwell.checkpoint.native import NativeRun
from stepwell.checkpoint.plan import Description, describe, plans_for, still_holds
from stepwell.checkpoint.save import collect
from stepwell.checkpoint.stores.manifest import FileRecord, Manifest
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.shards import local

_BLOCK = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096), (14336, 4096), (4096, 14336)]
LLAMA_8B = [(129_024, 4096), *[*_BLOCK, (4096,), (4096,)] * 32, (4096,), (129_024, 4096)]
"""Llama 3's, with the vocabulary rounded up so that 1,024 ranks divide it."""
RANK = 5


def sharded_state(shapes: list[Shape], values: Callable[[Shape], torch.Tensor]) -> dict[str, Any]:
    """Weights and AdamW's moments, cut by rows as FSDP2 cuts them."""
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))

    def sharded(shape: Shape) -> DTensor:
        return DTensor.from_local(values((shape[0] // size, *shape[1:])), mesh, [Shard(0)])

    model = nn.ParameterList(nn.Parameter(sharded(shape)) for shape in shapes)
    optimizer = torch.optim.AdamW(model.parameters())
    for param, shape in zip(model, shapes, strict=True):
        moments = {"exp_avg": sharded(shape), "exp_avg_sq": sharded(shape)}
        optimizer.state[param] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def fastest_ms(work: Callable[[], object], rounds: int = 25) -> float:
    """The sizes run one after the other, so a median would show the machine's moods."""
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds)


def of_rank(own: Description, rank: int) -> Description:
    """What another rank would send: the same blocks, lower down."""
    contents = dict(own.contents)
    for name, forms in own.contents.items():
        if forms is not None:
            contents[name] = {
                key: form
                if form.cohort is None
                else form._replace(
                    blocks={(rank * size[0], *at[1:]): size for at, size in form.blocks.items()}
                )
                for key, form in forms.items()
            }
    return Description(contents, own.checksums)


def simulated(size: int) -> dict[str, float]:
    """One rank's real code, in a process group that sends nothing. The tensors take no memory."""
    dist.init_process_group("fake", rank=RANK, world_size=size, store=FakeStore())
    state = sharded_state(LLAMA_8B, lambda shape: torch.zeros(()).expand(shape))
    ranks = Ranks(topology_of(state), alone=True)
    ranks.rank, ranks.size = RANK, size
    shared, own = collect(entries_of(state, None, ranks), {}, {})
    description, plans = describe(shared, ranks.topology, alone=False), []
    descriptions = [of_rank(description, rank) for rank in range(size)]
    times = {"first": fastest_ms(lambda: plans.extend(plans_for(descriptions)), 1)}
    (plan := plans[RANK]).contents = description.contents

    def later_save() -> None:
        files, _ = collect(entries_of(state, None, ranks), {}, {})
        assert plan.digests(describe(files, ranks.topology, alone=False)) is not None
        plan.files(files)

    times["later"] = fastest_ms(later_save)
    paths = [path for each in plans for path in (*each.whole, *each.blocks, *each.indices)]
    paths += [f"ranks/{r}/generators.{end}" for r in range(size) for end in ("json", "safetensors")]
    kinds = {"model": "module", "optimizer": "optimizer"}
    manifest = Manifest(1, {}, kinds, dict.fromkeys(paths, FileRecord(0, "0" * 32)), size)
    reports = [plan.digests(description)] * size
    times["check"] = fastest_ms(lambda: still_holds(reports))
    times["manifest"] = fastest_ms(manifest.to_bytes)
    with tempfile.TemporaryDirectory() as folder:
        files = {path: shared[name] for path, name in plans[0].whole.items()} | plans[0].indices
        files |= plan.files(shared) | own
        name, rank_0 = (
            "state/optimizer.safetensors",
            plans[0].blocks,
        )  # which has the counts of steps
        path = shard_file(name, 0)
        files[path] = {key: local(shared[name][key]) for key in rank_0[path]}
        records = {path: sparse_file(Path(folder, path), each) for path, each in files.items()}
        times["opening"] = opening(
            Path(folder), replace(manifest, files=manifest.files | records), state, ranks
        )
    return times | torchs_planner(state, size)


def sparse_file(path: Path, content: Any) -> FileRecord:
    """With the header alone of a large file of tensors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes) or (size := sum(t.nbytes for t in content.values())) < 2**20:
        path.write_bytes(content if isinstance(content, bytes) else b"".join(serialised(content)))
    else:
        os.truncate(path, path.write_bytes(next(serialised(content))) + size)
    return FileRecord(path.stat().st_size, "0" * 32)


def opening(folder: Path, manifest: Manifest, state: dict[str, Any], ranks: Ranks) -> float:
    """Up to the first element of each of the rank's weights. Only its own files are there."""
    (folder / "manifest.json").write_bytes(manifest.to_bytes())

    def open_and_prepare() -> None:
        saved, entries = NativeRun.at(folder), entries_of(state, None, ranks)
        saved.checks_before_loading(ranks.rank, ranks.size)
        states = saved.states_for(entries, ranks, weights_only=False)
        for name, each in states.items():
            entries[name].prepare(each)
        for tensor in states["model"].tensors.values():
            top = RANK * tensor.shape[0] // ranks.size
            tensor.window([range(top, top + 1), *(range(1) for _ in tensor.shape[1:])])

    return fastest_ms(open_and_prepare)


def torchs_planner(state: dict[str, Any], size: int) -> dict[str, float]:
    """Its coordinator's first plan, and a later one from its cache. Its index is not written."""
    tensors = {name: each.state_dict() for name, each in state.items()}
    planner = DefaultSavePlanner(enable_plan_caching=True)

    def local_plan() -> Any:
        planner.set_up_planner(tensors, is_coordinator=True)
        return planner.create_local_plan()

    def moved(item: Any, rank: int) -> Any:
        if item.tensor_data is None or not len(sizes := item.tensor_data.chunk.sizes):
            return item
        offsets = torch.Size([rank * sizes[0], *[0] * (len(sizes) - 1)])
        data = replace(item.tensor_data, chunk=ChunkStorageMetadata(offsets, sizes))
        return replace(item, index=MetadataIndex(item.index.fqn, offsets), tensor_data=data)

    own = local_plan()
    plans = [replace(own, items=[moved(item, rank) for item in own.items]) for rank in range(size)]
    times = {"torch first": fastest_ms(lambda: planner.create_global_plan(plans), 1)}
    planner.finish_plan(own)
    cached = local_plan()
    assert not cached.usable
    times["torch later"] = fastest_ms(local_plan)
    times["torch check"] = fastest_ms(lambda: planner.create_global_plan([cached] * size), 3)
    return times


def on_real_rank(rank: int, size: int, folder: str, rounds: int) -> None:
    """Every rank holds as much, whatever their number: a tenth of the 52M model's state."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    shapes = [(rows // 10 * size, *rest) for rows, *rest in llama_shapes()]
    seconds = []
    with stepwell.Checkpoints(f"{folder}/run", sharded_state(shapes, torch.ones), keep=1) as saves:
        for step in range(rounds + 2):
            start = time.process_time()
            saves.save(step)
            seconds.append(time.process_time() - start)
    Path(folder, f"{rank}.json").write_text(json.dumps(1e3 * statistics.median(seconds[2:])))
    dist.barrier()
    os._exit(0)


def real(size: int, rounds: int) -> tuple[float, float]:
    """A save's CPU milliseconds on rank 0, and the median of the others'."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = str(Path(name).absolute())
        torch.multiprocessing.start_processes(
            on_real_rank, (size, folder, rounds), size, start_method="fork"
        )
        first, *others = (json.loads(Path(folder, f"{r}.json").read_text()) for r in range(size))
    return first, statistics.median(others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[8, 512])
    parser.add_argument("--real", type=int, nargs="*", default=[2, 16])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if options.real:
        cpu = [real(size, options.rounds) for size in options.real]
        rows = zip(("Rank 0", "Any other rank"), zip(*cpu, strict=True), strict=True)
        table(
            ["A save's CPU time, ms", *(f"{size} ranks" for size in options.real)],
            [[name, *(f"{t:.0f}" for t in ts)] for name, ts in rows],
        )
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(simulated, options.sizes))
    figures = {
        "Any rank: planning a later save": ["later"],
        "Any rank: opening a resume": ["opening"],
        "Rank 0: planning a later save": ["later", "check"],
        "The same in torch, with its plan cache": ["torch later", "torch check"],
        "Rank 0: the first plan": ["first"],
        "The same in torch": ["torch first"],
        "Rank 0: encoding the manifest": ["manifest"],
    }
    sums = {name: [sum(r[key] for key in keys) for r in results] for name, keys in figures.items()}
    table(
        ["Simulated, ms", *(f"{size:,} ranks" for size in options.sizes)],
        [[n, *(f"{t:,.1f}" for t in ts)] for n, ts in sums.items() if ts],
    )


if __name__ == "__main__":
    main()
