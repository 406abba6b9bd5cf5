"""Another library's optimizer under stepwell's guards, with fp32 copies of 16-bit weights."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stepwell import migrations
from stepwell.distributed.shards import local
from stepwell.errors import OptimizerError
from stepwell.kernels.decision import Slot
from stepwell.precision.masters import unless_stale
from stepwell.runtime import resume, state_dicts
from stepwell.runtime.grad_stats import Controls, Measurement, WeightSquares
from stepwell.runtime.gradients import examine, gradient_values, scale_
from stepwell.runtime.groups import Group, describe, parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.named import load_exactly
from stepwell.runtime.options import GuardArguments, GuardOptions, options_of

_MASTER = "master_copy"


class MasterCopies(GuardedOptimizer):
    """Wraps another library's optimizer, so that it updates fp32 copies of 16-bit weights.

    After each step the copies are rounded into the model. If you edit a weight yourself, its copy
    takes the new value. The wrapper shares the optimizer's groups and state, and clips, skips and
    reports as stepwell's own optimizers do. Its step waits for the device, since only the host can
    leave out another library's `step`.

    Args:
        optimizer: An optimizer over the model's parameters.
        master_bits: 32, or 16 for no copies, if the optimizer makes up for rounding by itself.
        options: `max_grad_norm`, `max_grad_value`, `max_skips`, `spike_sigmas`, `spike_window` and
            `monitor_every`, as on any of stepwell's optimizers.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        master_bits: int = 32,
        **options: Unpack[GuardArguments],
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise OptimizerError(f"{optimizer!r} is no torch optimizer; give one")
        step = inspect.signature(optimizer.step).parameters.get("closure")
        if step is not None and step.default is step.empty:
            raise OptimizerError(
                f"{type(optimizer).__name__} runs the model again within its step, so nothing can "
                "clip or skip its gradients first; call its step(closure) yourself"
            )
        if master_bits not in (16, 32):
            raise OptimizerError(
                f"master_bits={master_bits}, but {type(optimizer).__name__} can have only whole "
                "fp32 copies or none; make it 32 or 16, or use one of stepwell's optimizers"
            )
        self.__setstate__({"inner": optimizer, "master_bits": master_bits, "_options": options})
        resume.note_initial_groups(optimizer)

    @property
    def param_groups(self) -> list[Group]:
        return self.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.inner.param_groups = groups

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return self.inner.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self.inner.state = state

    @property
    def guard_options(self) -> GuardOptions:
        declared = options_of(GuardOptions)
        return GuardOptions(**{n: declared[n].checked(v) for n, v in self._options.items()})

    def add_param_group(self, param_group: Group) -> None:
        self.inner.add_param_group(param_group)
        resume.note_initial_groups(self.inner)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`."""
        if (master := self.state.get(param, {}).get(_MASTER)) is not None:
            return unless_stale(master.float(), param.detach())
        return param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)

    def state_dict(self) -> StateDict:
        """The inner optimizer's, with a `master_copy` in the state of each 16-bit weight."""
        self._check_usable("save the optimizer")
        carrier = "foreach" if "foreach" in self.defaults else "stepwell"
        return state_dicts.pack(self.inner.state_dict(), self.guards.state_dict(), (), carrier)

    def load_state_dict(self, state_dict: StateDict) -> None:
        saved = state_dicts.unpack(state_dict)
        with self._resumed(saved) as groups:
            load_exactly(self.inner, {**saved, "param_groups": groups})
        self._restart(saved.get("guards", {}))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Hosts look for such methods as a schedule-free optimizer's `train`."""
            if name == "inner" or name.startswith("_"):
                raise AttributeError(name)
            return getattr(self.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        own = {"master_bits": self.master_bits, "_options": self._options}
        return {"inner": self.inner, "guards": self.guards.state_dict(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.master_copies_pickle(state)
        self.inner: torch.optim.Optimizer = state["inner"]
        self.master_bits: int = state.get("master_bits", 32)
        self._options: Group = vars(GuardOptions(**state.get("_options", {}))).copy()
        super().__setstate__({"defaults": dict(self.inner.defaults)})
        self.defaults = self.inner.defaults
        self._restart(state.get("guards", {}))
        self.configure("the wrapper")

    def _option_holders(self) -> list[Group]:
        return [self._options]

    def _update(self, controls: Controls, *, monitored: bool) -> Measurement:
        options, params = self.guard_options, parameters_of(self)
        found, _ = examine(params, options.max_grad_norm, controls, self._topology)
        moves = list[WeightSquares]() if monitored else None
        if found.decision[Slot.SKIP]:
            return found._replace(moves=moves)
        with self._on_masters() as stepped:
            grads = [gradient_values(each) for each in stepped.values()]
            scale_(grads, found.decision[Slot.FACTOR])
            for grad in grads if (limit := options.max_grad_value) else ():
                grad.clamp_(-(limit or 0), limit)
            before = (
                [local(each).detach().clone() for each in stepped.values()] if monitored else []
            )
            self._writing.is_set = True
            self.inner.step()
            for (param, each), old in zip(stepped.items(), before, strict=False):
                wide = torch.promote_types(old.dtype, torch.float32)
                new = local(each).detach()
                norms = [torch.linalg.vector_norm(t, dtype=wide) for t in (new, old.to(wide) - new)]
                assert moves is not None
                moves.append(WeightSquares([param], torch.stack(norms).square()[None]))
        return found._replace(moves=moves)

    @contextmanager
    def _on_masters(self) -> Iterator[dict[Tensor, Tensor]]:
        """Inside the block, each 16-bit weight's copy has its place in the groups and the state.

        It gives the tensor that the optimizer updates, for each parameter that has a gradient.
        """
        lists = [(group["params"], group["params"][:]) for group in self.param_groups]
        stepped = {p: p for _, params in lists for p in params if p.grad is not None}
        narrow = {
            p: p._version for p in stepped if p.element_size() == 2 and self.master_bits == 32
        }
        try:
            for param in narrow:
                master = self.master(param).requires_grad_()
                master.grad = None if param.grad is None else param.grad.to(master.dtype, copy=True)
                stepped[param], own = master, self.state.pop(param, {})
                own.pop(_MASTER, None)
                self.state[master] = {name: _widened(value, param) for name, value in own.items()}
            for held, params in lists if narrow else ():
                held[:] = [stepped.get(param, param) for param in params]
            yield stepped
            for param, version in narrow.items():
                if param._version != version:
                    name = describe(self.param_groups, stepped[param])
                    raise OptimizerError(
                        f"{type(self.inner).__name__} updated {name} itself, and not its fp32 "
                        "copy; set master_bits to 16, or use fp32 weights"
                    )
            for param in narrow:
                param.copy_(stepped[param])
        finally:
            for held, params in lists:
                held[:] = params
            for param in narrow:
                if (master := stepped[param]) is not param:
                    self.state[param] = {**self.state.pop(master, {}), _MASTER: master.detach()}


def _widened(value: object, param: Tensor) -> object:
    """State that was made for the 16-bit weight itself, as Adagrad's is when it is built."""
    return value.float() if isinstance(value, Tensor) and value.dtype == param.dtype else value
