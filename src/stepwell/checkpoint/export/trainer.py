"""A checkpoint from which transformers' own Trainer goes on, with its moments and its schedule."""

import io
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint.export.merge import skeleton
from stepwell.checkpoint.export.model import Files, Model, as_it_is
from stepwell.checkpoint.export.moments import group_for, handed_back, is_torchao
from stepwell.checkpoint.format.tensors import Stream, stream_of
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.layouts.base import CONFIG, WEIGHTS, WeightFile
from stepwell.checkpoint.native import NativeRun
from stepwell.compat.archives import streamed_archive
from stepwell.errors import CheckpointError, listing
from stepwell.logs import history
from stepwell.names import named_parameters
from stepwell.recipe.roles import not_decayed
from stepwell.runtime.options import Extras, options_of
from stepwell.runtime.resume import INITIAL

_MOMENTS = {"exp_avg", "exp_avg_sq"}
_BOOKKEEPING = {"params", "param_names", INITIAL, *options_of(Extras)} - {"maximize"}
_OPTIONS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")
_ONLY_OURS = ("cautious_decay", "adaptive_clip", "scheduled_decay")
_HOW = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}
_CONTROL = ("training_stop", "epoch_stop", "save", "evaluate", "log")


def trainer_files(model: Model, dtype: torch.dtype | None, limit: int) -> Files:
    saved = model.saved
    if not isinstance(saved, NativeRun):
        raise CheckpointError(
            f"{saved.folder} is a {saved.kind} checkpoint; --to trainer takes one of stepwell's"
        )
    optim = read_object(saved.folder / history.ARGUMENTS).get("optim") or ""
    if is_torchao(optim):
        import_module("torchao.optim")  # which has the classes of its packed tensors
    stepper, optimizer = _optimizer_of(model, saved, optim)
    groups = _groups(model, optimizer, stepper, optim)
    files = _as_trainer_loads(model).files(dtype, limit)
    size = 12 * sum(tensor.shape.numel() for tensor in model.tensors.values())
    moments = streamed_archive(_by_position(model, optimizer["state"], groups, optim))
    files["optimizer.pt"] = Stream(moments, size)
    small = {"scheduler.pt": _archive(_schedule(saved, groups, stepper))}
    small[history.NAME] = _progress(saved)
    if scaler := _scaler(saved, stepper):
        small["scaler.pt"] = _archive(scaler)
    for rank in range(ranks := saved.manifest.ranks):
        state = saved.state(f"ranks/{rank}/generators" if rank else "generators")
        name = f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"
        small[name] = _archive(_generators(state, is_distributed=ranks > 1))
    return files | {name: stream_of(content) for name, content in small.items()}


def _as_trainer_loads(model: Model) -> Model:
    """The Trainer gives a file's tensors to `load_state_dict`, and ignores those that do not fit.

    So it needs the module's own names: split experts would be dropped without a word. Only an
    adapter in PEFT's wrapper is loaded from its library's files.
    """
    layout = model.layout
    if layout.library == "peft":
        tops = [path for path in layout.files if "/" not in path]
        is_copy = "default" not in model.notes.get("adapters", ["default"])
        files = {
            path: file for path, file in layout.files.items() if not (is_copy and path in tops)
        }
        return replace(model, layout=replace(layout, files=files))
    tied = model.notes["aliases"] if not layout.is_adapter else {}
    file: WeightFile = as_it_is(WEIGHTS, model.tensors, tied)[WEIGHTS]
    companions = {n: c for n, c in layout.companions.items() if "adapter_config" not in n}
    return replace(model, layout=replace(layout, files={WEIGHTS: file}, companions=companions))


def _optimizer_of(model: Model, saved: NativeRun, optim: str) -> tuple[Any, Mapping[str, Any]]:
    """The Stepper's state or None, and the state of the one optimizer that trains the model.

    Unless the Trainer's `optim` argument built it, it has to fit the Trainer's default.
    """
    found = list(saved.module(model.entry).optimizers())
    if len(found) != 1:
        problem = "several optimizers" if found else "no optimizer's state"
        if "zero" in saved.manifest.entries.values():
            problem = "only DeepSpeed's own shards of the optimizer's state"
        raise CheckpointError(
            f"{saved.folder} has {problem} for {model.entry!r}; export the weights alone, and "
            "start a new run from them"
        )
    stepper, optimizer = found[0]
    name = stepper["recipe"]["optimizer"]["name"] if stepper else "adamw"
    has_moments = all(each.keys() >= _MOMENTS for each in optimizer["state"].values())
    is_adam = all("amsgrad" in group for group in optimizer["param_groups"])
    if "apollo" in optim:
        raise CheckpointError("the stock Trainer cannot resume APOLLO; export the weights alone")
    if not (optim or (has_moments and is_adam)):
        raise CheckpointError(
            f"{saved.folder} was trained with {name if name != 'adamw' else 'another optimizer'}, "
            "and only Adam's and AdamW's moments fit the Trainer's AdamW; export the weights alone"
        )
    return stepper, optimizer


