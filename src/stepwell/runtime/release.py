"""Gradient release: backward updates parameters a bucket at a time, and frees their gradients."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor
from torch.accelerator import current_stream
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from stepwell.compat import autograd
from stepwell.compat.devices import WITH_STREAMS
from stepwell.compat.instances import instances_of
from stepwell.distributed.shards import is_dtensor, local, world_size
from stepwell.distributed.topology import Topology
from stepwell.errors import OptimizerError
from stepwell.kernels.decision import Slot
from stepwell.runtime.grad_stats import (
    NO_CONTROLS,
    Controls,
    GradStats,
    Measurement,
    WeightSquares,
    replicas_of,
)
from stepwell.runtime.groups import Group, describe, parameters_in
from stepwell.runtime.guarded import WriteFlag
from stepwell.runtime.update.group_state import Transition
from stepwell.runtime.update.plan import UpdatePlan

BUCKET_BYTES = 32 * 2**20
"""The gradients that wait for their update take this much at most, and one more tensor."""


@dataclass(eq=False)
class Bucket:
    """Neighbouring parameters on one device. They share a plan, whichever of them get gradients."""

    device: torch.device
    params: list[list[Tensor]]
    """A list for each of the optimizer's groups."""
    size: int = 0
    count: int = 0
    ready: dict[int, Tensor] = field(default_factory=dict)
    """Those whose gradients wait, by id."""
    ready_bytes: int = 0
    streams: set[torch.Stream] = field(default_factory=set)
    """The streams on which those gradients were made."""


