"""An optimizer's state under FSDP1: saved by the model's own names and shapes, and loaded back.

The optimizer holds flat parameters, or flat views of them: the "holders". State with an element for
each of a holder's elements is saved as a part of a whole tensor, like any other shard. Low-bit
state has blocks that ignore the parameters' rows, so it is saved as it is, under `flat_runs`. That
resumes bit for bit in the same sharding, and is decoded for any other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepwell.checkpoint.format.lazy import Assembled, Computed, LazyTensor, Part
from stepwell.checkpoint.format.values import read_all
from stepwell.compat import fsdp1
from stepwell.distributed.shards import FlatShard
from stepwell.distributed.topology import Topology
from stepwell.errors import CheckpointError
from stepwell.precision.masters import HIDDEN_NAMES
from stepwell.runtime.groups import parameters_of
from stepwell.runtime.named import Names, group_names
from stepwell.runtime.optimizer import Optimizer
from stepwell.runtime.resume import INITIAL

RUNS = "flat_runs"
State = dict[str, Any]


class _Run(NamedTuple):
    """Some consecutive elements of a parameter, and where a holder has them."""

    name: str
    start: int
    length: int
    offset: int


@dataclass(frozen=True)
class _Holder:
    param: Tensor
    shapes: dict[str, torch.Size]
    """Of all its parameters, whether or not this rank has any of their elements."""
    runs: tuple[_Run, ...]
    length: int


def _holders(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, _Holder]:
    """By the names that `named_state_dict` has for them."""
    labels = chain.from_iterable(group_names(optimizer, names))
    pairs = zip(labels, parameters_of(optimizer), strict=True)
    return {label: _holder(p, label, names) for label, p in pairs if Topology.is_flattened(p)}


def _holder(param: Tensor, label: str, names: Names) -> _Holder:
    is_flat = fsdp1.is_flat_parameter(param)
    shapes, runs = {}, []
    for index, view in enumerate(fsdp1.views_of(param) if is_flat else [param]):
        piece, name = fsdp1.piece_of(view), names.get(view, f"{label}.{index}")
        assert piece is not None
        shapes[name] = piece.shape
        if length := piece.place.stop - piece.place.start:
            runs.append(_Run(name, piece.start, length, piece.place.start if is_flat else 0))
    length = len(param) if is_flat else sum(run.length for run in runs)
    return _Holder(param, shapes, tuple(runs), length)


def names_in_flats(optimizer: torch.optim.Optimizer, names: Names) -> set[str]:
    """The model's parameters that the optimizer holds in flattened form."""
    return {name for holder in _holders(optimizer, names).values() for name in holder.shapes}


def by_model_names(
    named: State, optimizer: torch.optim.Optimizer, names: Names, topology: Topology
) -> State:
    """`named` with FSDP1's flat state split by the model's own parameters. All ranks call this."""
    if not (holders := _holders(optimizer, names)):
        return named
    own = {label: named["state"].get(label, {}) for label in holders}
    outlines = {
        label: _Outline(
            topology.holders(holder.param) or topology.ranks,
            holder.runs,
            holder.length,
            {key: _form_of(value) for key, value in own[label].items() if holder.runs},
        )
        for label, holder in holders.items()
    }
    with closing(topology.side_group()) as group:
        summaries = group.exchange_once((group.ranks[group.rank], outlines), _summaries)
        # A rank that holds none of a parameter's state gets its scalars from the first that does.
        scalars = group.gather_objects(
            {
                label: {k: _on_host(v) for k, v in own[label].items() if _form_of(v) is None}
                for label, summary in summaries.items()
                if summary.first == group.rank
            }
        )
    states = {label: state for label, state in named["state"].items() if label not in holders}
    packed: list[State] = []
    for label, summary in summaries.items():
        shared = {key: own[label].get(key, v) for key, v in scalars[summary.first][label].items()}
        states |= _spread(holders[label], own[label], shared, summary, packed)
    groups = [
        {**group, "params": [n for label in group["params"] for n in _names_in(label, holders)]}
        for group in named["param_groups"]
    ]
    return {**named, "state": states, "param_groups": groups, **({RUNS: packed} if packed else {})}


