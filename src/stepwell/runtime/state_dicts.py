"""An optimizer's state dict, whose set of keys never grows.

`torch.distributed.checkpoint` asks a checkpoint for every key of the optimizer that it loads into,
and fails if one is missing. So a key that we added would shut out every earlier checkpoint, and
torch's own. Whatever stepwell adds to a group therefore travels as one string, under a key that
those checkpoints have already. Each option that moved there leaves an empty dict: that is no key
to a checkpoint, while torch's flattened state dicts need an entry for each key of a live group.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stepwell import migrations
from stepwell.distributed.shards import local
from stepwell.errors import OptimizerError, listing
from stepwell.kernels.store import SMALL
from stepwell.precision.masters import HIDDEN_NAMES
from stepwell.rule import Rule
from stepwell.runtime.groups import Group
from stepwell.runtime.resume import INITIAL, as_plain
from stepwell.runtime.settings import Settings
from stepwell.runtime.state.fitting import misfit
from stepwell.runtime.state.layout import AVERAGE, NORM_AVERAGE, Layout, layout_of

_MARK = "stepwell:"
_CARRIERS = "foreach", "backend", "stepwell"
_CODES = {torch.int16: "int16", torch.int8: "int8", torch.uint8: "uint8"}

_OPTIONAL = frozenset({"max_exp_avg_sq", "projection", "momentum_buffer", AVERAGE, NORM_AVERAGE})
"""State that an option switches on and off, and that can start afresh."""

_HARMLESS = frozenset({"step", "RMS", "y", "kahan_comp", *HIDDEN_NAMES})


def pack(
    state_dict: StateDict, guards: Mapping[str, Any], added: Collection[str], carrier: str
) -> StateDict:
    """With the guards, and each group's `added` options and dtypes, as text under its `carrier`."""
    groups: list[Group] = []
    for group in state_dict["param_groups"]:
        moved = {key: as_plain(group[key]) for key in (*added, carrier) if key in group}
        moved |= {INITIAL: group[INITIAL]} if INITIAL in group else {}
        notes = {"dtypes": _dtypes(state_dict, group), **({} if groups else {"guards": guards})}
        record = json.dumps(moved | notes, sort_keys=True)
        groups.append({**group, **{key: {} for key in moved}, carrier: _MARK + record})
    return {**state_dict, "param_groups": groups}


def unpack(state_dict: Mapping[str, Any]) -> StateDict:
    """Any optimizer's state dict with each option under its own key, and "guards" at the top."""
    result = migrations.optimizer_state(state_dict)
    groups, result["param_groups"] = result["param_groups"], []
    for given in groups:
        group: Group = {}
        for key, value in given.items():
            if key in _CARRIERS and isinstance(value, str) and value.startswith(_MARK):
                record = json.loads(value.removeprefix(_MARK))
                result |= {"guards": record.pop("guards")} if "guards" in record else {}
                _check_not_cast(record.pop("dtypes", {}), _dtypes(result, given))
                group |= _with_tuples(record)
            elif not (isinstance(value, dict) and not value):
                group[key] = value
        if "state_bits" in given.keys() - group.keys():  # a checkpoint had no record to fill in
            _check_not_cast(_cast_codes(result, given), _dtypes(result, given))
        result["param_groups"].append(group)
    return result


def why_foreign(state: Mapping[str, Any], layout: Layout, *, needs_step: bool) -> str | None:
    """Why one parameter's saved `state` is not this rule's, as the end of a sentence about it."""
    wanted = [*layout.moment_names, *(["step"] if needs_step else [])]
    tensors = {name.removesuffix("_scale") for name, v in state.items() if isinstance(v, Tensor)}
    missing = [name for name in wanted if name not in state and name not in _OPTIONAL]
    if missing or tensors - _HARMLESS - _OPTIONAL - set(wanted):
        return (
            f"needs {listing(wanted, 8) or 'no state'}, but the state dict holds "
            f"{listing(state, 8)}; was it saved by another kind of optimizer?"
        )
    if problem := misfit(layout, state):
        return f"{problem}; was the state dict saved for another model?"
    return None


