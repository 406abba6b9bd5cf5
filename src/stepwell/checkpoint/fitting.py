"""Fitting saved states to a run with other trained parameters, stages, shapes or another schedule.

An entry is given a state that it could have saved itself, so that loading has only one path.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint.entries.base import Entry
from stepwell.checkpoint.entries.flat import names_in_flats
from stepwell.checkpoint.entries.module import ModuleEntry
from stepwell.checkpoint.entries.optimizer import LOOSE, OWN_LAYOUT, OptimizerEntry, StepperEntry
from stepwell.checkpoint.format.lazy import LazyTensor
from stepwell.checkpoint.growth import grown, grown_state, has_grown
from stepwell.checkpoint.layouts.base import Weights
from stepwell.checkpoint.layouts.frozen import UNCHECKED, differing
from stepwell.checkpoint.layouts.module_state import ModuleState
from stepwell.compat.fsdp1 import unflattened
from stepwell.distributed.shards import shape_of
from stepwell.errors import CheckpointError, listing
from stepwell.names import names_of
from stepwell.rule import Rule
from stepwell.runtime.groups import Group
from stepwell.runtime.named import group_names
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.resume import AS_SAVED, INITIAL, as_plain
from stepwell.runtime.state_dicts import unpack

_RATES = "lr", "initial_lr", "max_lr", "min_lr"
_MOMENTA = "max_momentum", "base_momentum", "momentum", "betas"


def names_in(entries: Mapping[str, Entry]) -> dict[str, set[str]]:
    """The names of this rank's tensors, for each module and optimizer."""
    names = {}
    for name, entry in entries.items():
        if isinstance(entry, ModuleEntry):
            with unflattened(entry.target):
                state = ModuleState(entry.target)
            names[name] = {*state.tensors, *state.extra}
        elif isinstance(entry, OptimizerEntry):
            names[name] = set(entry.names.values())
    return names


