"""One model of a checkpoint, ready to be written: as saved, as an EMA, or as a mean of several."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from stepwell import migrations
from stepwell.checkpoint.foreign.huggingface import HuggingFace
from stepwell.checkpoint.format.lazy import Derived, LazyTensor, is_castable
from stepwell.checkpoint.format.tensors import Stream, stream_of
from stepwell.checkpoint.format.text import read_object
from stepwell.checkpoint.format.values import read_all
from stepwell.checkpoint.layouts.base import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DIFFUSERS_LORA,
    DIFFUSERS_WEIGHTS,
    WEIGHTS,
    Layout,
    WeightFile,
    is_model_file,
    json_file,
)
from stepwell.checkpoint.layouts.module_state import COMPUTED
from stepwell.checkpoint.native import NativeRun
from stepwell.checkpoint.saved import SavedRun, check_placeholders
from stepwell.checkpoint.stored import library_files
from stepwell.checkpoint.stores.paths import (
    DamagedError,
    Location,
    check_link,
    files_in,
    matching,
    name_within,
)
from stepwell.errors import CheckpointError, listing, suggestion
from stepwell.optim.schedule_free import average_from

Files = dict[str, Stream]


@dataclass(frozen=True)
class Model:
    saved: SavedRun
    entry: str
    layout: Layout
    """Its companions include any tokenizer's files."""
    tensors: Mapping[str, LazyTensor]
    """In the model's own dtypes."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What one of our own checkpoints says about the module."""
    unrounded: Mapping[str, LazyTensor] | None = None
    """For tensors that were worked out, their values before rounding."""

    @cached_property
    def precise(self) -> Mapping[str, LazyTensor]:
        """For the tensors that have more bits somewhere. Only this needs the optimizer's files."""
        return self.saved.masters(self.entry) if self.unrounded is None else self.unrounded

    def files(self, dtype: torch.dtype | None, limit: int) -> Files:
        tensors, companions = dict(self.tensors), dict(self.layout.companions)
        config = _config_of(self)
        if dtype is not None:
            if config.get("quantization_config") and not self.layout.is_adapter:
                raise CheckpointError(
                    f"{self.saved.folder} is quantised, and a cast would ruin its scales; export "
                    "it in its own dtype"
                )
            for name, tensor in tensors.items():
                if is_castable(tensor.dtype) and tensor.dtype != dtype:
                    tensors[name] = self.precise.get(name, tensor).to(dtype)
        if (mended := _mended(config, dtype)) != config:
            companions[CONFIG] = json_file(mended)
        files = {**library_files(self.layout, tensors, limit), **companions}
        return {name: stream_of(content) for name, content in files.items()}


def read_model(saved: SavedRun, entry: str | None, *, weights_only: bool = True) -> Model:
    if isinstance(saved, NativeRun):
        saved.check_single_model()
        if saved.stages > 1 and not weights_only:
            raise CheckpointError(
                f"{saved.path} holds the states of {saved.stages} pipeline stages; resume it in "
                "one process, save it, and export that checkpoint"
            )
        is_object = saved.entries.get(entry or "") == "object"
        model = _with_shadows(saved, entry) if entry and is_object else _native(saved, entry)
    else:
        model = _foreign(saved, entry)
    check_placeholders(model.tensors, saved.folder)
    return model


def for_evaluation(model: Model) -> Model:
    """In train mode, a schedule-free optimizer's result is not the weights in the model."""
    return with_ema(model, ema=False) if holds_training_point(model.saved, model.entry) else model


def with_ema(model: Model, *, ema: bool = True) -> Model:
    """With the optimizer's EMA or schedule-free average, for each parameter that has one."""
    averages = _averages(model, ema=ema)
    if not (averages or ema):  # it was saved before its first step
        return model
    if not averages:
        raise CheckpointError(
            f"{model.saved.folder} holds no average of {model.entry!r}; train with the optimizer's "
            "ema_decay, or export a separate EMA module with --entry"
        )
    if computed := [n for n, t in model.tensors.items() if _is_computed(n, t)]:
        raise CheckpointError(
            f"the model's library works out {computed[0].split(':', 2)[2]} from the weights; "
            "resume the run, and save it within optimizer.averaged()"
        )
    return _with_values(model, averages)


