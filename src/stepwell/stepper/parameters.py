"""Following the model's parameters as the user unfreezes, replaces and adds them during a run."""

from collections.abc import Collection, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell.compat import fsdp1
from stepwell.compat.instances import instances_of
from stepwell.engines.base import Engine
from stepwell.errors import TrainingError, listing
from stepwell.names import names_of
from stepwell.recipe.building import ONE_STAGE, Stages, parameter_groups
from stepwell.recipe.schema import Recipe
from stepwell.runtime.groups import Group, parameters_in, parameters_of
from stepwell.runtime.guarded import GuardedOptimizer
from stepwell.runtime.named import group_names
from stepwell.runtime.options import WHOLE_OPTIMIZER
from stepwell.runtime.resume import AS_SAVED, INITIAL

_REQUIRES_GRAD = attrgetter("requires_grad")


class _ModelWatcher:
    """Tells whether a model may have new things to train, without walking through its modules."""

    def __init__(self, model: nn.Module, idle: list[Tensor], resizable: list[Tensor]) -> None:
        own = (vars(module) for module in model.modules())
        self._tables = [each[key] for each in own for key in ("_parameters", "_modules")]
        self._members = list(self._current())  # kept alive, so that no other object gets an id
        self._ids, self._idle = list(map(id, self._members)), idle
        self._resizable, self._sizes = resizable, list(map(Tensor.numel, resizable))

    def resized(self) -> list[Tensor]:
        """Those that were given other `.data`, as `resize_token_embeddings` does."""
        return [
            p for p, size in zip(self._resizable, self._sizes, strict=True) if p.numel() != size
        ]

    def changed(self) -> bool:
        return (
            list(map(id, self._current())) != self._ids
            or any(map(_REQUIRES_GRAD, self._idle))
            or list(map(Tensor.numel, self._resizable)) != self._sizes
        )

    def _current(self) -> "chain[object]":
        return chain.from_iterable(map(dict.values, self._tables))