class _Form(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size


class _Outline(NamedTuple):
    """What one rank has of a holder's state, without the values."""

    ranks: tuple[int, ...]
    runs: tuple[_Run, ...]
    length: int
    forms: dict[str, _Form | None]
    """None for a scalar."""


class _Summary(NamedTuple):
    """What all the ranks have of a holder's state."""

    first: int
    """The first rank that has any."""
    dtypes: dict[str, torch.dtype]
    """Of the state that can be split by name."""
    kept_whole: list[_Outline]
    """Each distinct shard, with the forms of the rest."""


def _form_of(value: Any) -> _Form | None:
    return _Form(value.dtype, value.shape) if isinstance(value, Tensor) and value.dim() else None


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _summaries(reports: Sequence[tuple[int, Mapping[str, _Outline]]]) -> list[dict[str, _Summary]]:
    """For each rank, those of its holders that have state on any rank."""
    places = {rank: place for place, (rank, _) in enumerate(reports)}

    @cache
    def summary(label: str, ranks: tuple[int, ...]) -> _Summary | None:
        found = ((places[rank], reports[places[rank]][1].get(label)) for rank in ranks)
        if not (theirs := {place: each for place, each in found if each and each.forms}):
            return None
        dtypes, whole = defaultdict[str, list[torch.dtype]](list), set()
        for outline in theirs.values():
            for key, form in outline.forms.items():
                if form is not None:
                    dtypes[key].append(form.dtype)
                    if form.shape != (outline.length,) or f"{key}_scale" in outline.forms:
                        whole.add(key)
        kept = [
            _Outline((), runs, length, {k: form for k, form in forms.items() if k in whole})
            for _, runs, length, forms in {each.runs: each for each in theirs.values()}.values()
        ]
        # A short run keeps 32 bits where the others have 16.
        split = {k: reduce(torch.promote_types, d) for k, d in dtypes.items() if k not in whole}
        return _Summary(next(iter(theirs)), split, kept if whole else [])

    return [
        {label: found for label, each in own.items() if (found := summary(label, each.ranks))}
        for _, own in reports
    ]


def _names_in(label: str, holders: Mapping[str, _Holder]) -> list[str]:
    return list(holders[label].shapes) if label in holders else [label]


def _spread(
    holder: _Holder, own: State, shared: State, summary: _Summary, packed: list[State]
) -> dict[str, State]:
    """The state of each of the holder's parameters. `packed` gains what cannot be split by name."""

    def shard(values: Tensor | None, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        run = holder.param.new_empty(0) if values is None else values.flatten()
        return FlatShard(run.to(dtype), start, shape, holder.param)

    for _, runs, length, forms in summary.kept_whole:
        tensors = {
            key: shard(own[key] if runs == holder.runs else None, 0, form.shape, form.dtype)
            for key, form in forms.items()
            if form is not None
        }
        packed.append({"runs": list(map(list, runs)), "length": length, "state": tensors})
    states = {name: dict(shared) for name in holder.shapes}
    own_runs = {run.name: run for run in holder.runs}
    for key, dtype in summary.dtypes.items():
        for name, shape in holder.shapes.items():
            run = own_runs.get(name, _Run(name, 0, 0, 0))
            values = own[key][run.offset : run.offset + run.length] if run.length else None
            states[name][key] = shard(values, run.start, shape, dtype)
    return states


def for_holders(saved: State, optimizer: torch.optim.Optimizer, names: Names) -> State:
    """The inverse of `by_model_names`, for `optimizer`'s sharding. No tensor is read yet."""
    holders = _holders(optimizer, names)
    held = {name for holder in holders.values() for name in holder.shapes}
    for param, name in names.items():  # a resume may add groups for parameters that were unfrozen
        if name in saved["state"] and name not in held and Topology.is_flattened(param):
            holders[name] = _holder(param, name, names)
    if not holders and RUNS not in saved:
        return saved
    options = {name: group for group in saved["param_groups"] for name in group["params"]}
    states = {name: dict(state) for name, state in saved["state"].items()}
    packed = {tuple(_Run(*run) for run in each["runs"]): each for each in saved.get(RUNS, ())}
    exact = {
        label: each["state"]
        for label, holder in holders.items()
        if (each := packed.get(holder.runs)) is not None and each["length"] == holder.length
    }
    shapes = {name: param.shape for param, name in names.items()}
    shapes |= {name: shape for each in holders.values() for name, shape in each.shapes.items()}
    settled = {name for label in exact for name in holders[label].shapes}
    settled |= {name for each in holders.values() if not each.runs for name in each.shapes}
    _decode_runs(
        packed, states, {n: s for n, s in shapes.items() if n not in settled}, options, optimizer
    )
    for label, holder in holders.items():
        named = {name: states.pop(name) for name in holder.shapes if name in states}
        for run in holder.runs:
            if any(key.endswith("_scale") for key in named.get(run.name, ())):
                state, shape = named[run.name], holder.shapes[run.name]
                named[run.name] = state | _decoded(state, shape, options[run.name], optimizer)
        if state := _joined(holder, named) | exact.get(label, {}):
            states[label] = state
    labels = {name: label for label, holder in holders.items() for name in holder.shapes}
    groups = [
        {**group, "params": list(dict.fromkeys(labels.get(name, name) for name in group["params"]))}
        for group in saved["param_groups"]
    ]
    rest = {key: value for key, value in saved.items() if key != RUNS}
    return {**rest, "state": states, "param_groups": groups}


def _joined(holder: _Holder, named: Mapping[str, State]) -> State:
    """The holder's state, from that of the parameters of which it has elements."""
    state: State = {}
    sources: dict[str, list[tuple[LazyTensor, _Run]]] = defaultdict(list)
    for run in holder.runs:
        for key, value in named.get(run.name, {}).items():
            if key.endswith("_scale"):
                continue
            if not isinstance(value, LazyTensor) or key == "step":
                state.setdefault(key, value)
            elif value.shape == holder.shapes[run.name]:
                sources[key].append((value, run))
            elif value.shape:
                raise CheckpointError(
                    f"the {key} of {run.name} is {list(value.shape)}, unlike the parameter, so it "
                    "cannot be flattened for FSDP1; use FSDP2, or weights_only=True"
                )
            else:
                state.setdefault(key, value)
    for key, pairs in sources.items():
        dtype = reduce(torch.promote_types, (value.dtype for value, _ in pairs))
        parts = (Part.run(value, run.start, run.length, run.offset) for value, run in pairs)
        state[key] = Assembled.of([holder.length], dtype, parts)
    return state


def _decode_runs(
    packed: Mapping[tuple[_Run, ...], State],
    states: dict[str, State],
    wanted: Mapping[str, torch.Size],
    options: Mapping[str, State],
    optimizer: torch.optim.Optimizer,
) -> None:
    """Give the `wanted` parameters' states whole fp32 moments in place of their packed runs."""
    parts: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for runs, each in packed.items():
        if not (used := [run for run in runs if run.name in wanted]):
            continue
        name, shape = used[0].name, torch.Size([each["length"]])
        state = {"step": states[name].get("step"), **each["state"]}
        for key, moment in _decoded(state, shape, options[name], optimizer).items():
            for run in used:
                parts[run.name, key].append(Part.run(moment, run.offset, run.length, run.start))
    for (name, key), own in parts.items():
        states[name][key] = Assembled.of(wanted[name], torch.float32, own)


def _decoded(
    state: State, shape: torch.Size, options: State, optimizer: torch.optim.Optimizer
) -> dict[str, LazyTensor]:
    """Low-bit moments in fp32, as an optimizer of the same kind with 32-bit state loads them."""
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(
            f"{type(optimizer).__name__}'s state fits only the FSDP1 shards that it was saved "
            "from; shard the model as it was, or start a new run with weights_only=True"
        )
    hidden = "step", *HIDDEN_NAMES
    keys = [k for k, v in state.items() if isinstance(v, LazyTensor) and k not in hidden]

    @cache
    def moments() -> State:
        param = nn.Parameter(torch.empty(shape, device="cpu"))
        scratch: Any = type(optimizer)([param], lr=1.0)
        given = read_all({key: state[key] for key in ("step", *keys)})
        group = read_all(options) | {"gradient_release": False, "backend": "auto", INITIAL: {}}
        group |= {"params": [0], "state_bits": 32, "state_device": None, "shard_state": False}
        scratch.param_groups[0] |= {INITIAL: {}}
        scratch.load_state_dict({"state": {0: given}, "param_groups": [group]})
        return dict(scratch.state[param])

    def moment(key: str) -> Tensor:
        tensor: Tensor = moments()[key]
        return tensor

    wanted = (key for key in keys if not key.endswith("_scale"))
    return {key: Computed(shape, torch.float32, partial(moment, key)) for key in wanted}