def averaged(models: Sequence[Model]) -> Model:
    """The mean of the master weights. Counts and other integers are the last model's."""
    last = models[-1]
    is_packed = any(
        t.dtype.is_floating_point and not is_castable(t.dtype) for t in last.tensors.values()
    )
    if is_packed or (_config_of(last).get("quantization_config") and not last.layout.is_adapter):
        raise CheckpointError(
            f"{last.saved.folder} is quantised, and the mean of its codes and scales is no mean "
            "of its weights; export one checkpoint"
        )
    for model in models:
        shapes, wanted = ({n: t.shape for n, t in each.tensors.items()} for each in (model, last))
        other = [name for name in shapes | wanted if shapes.get(name) != wanted.get(name)]
        frozen, wanted = model.notes.get("frozen", {}), last.notes.get("frozen", {})
        other += [name for name in frozen if frozen[name] != wanted.get(name)]
        if _pruned_ranks(model) != _pruned_ranks(last):
            other.append("the adapter's rank_pattern")
        if other:
            raise CheckpointError(
                f"{model.saved.folder} and {last.saved.folder} differ in {listing(other)}; average "
                "only checkpoints of one model"
            )
    means = {
        name: Derived(
            tensor.shape,
            torch.promote_types(tensor.dtype, torch.float32)
            if tensor.dtype.itemsize > 1
            else torch.float32,
            [model.precise.get(name, model.tensors[name]) for model in models],
            _mean,
        )
        for name, tensor in last.tensors.items()
        if is_castable(tensor.dtype) or tensor.dtype.is_complex
    }
    return _with_values(last, means)


def companions_in(folder: Location) -> dict[str, bytes]:
    """The configs and the tokenizer. Python files are taken only if a config says it has code."""
    paths = [*files_in(folder), *matching(folder, "additional_chat_templates/*.jinja")]
    names = {name_within(path, folder): path for path in paths}
    chosen = {n: path for n, path in names.items() if is_model_file(n) and ".safetensors" not in n}
    for path in chosen.values():
        check_link(path, folder)
    configs = [read_object(path) for name, path in chosen.items() if name.endswith(CONFIG)]
    has_code = any("auto_map" in config for config in configs)
    return {n: path.read_bytes() for n, path in chosen.items() if has_code or path.suffix != ".py"}


def as_it_is(
    file: str, tensors: Iterable[str], aliases: Mapping[str, str]
) -> dict[str, WeightFile]:
    """One file that has each tensor under its own name."""
    names = {name: name for name in tensors if not name.startswith(COMPUTED)}
    return {file: WeightFile(names | dict(aliases))}


def _native(saved: NativeRun, entry: str | None) -> Model:
    if not (modules := saved.modules):
        raise CheckpointError(f"{saved.folder} holds no module; save the model in the state")
    if (chosen := entry or saved.main_module) not in modules:
        problem = f"no module {entry!r}" if entry else "several modules, so give --entry"
        raise CheckpointError(f"{saved.folder} has {problem}; {suggestion(entry or '', modules)}")
    assert chosen is not None
    stored, top = saved.module(chosen), companions_in(saved.folder)
    if chosen != "model":  # the configs and the code at the top are another model's
        main = saved.module("model").layout if "model" in modules else None
        theirs = {
            CONFIG,
            ADAPTER_CONFIG,
            "generation_config.json",
            *(main.companions if main else ()),
        }
        top = {name: content for name, content in top.items() if name not in theirs}
    if (layout := stored.layout) is not None:
        is_text = layout.library != "diffusers"
        layout = replace(layout, companions={**(top if is_text else {}), **layout.companions})
    elif migrations.is_unrecorded_adapter(chosen, saved.manifest.files):
        layout = Layout("peft", as_it_is(ADAPTER_WEIGHTS, stored.tensors, {}), top, is_adapter=True)
    else:
        aliases = _untied(top, stored.notes["aliases"])
        layout = Layout("", as_it_is(WEIGHTS, stored.tensors, aliases), top)
    return Model(saved, chosen, layout, stored.tensors, stored.notes)


def _with_shadows(saved: NativeRun, entry: str) -> Model:
    """diffusers' `EMAModel` lists a tensor for each of a module's parameters, or trained ones."""
    state = saved.state(f"state/{entry}", lazily=True)
    if not (isinstance(state, dict) and (shadows := state.get("shadow_params"))):
        return _native(saved, entry)
    fitting = {}
    for name in saved.modules:
        stored = saved.module(name)
        for names in (stored.notes.get("order", ()), stored.notes.get("decayed", ())):
            pairs = {n: t for n, t in zip(names, shadows, strict=False) if n in stored.tensors}
            is_alike = all(stored.tensors[n].shape == t.shape for n, t in pairs.items())
            if is_alike and len(names) == len(shadows):
                fitting[name] = pairs
    if "model" not in fitting and len(fitting) != 1:
        raise CheckpointError(
            f"{entry!r} in {saved.folder} has no names, and its shapes fit {len(fitting)} modules; "
            "resume the run, copy_to the model's parameters, and save that model"
        )
    name = "model" if "model" in fitting else next(iter(fitting))
    return _with_values(_native(saved, name), fitting[name])


