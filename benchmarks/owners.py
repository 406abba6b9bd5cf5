"""Muon on two ranks of one thread each, beside the same with every rank doing every matrix."""

import torch
from torch import Tensor

import stepwell
from benchmarks.harness import (
    llama_shapes,
    parameters,
    side_by_side,
    table,
    timing_options,
)
from benchmarks.sharded import on_ranks, sharded


def muon(params: list[Tensor], topology: stepwell.Topology | None = None) -> stepwell.Muon:
    groups = [{"params": params[:1], "use_muon": False}, {"params": params[1:]}]
    return stepwell.Muon(groups, max_grad_norm=1.0, topology=topology)


def on_rank(rank: int, rounds: int) -> None:
    ways = {
        "repeated": muon(parameters(llama_shapes(), torch.float32)).step,
        "Replicas, as under DDP": muon(
            parameters(llama_shapes(), torch.float32), stepwell.Topology()
        ).step,
        "FSDP2": muon(sharded()).step,
    }
    times = side_by_side(ways, rounds)
    if not rank:
        repeated = times.pop("repeated")
        rows = [
            [name, each, repeated, f"{repeated.median / each.median:.2f}x"]
            for name, each in times.items()
        ]
        table(["Muon with one owner for each matrix", "ms", "Without owners, ms", "Speed"], rows)


if __name__ == "__main__":
    on_ranks(on_rank, timing_options(__doc__, rounds=4).rounds)
