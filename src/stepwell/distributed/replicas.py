"""Checking that the ranks hold the same values where they should."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.compat import fsdp1
from stepwell.distributed.checksums import checksums
from stepwell.distributed.groups import SideGroup
from stepwell.distributed.regions import blocks_of
from stepwell.distributed.shards import is_plain, local
from stepwell.distributed.topology import Topology
from stepwell.errors import TrainingError, listing, warn

Sides = list[list[int]]
"""The ranks that hold each version of a tensor, the most common version first."""


def compare(
    names: Mapping[Tensor, str],
    optimizers: Sequence[torch.optim.Optimizer],
    topology: Topology,
    group: SideGroup,
) -> tuple[dict[str, Sides], TrainingError | None]:
    """The parameters and states that differ, and an error to raise if any of them is trained.

    Others get a warning. All ranks call this, and get the same result.
    """
    tensors, owners = with_state(names, optimizers)
    found = differing(tensors, owners, topology, group)
    is_trained = optimizers and any(owners[n].requires_grad for n in found.keys() & owners.keys())
    if found and any(group.gather_objects(bool(is_trained))):
        return found, TrainingError(describe(found))
    if found:
        warn(describe(found))
    return found, None


def differing(
    tensors: Mapping[str, Tensor],
    owners: Mapping[str, Tensor],
    topology: Topology,
    group: SideGroup,
) -> dict[str, Sides]:
    """The tensors whose replicas differ. All ranks call this, and get the same result.

    `owners` gives the parameter that each tensor belongs to, and is placed like.
    """
    places, values = [], []
    for name, tensor in tensors.items():
        if topology.replicas(owner := owners[name]) > 1:
            piece = fsdp1.piece_of(owner)
            run = piece and (piece.start, piece.place.stop - piece.place.start)
            for offset, block in blocks_of(tensor):
                places.append((name, topology.peers(owner), (run, offset)))
                values.append(block)
    return group.decide(dict(zip(places, checksums(values), strict=True)), _disagreements)


def _disagreements(reports: Sequence[Mapping[Any, int]]) -> dict[str, Sides]:
    versions: dict[tuple[str, object, object], list[tuple[int, int]]] = defaultdict(list)
    for rank, report in enumerate(reports):
        for place, checksum in report.items():
            versions[place].append((rank, checksum))
    found: dict[str, Sides] = {}
    for (name, *_), held in versions.items():
        if len(sides := sides_of(held)) > 1:
            found.setdefault(name, sides)
    return found


def with_state(
    names: Mapping[Tensor, str], optimizers: Iterable[torch.optim.Optimizer]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and their state by name, and the owner of each, as `differing` takes them."""
    states = [optimizer.state for optimizer in optimizers]
    tensors: dict[str, Tensor] = {}
    owners: dict[str, Tensor] = {}
    for param, name in names.items():
        if "ds_id" in vars(param):  # ZeRO-3 keeps no replicas
            continue
        own = {name: param}
        for key, value in (item for each in states for item in each.get(param, {}).items()):
            if isinstance(value, Tensor):
                own[f"{key} of {name}"] = value
        tensors |= {key: tensor for key, tensor in own.items() if _is_readable(tensor)}
        owners |= dict.fromkeys(own, param)
    return tensors, owners


def _is_readable(tensor: Tensor) -> bool:
    """Not so for a quantised subclass, or for weights that are offloaded to disk."""
    part = local(tensor)
    return is_plain(part) and part.layout == torch.strided and not (part.is_meta or is_lazy(part))


def sides_of(held: Iterable[tuple[int, object]]) -> Sides:
    """From each rank and the checksum of what it holds."""
    sides: dict[object, list[int]] = defaultdict(list)
    for rank, checksum in held:
        sides[checksum].append(rank)
    return sorted(sides.values(), key=len, reverse=True)


def describe(differences: Mapping[str, Sides]) -> str:
    shown = [f"{name} ({' against '.join(map(_ranks, s[:3]))})" for name, s in differences.items()]
    return (
        f"the ranks should hold the same values, but differ in {listing(shown, most=3)}. Wrap the "
        "model in DDP or FSDP, or name each rank's own tensors in stepwell.Topology(per_rank=...); "
        "otherwise look for unequal seeds, gradients that are not averaged, or faulty hardware"
    )


def _ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {listing(map(str, ranks))}"