def _foreign(saved: SavedRun, entry: str | None) -> Model:
    if entry not in (None, "model"):
        raise CheckpointError(
            f"{saved.folder} is a {saved.kind} checkpoint, which has one model; leave --entry out"
        )
    folder, weights = saved.folder, saved.weights()
    if saved.kind in ("deepspeed", "torch.distributed") and not (folder / CONFIG).exists():
        folder = folder.parent
    source = saved if isinstance(saved, HuggingFace) else HuggingFace.found_in(saved.folder)
    companions = companions_in(folder)
    if source and source.folder != folder:  # an adapter in a folder of its own
        companions |= companions_in(source.folder)
    stem = source.path_of_weights.name if source else ""
    is_lora = any("lora_" in name or "base_model" in name for name in weights.tensors)
    if ADAPTER_CONFIG in companions and (is_lora or stem.startswith("adapter_model")):
        name = ADAPTER_WEIGHTS
    elif stem.startswith("pytorch_lora_weights"):
        name = DIFFUSERS_LORA
    else:
        name = (
            DIFFUSERS_WEIGHTS if "_diffusers_version" in read_object(folder / CONFIG) else WEIGHTS
        )
    is_adapter = name in (ADAPTER_WEIGHTS, DIFFUSERS_LORA)
    aliases = {} if is_adapter else _untied(companions, weights.aliases)
    file = as_it_is(name, weights.tensors, aliases)[name]
    files = {name: replace(file, metadata=source.metadata() if source else {})}
    layout = Layout("", files, companions, is_adapter)
    return Model(saved, "model", layout, weights.tensors)


def _untied(companions: Mapping[str, bytes], aliases: Mapping[str, str]) -> Mapping[str, str]:
    """The tied names to write out in full, as `from_pretrained` would not tie them again."""
    config = json.loads(companions.get(CONFIG, b'{"tie_word_embeddings": false}'))
    return {} if config.get("tie_word_embeddings", True) else aliases


def _mended(config: Mapping[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """With the export's dtype, also for sub-models."""
    result = {
        key: _mended(value, dtype) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in migrations.model_config(config).items()
    }
    if dtype is not None:
        keys = result.keys() & {"dtype", "torch_dtype"}
        result |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))
    return result


def holds_training_point(saved: SavedRun, entry: str | None) -> bool:
    """Whether a schedule-free optimizer was in train mode, when the weights are not its result."""
    try:
        optimizers = [each.optimizer for each in saved.optimizers(entry, tensors=False)]
    except DamagedError:  # people delete the optimizer's files to save space
        return False
    return any(group.get("train_mode") for each in optimizers for group in each["param_groups"])


def _averages(model: Model, *, ema: bool) -> dict[str, LazyTensor]:
    averages = {}
    for key, group, state in model.saved.parameter_states(model.entry):
        master = model.precise.get(key, model.tensors[key])
        if ema and "ema" in state:
            averages[key] = state["ema"]
        elif group.get("train_mode") and "z" in state:
            z, average = state["z"], partial(average_from, beta1=float(read_all(group["betas"])[0]))
            averages[key] = Derived(z.shape, z.dtype, [master.to(z.dtype), z], average)
        elif "z" in state:  # in eval mode the model holds the average
            averages[key] = master
    if ema and averages and isinstance(model.saved, NativeRun):
        averages |= model.saved.module(model.entry).buffer_averages()
    return averages


def _config_of(model: Model) -> Any:
    return json.loads(model.layout.companions.get(CONFIG, "{}"))


def _pruned_ranks(model: Model) -> object:
    """Which ranks AdaLoRA kept. Two adapters of the same shapes may have kept different ones."""
    return json.loads(model.layout.companions.get(ADAPTER_CONFIG, "{}")).get("rank_pattern")


def _with_values(model: Model, values: Mapping[str, LazyTensor]) -> Model:
    rounded = {name: tensor.to(model.tensors[name].dtype) for name, tensor in values.items()}
    return replace(
        model, tensors={**model.tensors, **rounded}, unrounded={**model.precise, **values}
    )


def _is_computed(name: str, tensor: LazyTensor) -> bool:
    return name.startswith(COMPUTED) and is_castable(tensor.dtype)


def _mean(*blocks: Tensor) -> Tensor:
    """Summed in float64, so that a tensor that is the same everywhere keeps every bit."""
    total = blocks[0].to(torch.complex128 if blocks[0].is_complex() else torch.float64, copy=True)
    for block in blocks[1:]:
        total += block.to(total.dtype)
    return total.div_(len(blocks))