def fits(
    kind: type[Rule],
    group: Group,
    states: Sequence[tuple[Tensor, Mapping[str, Any]]],
    *,
    needs_step: bool,
) -> bool:
    """Whether a group with these options can take these parameters with their saved states."""
    try:
        settings = Settings.of(kind, group)
    except OptimizerError:  # the options do not go together
        return False
    held = ((p, {k: v for k, v in state.items() if v is not None}) for p, state in states)
    return not any(
        state and why_foreign(state, layout_of(settings, param), needs_step=needs_step)
        for param, state in held
    )


def keys_for(groups: list[Group], saved: list[Group]) -> list[list[Any]]:
    """Each parameter's key in a state dict: by name if both sides have the same names, and
    otherwise by position."""
    names, saved_names = (
        [n for g in each for n in g.get("param_names", ())] for each in (groups, saved)
    )
    keys = [key for group in saved for key in group["params"]]
    if len(names) == len(set(names)) == len(keys) and sorted(names) == sorted(saved_names):
        by_name = dict(zip(saved_names, keys, strict=True))
        return [[by_name[name] for name in group.get("param_names", ())] for group in groups]
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved))
    if sizes != saved_sizes:
        raise OptimizerError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but this optimizer's "
            f"are {sizes}; build it with the same groups"
        )
    return [list(group["params"]) for group in saved]


def load_uncast(optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Load into any optimizer, and undo torch's cast of the state to each parameter's dtype."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    optimizer.load_state_dict({key: v for key, v in state_dict.items() if key != "guards"})
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for key, param in zip(keys, params, strict=True):
        _uncast(optimizer.state.get(param, {}), state_dict["state"].get(key, {}))


def _dtypes(state_dict: Mapping[str, Any], group: Group) -> dict[str, list[str]]:
    """By name, the dtypes of a group's codes and remainders, and "float" where codes could be."""
    found = defaultdict[str, set[str]](set)
    for name, tensor in _tensors(state_dict, group):
        size = tensor.size().numel()  # FSDP1's ShardedTensor has no `numel`
        if tensor.dtype in _CODES:
            found[name].add(_CODES[tensor.dtype])
        elif name not in HIDDEN_NAMES and size >= SMALL:
            found[name].add("float")
    return {name: sorted(dtypes) for name, dtypes in found.items()}


def _cast_codes(state_dict: Mapping[str, Any], group: Group) -> dict[str, list[str]]:
    parts = ((name, local(tensor)) for name, tensor in _tensors(state_dict, group))
    floats = ((n, t) for n, t in parts if t.is_floating_point() and t.numel() > 1)
    return {name: ["int8"] for name, tensor in floats if migrations.are_cast_codes(tensor)}


def _tensors(state_dict: Mapping[str, Any], group: Group) -> Iterator[tuple[str, Tensor]]:
    for state in map(state_dict["state"].get, group["params"]):
        if isinstance(state, Mapping):
            yield from ((str(name), t) for name, t in state.items() if isinstance(t, Tensor))


def _check_not_cast(saved: Mapping[str, list[str]], found: Mapping[str, list[str]]) -> None:
    for name in saved:
        if found.get(name, saved[name]) != saved[name]:
            raise OptimizerError(
                f"{name} was saved as {listing(saved[name])} and has since been cast to "
                f"{listing(found[name])}, which loses its values. torch.distributed.checkpoint "
                "does that if state_bits or master_bits has changed; keep them as they were, or "
                "give it planner=stepwell.LoadPlanner()"
            )


def _uncast(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device, copy=True)
    if isinstance(loaded, dict) and isinstance(saved, Mapping):
        loaded.update({key: _uncast(loaded[key], saved[key]) for key in saved if key in loaded})
    elif (
        type(loaded) in (list, tuple) and isinstance(saved, Sequence) and len(saved) == len(loaded)
    ):
        return type(loaded)(map(_uncast, loaded, saved))
    return loaded


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
