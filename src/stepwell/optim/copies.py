"""fp32 master copies around an optimizer of another library."""

from collections.abc import Callable, Iterator
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stepwell.distributed.shards import local
from stepwell.errors import OptimizerError
from stepwell.precision.masters import unless_stale
from stepwell.runtime.state_dicts import load_uncast


class MasterCopies(torch.optim.Optimizer):
    """Wraps another library's optimizer, so that it updates fp32 copies of 16-bit weights.

    After each step the copies are rounded into the model. Change options such as `lr` in the
    wrapper's `param_groups`, which hold the model's own parameters. If you edit a weight yourself,
    its copy takes the new value. stepwell's own optimizers keep masters, and need no wrapper.

    Args:
        optimizer: An optimizer over the model's parameters, which has not stepped yet.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if any(optimizer.state.values()):
            raise OptimizerError("the optimizer has state already; wrap it first, then load that")
        self.inner = optimizer
        self._masters: dict[Tensor, Tensor] = {}
        groups, optimizer.param_groups = optimizer.param_groups, []
        optimizer.state.clear()
        super().__init__(groups, optimizer.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in param_group["params"]:
            if param.element_size() == 2:
                self._masters[param] = param.detach().float().requires_grad_()
        copies = [self._masters.get(param, param) for param in param_group["params"]]
        self.inner.add_param_group({**param_group, "params": copies})

    def master(self, param: Tensor) -> Tensor:
        """A copy of the full-precision value of `param`."""
        return self._current([param])[0].detach().clone()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None if closure is None else closure()
        with torch.no_grad():
            self._adopt()
            self.wide_gradients()
            _copy_options(self.param_groups, self.inner.param_groups)
            self.inner.step()
            _copy_options(self.inner.param_groups, self.param_groups)
            for param, master in self._masters.items():
                if master.grad is not None:
                    param.copy_(master)
                    master.grad = None
        return loss

    def wide_gradients(self) -> list[Tensor]:
        """The gradients that the next `step` will use. Scaling these loses nothing."""
        for param, master in self._masters.items():
            if master.grad is None and param.grad is not None:
                master.grad = param.grad.to(master.dtype, copy=True)
        return [local(param.grad) for param in self._stepped() if param.grad is not None]

    def state_dict(self) -> StateDict:
        """The inner optimizer's, with a `master_copy` in the state of each 16-bit weight."""
        self._adopt()
        _copy_options(self.param_groups, self.inner.param_groups)
        state_dict = self.inner.state_dict()
        state = dict(state_dict["state"])
        masters = set(self._masters.values())
        for index, param in enumerate(self._stepped()):
            if param in masters:
                state[index] = {**state.get(index, {}), "master_copy": param.detach()}
        return {**state_dict, "state": state}

    def load_state_dict(self, state_dict: StateDict) -> None:
        state = {key: dict(value) for key, value in state_dict["state"].items()}
        copies = {key: value.pop("master_copy", None) for key, value in state.items()}
        load_uncast(self.inner, {**state_dict, "state": {k: v for k, v in state.items() if v}})
        _copy_options(self.inner.param_groups, self.param_groups)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, param in zip(keys, self._stepped(), strict=True):
            if (saved := copies.get(key)) is not None:
                param.detach().copy_(saved)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "inner": self.inner, "_masters": self._masters}

    def _current(self, params: list[Tensor]) -> list[Tensor]:
        """The full-precision tensor behind each of `params`."""
        self._adopt()
        return [self._masters.get(param, param) for param in params]

    def _stepped(self) -> Iterator[Tensor]:
        return (param for group in self.inner.param_groups for param in group["params"])

    @torch.no_grad()
    def _adopt(self) -> None:
        for param, master in self._masters.items():
            master.copy_(unless_stale(master, param))


def _copy_options(sources: list[dict[str, Any]], targets: list[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: value for key, value in source.items() if key != "params"})