class Parameters:
    """Keeps the optimizer's groups in step with the model.

    A parameter that is resized, or takes another's name, keeps that place in its group, with fresh
    state. Any other that becomes trainable goes into a new group with the recipe's options. The
    user may instead add a group of their own before the next step.
    """

    def __init__(
        self, engine: Engine, optimizer: GuardedOptimizer, recipe: Recipe, *, joins: bool
    ) -> None:
        self._engine, self._recipe, self._joins = engine, recipe, joins
        self._model, self._optimizer = engine.model, optimizer
        self._stages = Stages.around(engine.model, recipe, engine.topology) if joins else ONE_STAGE
        optimizer.watch(self._model)
        self._names = optimizer.names
        self._refused: set[Tensor] = set()
        """The trainable parameters that the engine has not taken on."""
        self._first = {name for group in group_names(optimizer, self._names) for name in group}
        """The names that the optimizer began with."""
        self._joined: set[Tensor] = set()
        """The parameters that the recipe has given a group since."""
        self._began_trainable = {name: p.requires_grad for p, name in self._names.items()}
        self._known = {param for param in self._names if param.requires_grad}
        """Those that the engine has been told of."""
        self._waiting: list[Tensor] = []
        self._watch = self._new_watch()

    def refresh(self) -> None:
        """Follow any change to the model, but add no group yet. All ranks call this."""
        if not self._watch.changed():
            return
        for param in self._watch.resized():
            self._optimizer.state.pop(param, None)
        earlier, names = self._names, names_of(self._model)
        new = dict.fromkeys(p for p in names if p.requires_grad and p not in self._known)
        gone = {param: name for param, name in earlier.items() if param not in names}
        refused = new.keys() - (self._engine.adopt(new, gone) if new or gone else ())
        if gone or len(names) != len(earlier):
            self._optimizer.watch(self._model)
        self._names = self._optimizer.names = names
        self._known = {*self._known.difference(gone), *new}
        self._refused = self._refused.difference(gone) | refused
        self._waiting = [p for p in (*self._waiting, *new) if p in names and p not in refused]
        if gone and not self._engine.owns_optimizer:
            self._replace(gone, {names[param]: param for param in self._waiting})
        self._watch = self._new_watch()

    def join(self) -> bool:
        """Before an update: put what has become trainable into groups. True if there was any."""
        self.refresh()
        if self._refused:
            reason = f"{self._engine.name} cannot take them on; add them before wrapping the model"
            self._refuse(self._refused, reason)
        if not self._waiting:
            return False
        held = set(parameters_of(self._optimizer))
        for other in () if self._joins else instances_of(torch.optim.Optimizer):
            held.update(parameters_in(vars(other).get("param_groups", ())))
        new = [param for param in self._waiting if not _is_held(param, held)]
        if not self._joins:
            self._refuse(new, "the optimizer is your own; call stepper.optimizer.add_param_group")
        elif new:
            for group in self._new_groups(new):
                self._add(group, by_recipe=True)
        self._waiting = []
        return True

    def zero_grad(self) -> None:
        """Drop the gradients of the parameters that are about to join a group."""
        if self._joins and (self._waiting or self._watch.changed()):
            for param in (*self._names, *self._model.parameters()):
                param.grad = None

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        added = {
            self._names[param]: param in self._joined
            for param in parameters_of(self._optimizer)
            if param in self._names and self._names[param] not in self._first
        }
        flags = {
            name: param.requires_grad
            for param, name in self._names.items()
            if name in added or param.requires_grad != self._began_trainable.get(name)
        }
        return {"added": added, "requires_grad": flags}

    def names_after_restore(self, state: Mapping[str, Any]) -> list[str]:
        """The names that the optimizer will hold once `restore` has matched `state`."""
        self.refresh()
        groups = group_names(self._optimizer, self._names)
        kept = [name for index in self._kept_groups(state) for name in groups[index]]
        return kept + [
            name for group in self._missing_groups(state, kept) for name in group["params"]
        ]

    def restore(self, state: Mapping[str, Any]) -> None:
        """Give the model and the optimizer the changes that the saved run had made to them."""
        by_name = {name: param for param, name in self._names.items()}
        flags, groups, kept = {}, self._optimizer.param_groups, self._kept_groups(state)
        for index in reversed(range(len(groups))):
            for param in () if index in kept else groups.pop(index)["params"]:
                self._optimizer.state.pop(param, None)
                self._known.discard(param)
                self._joined.discard(param)
                flags[self._names[param]] = self._began_trainable.get(self._names[param], True)
        held = [name for group in group_names(self._optimizer, self._names) for name in group]
        for saved in self._missing_groups(state, held):
            names = saved["params"]
            params = [by_name[name] for name in names]
            if self._joins and state["added"][names[0]]:
                for group in self._new_groups(params):
                    self._add(group, by_recipe=True)
            else:  # as the program had added it
                initial = saved.get(INITIAL, {}).items()
                own = {k: v for k, v in initial if k not in WHOLE_OPTIMIZER and v != AS_SAVED}
                self._add(own | {"params": params, "param_names": names}, by_recipe=False)
            flags |= dict.fromkeys(names, True)
        for name, flag in (flags | state["requires_grad"]).items():
            if name in by_name:
                set_trainable(by_name[name], flag)
        self._watch = self._new_watch()

    def _kept_groups(self, state: Mapping[str, Any]) -> set[int]:
        """All but those that the recipe has added here, and that the saved run lacks."""
        return {
            index
            for index, group in enumerate(self._optimizer.param_groups)
            if all(self._names[p] in state["added"] for p in group["params"] if p in self._joined)
        }

    def _missing_groups(self, state: Mapping[str, Any], held: list[str]) -> list[Group]:
        """The groups that the saved run had added, for the parameters that have none here."""
        free = state["added"].keys() & set(self._names.values()).difference(held)
        groups = (state["optimizer"] or {}).get("param_groups", ())
        cut = [group | {"params": [n for n in group["params"] if n in free]} for group in groups]
        return [group for group in cut if group["params"]]

    def _new_groups(self, params: list[Tensor]) -> list[Group]:
        return parameter_groups(self._model, self._recipe, self._stages, only=set(params))

    def _add(self, group: Group, *, by_recipe: bool) -> None:
        if "param_names" not in self._optimizer.param_groups[0]:
            group.pop("param_names")
        self._optimizer.add_param_group({"lr_scale": 1.0, **group})
        self._joined.update(group["params"] if by_recipe else ())

    def _replace(self, gone: Mapping[Tensor, str], successors: Mapping[str, Tensor]) -> None:
        held = set(parameters_of(self._optimizer))
        for group in self._optimizer.param_groups:
            for index, param in reversed(list(enumerate(group["params"]))):
                if param not in gone:
                    continue
                self._optimizer.state.pop(param, None)
                if (successor := successors.get(gone[param])) is not None and successor not in held:
                    group["params"][index] = successor
                    self._joined.update([successor] if param in self._joined else ())
                else:
                    for key in {"params", "param_names"} & group.keys():
                        del group[key][index]

    def _new_watch(self) -> _ModelWatcher:
        idle = [param for param in self._names if param not in self._known]
        sized = (param for param in self._names if param in self._known and not is_lazy(param))
        resizable = [] if self._engine.lockstep else list(sized)
        return _ModelWatcher(self._model, list(dict.fromkeys(map(_flag_holder, idle))), resizable)

    def _refuse(self, params: Collection[Tensor], reason: str) -> None:
        if names := sorted(self._names[param] for param in params if param.requires_grad):
            raise TrainingError(
                f"{listing(names)} became trainable during the run, and would not be updated: "
                f"{reason}, or freeze them. Then call step() again"
            )


def _flag_holder(param: Tensor) -> Tensor:
    """Without use_orig_params, FSDP1 freezes and unfreezes only whole flat parameters."""
    return fsdp1.flat_of(param) if fsdp1.is_stand_in(param) else param


def set_trainable(param: Tensor, flag: bool) -> None:
    param.requires_grad = _flag_holder(param).requires_grad = flag


def _is_held(param: Tensor, held: set[Tensor]) -> bool:
    return param in held or _flag_holder(param) in held