def _groups(
    model: Model, optimizer: Mapping[str, Any], stepper: Any, optim: str
) -> list[dict[str, Any]]:
    """The Trainer's two groups, decayed and not, each with the options of its parameters."""
    options: dict[str, tuple[tuple[str, Any], ...]] = {}
    lost = set()
    for group in read_all(optimizer["param_groups"]):
        peak = stepper and stepper["recipe"]["optimizer"]["lr"] * group.get("lr_scale", 1.0)
        fields = {"initial_lr": group["lr"], **group} | ({"initial_lr": peak} if stepper else {})
        keys = sorted(fields.keys() - _BOOKKEEPING) if optim else _OPTIONS
        chosen = tuple((key, _number(fields[key])) for key in keys)
        options |= dict.fromkeys(group["params"], chosen)
        if not optim and group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            lost.add("Adam's coupled weight decay")
        lost |= {key for key in _ONLY_OURS if group.get(key)}
    roles = _decayed(model, options)
    if untrained := [name for name in roles if name not in options]:
        lost.add(f"leaving {listing(untrained)} untrained")
    groups = []
    for is_decayed in (True, False):
        names = [name for name, decayed in roles.items() if decayed == is_decayed]
        counts = Counter(options[name] for name in names if name in options)
        usual = (counts or Counter(options.values())).most_common(1)[0][0]
        for name in (name for name in names if options.get(name, usual) != usual):
            others = [key for key, _ in sorted(set(options[name]) - set(usual), key=str)]
            lost.add(f"another {' and '.join(others)} for some parameters")
        groups.append({**dict(usual), **_HOW, "params": names})
    if lost:
        raise CheckpointError(
            f"the Trainer's AdamW has two groups, and would go on without {listing(sorted(lost))}; "
            "go on in stepwell's Trainer, or export the weights alone"
        )
    return groups


def _decayed(model: Model, trained: Mapping[str, Any]) -> dict[str, bool]:
    """Each trainable parameter in the model's order, and whether the Trainer decays it."""
    if "decayed" in model.notes:
        return dict(model.notes["decayed"])
    if CONFIG not in model.layout.companions:
        raise CheckpointError(
            f"{model.saved.folder} does not record the order of its parameters; resume it, save "
            "it again, and export that"
        )
    config = json.loads(model.layout.companions[CONFIG])
    module = skeleton(config, model.saved.folder, trust_remote_code=False)
    exempt = not_decayed(module, "biases_and_norms")
    return {
        name: param not in exempt for name, param in named_parameters(module) if name in trained
    }


def _by_position(
    model: Model, states: Mapping[str, Mapping[str, Any]], groups: list[dict[str, Any]], optim: str
) -> dict[str, Any]:
    aliases, sparse = model.notes["aliases"], model.notes.get("embeddings", ())
    positions = {name: at for at, name in enumerate(n for each in groups for n in each["params"])}
    state = {
        at: handed_back(states[name], model.tensors[aliases.get(name, name)], optim, name in sparse)
        for name, at in positions.items()
        if name in states
    }
    numbered = [
        {**group_for(each, optim), "params": [positions[name] for name in each["params"]]}
        for each in groups
    ]
    return {"state": state, "param_groups": numbered}


def _schedule(saved: NativeRun, groups: list[dict[str, Any]], stepper: Any) -> dict[str, Any]:
    """The schedule's position, as `LambdaLR` saves it. The Trainer's arguments give the curve."""
    own = {} if stepper else _object_with(saved, "last_epoch")
    step = stepper["schedule_step"] if stepper else own.get("last_epoch", saved.step)
    scalars = {key: value for key, value in own.items() if not isinstance(value, list | dict)}
    return scalars | {
        "last_epoch": step,
        "_step_count": step + 1,
        "base_lrs": [group["initial_lr"] for group in groups],
        "_last_lr": [group["lr"] for group in groups],
        "lr_lambdas": [None] * len(groups),
    }


def _scaler(saved: NativeRun, stepper: Any) -> dict[str, Any]:
    if not (stepper and (scale := read_all(stepper["loss_scale"]))):
        return _object_with(saved, "_growth_tracker")
    state = {"scale": float(scale["scale"]), "_growth_tracker": int(scale["good_steps"])}
    interval = stepper["recipe"]["loss_scale"]["growth_interval"]
    return state | {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": interval}


def _object_with(saved: NativeRun, key: str) -> dict[str, Any]:
    """The state of the first entry that has `key`, whatever the entry is called."""
    for entry, kind in saved.manifest.entries.items():
        state = saved.state(f"state/{entry}", lazily=True) if kind == "object" else None
        if isinstance(state, dict) and key in state:
            return dict(read_all(state))
    return {}


def _progress(saved: NativeRun) -> bytes:
    """`trainer_state.json`, with the two keys without which the stock Trainer fails to resume."""
    control = {"args": {f"should_{each}": False for each in _CONTROL}, "attributes": {}}
    state = {"train_batch_size": 1, "stateful_callbacks": {"TrainerControl": control}}
    state |= read_object(saved.folder / history.NAME, is_state=True)
    if best := state.get("best_model_checkpoint"):
        state["best_model_checkpoint"] = str(saved.path.parent / str(best).rpartition("/")[2])
    return json.dumps(state, indent=2).encode()


def _generators(state: Mapping[str, Any], *, is_distributed: bool) -> dict[str, Any]:
    numpy, inner = state["numpy"], state["numpy"]["state"]
    legacy = numpy["bit_generator"], inner["key"], inner["pos"], numpy["has_gauss"], numpy["gauss"]
    result = {"python": state["python"], "numpy": legacy, "cpu": state["torch"]}
    if "cuda" in state:
        own = state["cuda"][state.get("cuda_device", 0)]
        result["cuda"] = state["cuda"] if is_distributed else own
    return result


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value


def _archive(data: object) -> bytes:
    torch.save(data, file := io.BytesIO())
    return file.getvalue()