class Release:
    """The hooks last no longer than their optimizer.

    Args:
        update: The optimizer's method that makes a bucket's plan, and gives it to `update`.
        writing: The optimizer's flag, which is cleared at the end of each backward pass.
    """

    def __init__(self, update: Callable[["Release", Bucket], None], writing: WriteFlag) -> None:
        self._update, self._writing = weakref.WeakMethod(update), writing
        self._topology, self._is_checked = Topology(), False
        self._handles: list[RemovableHandle] = []
        self._hooked: list[int] = []
        self._buckets: dict[int, tuple[Bucket, int]] = {}
        self._waiting: dict[Bucket, None] = {}
        self._waiting_bytes = self._limit = 0
        self._backward: int | None = None
        self._lock = threading.RLock()  # each device's backward runs on a thread of its own
        self.start_afresh()
        weakref.finalize(self, _remove, self._handles)

    def start_afresh(self) -> None:
        """Forget what backward passes have done since the last step."""
        self._updated: set[int] = set()
        self._stats: list[GradStats] = []
        self._transitions: list[Transition] = []
        self._moves: list[WeightSquares] = []
        self._repeated: Tensor | None = None
        self._unfinished: set[int | None] = set()
        """The backward passes that have updated something, and have not come to their end."""

    def hook(self, groups: Sequence[Group], topology: Topology) -> bool:
        """Hook every parameter that can get a gradient, and say whether those have changed."""
        trained = [
            (index, param)
            for index, group in enumerate(groups)
            for param in group["params"]
            if param.requires_grad and not is_lazy(param)
        ]
        if (hooked := [len(groups), *(id(param) for _, param in trained)]) == self._hooked:
            return False
        self.flush()
        _remove(self._handles)
        self._hooked, self._buckets = hooked, {}
        self._topology = topology.including(*(group["params"] for group in groups))
        # Ranks that share the model agree on each parameter's skip by itself.
        self._limit = 0 if self._topology.is_split else BUCKET_BYTES
        bucket, hook = None, partial(_arrived, weakref.ref(self))
        for index, param in trained:
            if id(param) in self._buckets:
                continue
            size, device = max(1, local(param).nbytes), local(param).device
            if bucket is None or bucket.device != device or bucket.size + size > self._limit:
                bucket = Bucket(device, [[] for _ in groups])
            bucket.params[index].append(param)
            bucket.size, bucket.count = bucket.size + size, bucket.count + 1
            self._buckets[id(param)] = bucket, size
            self._handles.append(param.register_post_accumulate_grad_hook(hook))
        return True

    def add(self, param: Tensor) -> None:
        """Take a parameter whose gradient is whole."""
        with self._lock:
            bucket, size = self._buckets[key := id(param)]
            if (backward := autograd.backward_id()) != self._backward:
                self._begin(backward)
            if key in self._updated:
                self._repeated = param
            if key not in bucket.ready:
                bucket.ready[key] = param
                bucket.ready_bytes += size
                self._waiting[bucket] = None
                self._waiting_bytes += size
            if bucket.device.type in WITH_STREAMS:
                bucket.streams.add(current_stream(bucket.device.index))
            elif is_dtensor(param) and param.grad is not None and local(param.grad).is_pinned():
                current_stream().synchronize()  # in torch 2.11, FSDP2 is still offloading it
            if len(bucket.ready) == bucket.count:
                self._release(bucket)
            while self._waiting_bytes > self._limit:
                self._release(max(self._waiting, key=lambda each: each.ready_bytes))

    def flush(self) -> None:
        with self._lock:
            for bucket in list(self._waiting):
                self._release(bucket)

    def update(
        self, plan: UpdatePlan, groups: Sequence[Group], backend: str, *, monitored: bool
    ) -> None:
        """One bucket's update. It has no clip, and skips only a gradient that is not finite."""
        if not self._is_checked:
            _refuse_ddp(groups)
            self._is_checked = True
        own = plan.measure()
        decision = _proceed(own.sizes.device)
        if plan.topology.is_split:
            stats, _ = own.over_ranks(plan.topology, plan.replicas, NO_CONTROLS)
            decision = stats.decide(None, NO_CONTROLS, backend)
        plan.apply(decision, groups, self._transitions, self._moves if monitored else None)
        self._stats.append(own._replace(sizes=own.sizes.clone()))

    def end_step(
        self, groups: Sequence[Group], controls: Controls, backend: str, *, monitored: bool
    ) -> Measurement:
        """Update whatever has a gradient still, and add up what the buckets measured."""
        for group in groups:
            for param in group["params"]:
                if param.grad is not None and id(param) in self._buckets:  # as if set by hand
                    self.add(param)
        self.flush()
        own, moves, repeated = GradStats.merged(self._stats), self._moves, self._repeated
        self.start_afresh()
        if repeated is not None:
            self._writing.is_set = False
            raise OptimizerError(
                f"{describe(groups, repeated)} was updated more than once since the last step(). "
                "gradient_release cannot accumulate, so step after each backward; and for a weight "
                "that is used twice, checkpoint activations with use_reentrant=False"
            )
        replicas = replicas_of(own.params, self._topology, own.sizes.device)
        stats, controls = own.over_ranks(self._topology, replicas, controls)
        decision = stats.decide(None, controls, backend)
        return Measurement(decision, own, self._topology, moves if monitored else None)

    def _begin(self, backward: int | None) -> None:
        """A failed pass may have left parameters waiting, whose gradients were then cleared."""
        for bucket in self._waiting:
            for key in [key for key, param in bucket.ready.items() if param.grad is None]:
                del bucket.ready[key]
                bucket.ready_bytes -= (size := self._buckets[key][1])
                self._waiting_bytes -= size
        self._backward = backward
        if backward is not None:
            autograd.after_backward(partial(self._end, backward))

    def _end(self, backward: int) -> None:
        self._backward = backward  # a reentrant pass may have run inside it
        self.flush()
        self._unfinished.discard(backward)
        if not self._unfinished:
            self._writing.is_set = False

    def _release(self, bucket: Bucket) -> None:
        # torch orders a gradient only with the work on its own stream.
        crosses = bool(bucket.streams) and bucket.streams != {current_stream(bucket.device.index)}
        self._unfinished.add(self._backward)
        try:
            if crosses:
                torch.accelerator.synchronize(bucket.device)
            if (update := self._update()) is not None:
                update(self, bucket)
            if crosses:
                torch.accelerator.synchronize(bucket.device)
            self._updated.update(bucket.ready)
            for param in bucket.ready.values():
                param.grad = None
        finally:
            del self._waiting[bucket]
            self._waiting_bytes -= bucket.ready_bytes
            bucket.ready, bucket.ready_bytes, bucket.streams = {}, 0, set()


def _refuse_ddp(groups: Sequence[Group]) -> None:
    own = set(parameters_in(groups))
    for wrapper in instances_of(DistributedDataParallel) if world_size() > 1 else ():
        if not own.isdisjoint(wrapper.parameters()):
            raise OptimizerError(
                "gradient_release would update before DDP has averaged the ranks' gradients; turn "
                "it off, or use FSDP2"
            )


@cache
def _proceed(device: torch.device) -> Tensor:
    numbers = [float(slot is Slot.FACTOR) for slot in Slot]
    return torch.tensor(numbers, dtype=torch.float64, device=device)


def _arrived(release: "weakref.ref[Release]", param: Tensor) -> None:
    if (alive := release()) is not None:
        alive.add(param)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
