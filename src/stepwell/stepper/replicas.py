"""What a Stepper checks between the ranks: one kernel backend, and replicas that are equal."""

import torch
from torch import Tensor

from stepwell.distributed.checksums import checksums
from stepwell.distributed.groups import SideGroup
from stepwell.distributed.replicas import Sides, compare
from stepwell.distributed.shards import local
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError, listing, warn
from stepwell.kernels.backends import backend_for
from stepwell.names import names_of
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.resume import note_initial
from stepwell.runtime.state.placement import wait_for_kernels


def agree_on_backend(optimizer: torch.optim.Optimizer, group: SideGroup) -> None:
    """Backends round differently, so replicas would drift if one rank had to fall back alone."""
    if not isinstance(optimizer, Optimizer):
        return
    asked = optimizer.param_groups[0]["backend"]
    devices = {local(param).device for param in parameters_of(optimizer) if not param.is_meta}
    chosen = group.gather_objects({type(backend_for(asked, each)).__name__ for each in devices})
    if odd := [str(rank) for rank, kinds in enumerate(chosen) if kinds != chosen[0]]:
        for options in (optimizer.defaults, *optimizer.param_groups):
            options["backend"] = "reference"
        for options in optimizer.param_groups:
            note_initial(options, {"backend": "reference"})
        warn(
            f"rank {listing(odd)} would update with other kernels than rank 0, so all use the "
            "slower reference backend; give them the same packages and the same backend option"
        )


def check_replicas(
    engine: Engine, optimizer: torch.optim.Optimizer, group: SideGroup, *, frozen: bool
) -> dict[str, Sides]:
    """Compare the weights and the optimizer's state. Only a frozen weight may differ."""
    names = {p: name for p, name in names_of(engine.model).items() if frozen or p.requires_grad}
    wait_for_kernels(names)
    found, error = compare(names, [optimizer], engine.topology, group)
    if error is not None:
        raise error
    return found


def check_stages(engine: Engine, group: SideGroup) -> None:
    """A weight that two stages share shows by equal gradients. It must be stated, for the norm."""
    topology = engine.topology
    grads = {
        name: local(param.grad)
        for param, name in names_of(engine.model).items()
        if param.grad is not None and topology.kind(param) != "per_rank"
    }
    grads = {name: grad for name, grad in grads.items() if grad.dim() > 1 and _is_telling(grad)}
    own = dict(zip(checksums(grads.values()), grads, strict=True))
    seen: dict[int, tuple[int, str]] = {}
    for stage, theirs in group.gather_objects((topology.stage, own)):
        for checksum, name in theirs.items():
            if (first := seen.setdefault(checksum, (stage, name)))[0] != stage:
                raise TrainingError(
                    f"stage {first[0]}'s {first[1]} and stage {stage}'s {name} are one weight, "
                    "which would count twice in the norm; give the Stepper topology=stepwell."
                    "Topology(per_rank={weight: group}), with the group of the ranks that hold it"
                )


def _is_telling(grad: Tensor) -> bool:
    return not grad.is_sparse and bool(grad.any() and grad.isfinite().all())
