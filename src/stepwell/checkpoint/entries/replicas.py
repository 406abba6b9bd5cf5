"""What a save does when the ranks' values differ: it says so, and records what was meant."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing

import torch
from torch import Tensor, nn

from stepwell.checkpoint.entries.base import parameter_names
from stepwell.checkpoint.format.tensors import Files
from stepwell.checkpoint.own_view import DIFFERENCES
from stepwell.checkpoint.plan import Division
from stepwell.distributed.ranks import Ranks
from stepwell.distributed.replicas import Sides, compare
from stepwell.errors import TrainingError
from stepwell.runtime.state.placement import wait_for_kernels
from stepwell.stepper.stepper import Stepper


def differences_file(
    division: Division, state: Mapping[str, object], ranks: Ranks
) -> tuple[Files, TrainingError | None]:
    """Also the error that ends the run once it is saved, if trained parameters differ.

    All ranks call this. Buffers, such as BatchNorm's, may differ without a word.
    """
    if not division.differences:
        return {}, None
    names, optimizers = _names(state), []
    for target in state.values():
        if isinstance(optimizer := _optimizer_of(target), torch.optim.Optimizer):
            optimizers.append(optimizer)
    topology = ranks.topology.including(names)

    def compared() -> tuple[dict[str, Sides], TrainingError | None]:
        with closing(topology.side_group()) as group:
            wait_for_kernels(names)
            return compare(names, optimizers, topology, group)

    diverged, error = ranks.each(compared)[0]
    kinds = {name: topology.kind(param) for param, name in names.items()}
    stages: dict[str, set[int]] = defaultdict(set)
    own = set()
    for stage, theirs in ranks.each(lambda: (topology.stage, kinds)):
        for name, kind in theirs.items():
            stages[name].add(stage)
            if kind == "per_rank" or len(stages[name]) > 1:
                own.add(name)
    record = {"files": division.differences, "stages": topology.stages}
    record |= {"own": sorted(own), "diverged": list(diverged)}
    return {} if ranks.rank else {DIFFERENCES: json.dumps(record, sort_keys=True).encode()}, error


def _names(state: Mapping[str, object]) -> dict[Tensor, str]:
    """A Stepper's model counts too, for any parameters that no module in the state has."""
    modules = {entry: each for entry, each in state.items() if isinstance(each, nn.Module)}
    trained = {entry: each.model for entry, each in state.items() if isinstance(each, Stepper)}
    names = parameter_names(modules)
    return names | {p: name for p, name in parameter_names(trained).items() if p not in names}


def _optimizer_of(target: object) -> object:
    return target.optimizer if isinstance(target, Stepper) else target