@dataclass
class Fitting:
    """Give it the modules first, as what becomes of a weight decides on its moments."""

    strict: bool
    restarts_schedule: bool
    elsewhere: Mapping[str, Collection[str]]
    """By entry, the names that only other pipeline stages have."""
    left: dict[str, list[str]] = field(default_factory=dict)
    """Names, by what became of them."""
    _shapes: dict[Tensor, torch.Size | None] = field(default_factory=dict)
    """The earlier shape of each parameter that has grown, and None for a new one."""
    _trains: dict[Tensor, bool] = field(default_factory=dict)
    _tied: dict[Tensor, tuple[str, str]] = field(default_factory=dict)
    """A parameter's name, and the one under which it was saved."""

    def fitted(self, entry: Entry, state: Any) -> Any:
        if isinstance(entry, ModuleEntry):
            with unflattened(entry.target):
                return self._for_module(entry, state)
        if isinstance(entry, OptimizerEntry):
            return self._for_optimizer(entry, state)
        return state

    def renew(self, fresh: Iterable[Entry], taken: Iterable[Entry]) -> None:
        """The parameters that only `fresh` modules have get fresh moments too."""
        new, old = (
            {p for each in entries if isinstance(each, ModuleEntry) for p in names_of(each.target)}
            for entries in (fresh, taken)
        )
        self._shapes |= dict.fromkeys(new - old)

    def __str__(self) -> str:
        return "; ".join(f"{fate}: {listing(names, most=8)}" for fate, names in self.left.items())

    def note(self, fate: str, names: Collection[str]) -> None:
        if names:
            self.left[fate] = list(dict.fromkeys([*self.left.get(fate, ()), *names]))

    def _for_module(self, entry: ModuleEntry, saved: Weights) -> Weights:
        params = {name: param for param, name in names_of(entry.target).items()}
        self._trains |= {params[n]: flag for n, flag in saved.trainable.items() if n in params}
        self._tied |= {params[n]: (n, first) for n, first in saved.aliases.items() if n in params}
        if self.strict and not self.elsewhere.get(entry.name):
            return saved
        state = ModuleState(entry.target)
        tensors = {**saved.tensors, **{n: saved.tensors[key] for n, key in saved.aliases.items()}}
        names = {*tensors, *saved.extra, *saved.frozen}
        dropped, fresh = names.intersection(self.elsewhere.get(entry.name, ())), list[str]()
        if not self.strict:
            surplus = names - dropped - {*state.tensors, *state.extra, *state.lazy}
            self.note("not taken", sorted(surplus))
            changed = self._fit_tensors(tensors, state.tensors, params, saved.frozen)
            other_base = differing(state.tensors, saved.frozen, entry.topology)
            self.note("frozen, at other values", other_base)
            fresh = [name for name in (*changed, *other_base) if name not in tensors]
            dropped |= surplus
            if (changed or surplus) and entry.in_engine and saved.resumes:
                raise CheckpointError(
                    "DeepSpeed resumes only the very same model; add weights_only=True"
                )
        extra = {} if self.strict else state.extra
        return replace(
            saved,
            tensors={name: each for name, each in tensors.items() if name not in dropped},
            aliases={},
            extra=extra | {name: each for name, each in saved.extra.items() if name not in dropped},
            frozen={name: each for name, each in saved.frozen.items() if name not in dropped}
            | dict.fromkeys(fresh, UNCHECKED),
        )

    def _fit_tensors(
        self,
        saved: dict[str, LazyTensor],
        live: Mapping[str, Tensor],
        params: Mapping[str, Tensor],
        left_out: Collection[str] = (),
    ) -> list[str]:
        """Grow or remove those of `saved` that have another shape. Gives what is not as it was."""
        changed = []
        for name, tensor in live.items():
            earlier = saved[name].shape if name in saved else None
            if name in left_out or earlier == shape_of(tensor):
                continue
            if earlier is not None and has_grown(earlier, shape_of(tensor)):
                saved[name] = grown(saved[name], tensor)
                self.note("with new rows", [name])
            else:
                saved.pop(name, None)
                earlier = None
                self.note("started afresh", [name])
            changed.append(name)
            self._shapes |= {params[name]: earlier} if name in params else {}
        return changed

    def _for_optimizer(self, entry: OptimizerEntry, state: Any) -> Any:
        state, is_stepper = dict(state), isinstance(entry, StepperEntry)
        if not self.strict and LOOSE in state:
            state[LOOSE], loose = dict(state[LOOSE]), entry.loose()
            params = {name: param for param, name in entry.names.items()}
            self._fit_tensors(state[LOOSE], loose, params)
        if is_stepper and self.restarts_schedule and "recipe" in state:
            now, then = entry.target.recipe.to_dict(), state["recipe"]
            optimizer = then["optimizer"] | {"lr": now["optimizer"]["lr"]}
            recipe = then | {"schedule": now["schedule"], "optimizer": optimizer}
            state |= {"schedule_step": 0, "plateau": None, "recipe": recipe}
        named = state.get("optimizer") if is_stepper else state
        if named is None or OWN_LAYOUT in named:
            return state
        if isinstance(entry, StepperEntry):
            held = entry.target.names_after_restore(state)
        else:
            held = [name for group in group_names(entry.optimizer, entry.names) for name in group]
        named = self._with_members(entry, named if is_stepper else unpack(named), set(held))
        if self.restarts_schedule:
            groups = named["param_groups"]
            named["param_groups"] = [_unscheduled(each, has_stepper=is_stepper) for each in groups]
        return state | {"optimizer": named} if is_stepper else named

    def _with_members(
        self, entry: OptimizerEntry, named: Mapping[str, Any], held: set[str]
    ) -> dict[str, Any]:
        """The state dict of just the parameters that the optimizer now has, at their shapes."""
        params = {name: param for param, name in entry.names.items()}
        states = dict(named["state"])
        groups = [{**group, "params": list(group["params"])} for group in named["param_groups"]]
        places = {name: group for group in groups for name in group["params"]}
        for name in held & params.keys() - places.keys():
            own, first = self._tied.get(params[name], (name, name))
            if (twin := name.removesuffix(own) + first) in places:  # tied then, on two stages now
                places[name] = places[twin]
                places[name]["params"].append(name)
                states |= {name: states[twin]} if twin in states else {}

        gone = places.keys() - held - names_in_flats(entry.optimizer, entry.names)
        frozen = {n for n in gone & params.keys() if not self._will_train(params[n])}
        elsewhere = gone.intersection(self.elsewhere.get(entry.name, ()))
        dropped = frozen | elsewhere if self.strict else gone
        self.note("no longer trained", sorted(dropped & params.keys() & states.keys()))
        for group in groups:
            group["params"] = [name for name in group["params"] if name not in dropped]
        states = {name: each for name, each in states.items() if name not in dropped}

        members = group_names(entry.optimizer, entry.names)
        for group, names in zip(entry.optimizer.param_groups, members, strict=True):
            if new := [n for n in names if n in held and n in params and n not in places]:
                self.note("newly trained", [n for n in new if params[n] not in self._shapes])
                if (sibling := next((places[n] for n in names if n in places), None)) is None:
                    groups.append(sibling := _joining(group, groups[0], entry.optimizer))
                sibling["params"] += new
            for name, param in zip(names, group["params"], strict=True):
                if param in self._shapes and name in states:
                    self._resize(entry, group, name, param, states)
        return {**named, "state": states, "param_groups": groups}

    def _resize(
        self, entry: OptimizerEntry, group: Group, name: str, param: Tensor, states: dict[str, Any]
    ) -> None:
        state, earlier = states.pop(name), self._shapes[param]
        if earlier is None:
            return
        if (larger := grown_state(state, earlier, param, entry.optimizer, group)) is None:
            self.note("with fresh moments", [name])
        else:
            states[name] = larger

    def _will_train(self, param: Tensor) -> bool:
        return self._trains.get(param, param.requires_grad)


def _joining(live: Group, saved: Group, optimizer: torch.optim.Optimizer) -> Group:
    """A group that the saved run lacked. It shares the progress of `saved`, such as Prodigy's d."""
    initial, is_ours = saved.get(INITIAL, {}), isinstance(optimizer, Optimizer)
    edited = {key for key in initial.keys() & saved.keys() if as_plain(saved[key]) != initial[key]}
    shared = {"train_mode"} if is_ours else edited - {*_RATES, "lr_scale", "weight_decay"}
    if isinstance(optimizer, Optimizer) and optimizer.rule.sums is not Rule.sums:
        shared |= optimizer.group_state_names()
    group = {key: value for key, value in live.items() if key != "param_names"}
    group |= {key: saved[key] for key in shared & saved.keys()} | {"params": []}
    if saved.get("initial_lr") and "initial_lr" in live:
        group["lr"] = live["initial_lr"] * saved["lr"] / saved["initial_lr"]
    return group


def _unscheduled(saved: Group, *, has_stepper: bool) -> Group:
    """Without what the schedule wrote, so that the program's values hold.

    A Stepper writes its rates anew at each step.
    """
    written = ["scheduled_decay", "weight_decay"] if saved.get("scheduled_decay") else []
    if not has_stepper:
        written += [*_RATES, *(_MOMENTA if "max_momentum" in saved else ())]
        saved = saved | {INITIAL: saved.get(INITIAL, {}) | {"lr": AS_SAVED}}
    return {key: value for key, value in saved.items() if key not in written}
