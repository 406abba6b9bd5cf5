"""Saving and resuming the 52M model on MinIO, beside torch.distributed.checkpoint over s3fs."""

import argparse
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import stepwell
from benchmarks.harness import Timing, llama_shapes, parameters, peak_growth, table
from tests import stores


def trained(layers: int) -> dict[str, Any]:
    model = nn.ParameterList(parameters(llama_shapes(layers=layers), torch.float32))
    stepper = stepwell.Stepper(model, {})
    stepper.step()
    return {"model": model, "stepper": stepper}


def tensors_of(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    moments = (t for each in state["stepper"].optimizer.state.values() for t in each.values())
    return {str(n): t for n, t in enumerate([*state["model"].state_dict().values(), *moments])}


def timings(state: dict[str, Any], url: str, port: int, rounds: int) -> dict[str, Timing]:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    keys = {"key": stores.KEY, "secret": stores.SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
    keys["client_kwargs"] = {"region_name": "us-east-1"}
    plain, steps, theirs = tensors_of(state), count(1), stores.new_url()
    checkpoints = stepwell.Checkpoints(url, state, keep=1, storage_options=stores.s3_options(port))

    def dcp_save(threads: int) -> None:
        writer = FsspecWriter(f"{theirs}/{threads}", thread_count=threads, sync_files=False, **keys)
        dcp.save(plain, storage_writer=writer)

    saves: dict[str, Callable[[], object]] = {
        "stepwell's save, with hashes and pruning": lambda: checkpoints.save(next(steps)),
        "dcp.save": partial(dcp_save, 1),
        "dcp.save on 4 threads": partial(dcp_save, 4),
    }
    loads: dict[str, Callable[[], object]] = {
        "stepwell's resume, with hashes": checkpoints.resume,
        "dcp.load": lambda: dcp.load(plain, storage_reader=FsspecReader(f"{theirs}/1", **keys)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in saves | loads}
    with checkpoints:
        for turn in range(rounds):
            for ways in (saves, loads):
                for name in random.Random(turn).sample(list(ways), len(ways)):
                    os.sync()
                    start = time.perf_counter()
                    ways[name]()
                    seconds[name].append(time.perf_counter() - start)
                    print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    return {name: Timing(each) for name, each in seconds.items()}


def costs(state: dict[str, Any], port: int, layers: int) -> tuple[float, int]:
    """The bytes that a resume fetches, over the checkpoint's, and the memory that it adds."""
    url, options = stores.new_url(), stores.s3_options(port)
    with stepwell.Checkpoints(url, state, storage_options=options) as checkpoints:
        checkpoints.save(1)
    (info,) = stepwell.inspect_checkpoints(url, storage_options=options)
    exact = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory is not reused
    with stores.Proxy(port) as proxy:
        command = [sys.executable, "-m", "benchmarks.buckets", "--layers", str(layers), "--peak"]
        peak = subprocess.check_output([*command, url, str(proxy.server_port)], env=exact)
    return proxy.fetched / info.bytes, int(peak)


def spread(timing: Timing) -> str:
    return f"{timing.median:.2f} ({min(timing.seconds):.2f}-{max(timing.seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves out the timings")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--no-costs", action="store_true", help="leave out bytes and memory")
    parser.add_argument("--s3fs", default=Path(sys.prefix) / "s3fs", help="where it is installed")
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(2)
    warnings.filterwarnings("ignore", module="torch.distributed")
    sys.path.insert(0, str(options.s3fs))
    state = trained(options.layers)
    if options.peak:
        storage = stores.s3_options(options.peak[1])
        checkpoints = stepwell.Checkpoints(options.peak[0], state, storage_options=storage)
        print(peak_growth(checkpoints.resume))
        return

    with stores.minio(".") as port:
        if options.rounds:
            times = timings(state, stores.new_url(), port, options.rounds)
            saved, *dcp_saves, resumed, loaded = times.values()
            faster = min(dcp_saves, key=lambda timing: timing.median)
            contests = [
                ("A save, hashed and pruned", saved, "`dcp.save`", faster),
                ("A resume, hashed", resumed, "`dcp.load`", loaded),
            ]
            table(
                ["On MinIO", "s (range)", "Peer", "Its s", "Speed"],
                [
                    [name, spread(ours), peer, spread(its), f"{its.median / ours.median:.1f}x"]
                    for name, ours, peer, its in contests
                ],
            )
        if not options.no_costs:
            fetched, peak = costs(state, port, options.layers)
            table(
                ["Bytes that a resume fetches, over the checkpoint's", "Memory that it adds, MB"],
                [[f"{fetched:.3f}x", f"{peak / 1e6:.0f}"]],
            )


if __name__ == "__main__":
    main()
