"""What PEFT's methods keep outside their state dicts, and how it merges one layer."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Generator, Tensor, nn

_ALLOCATOR = ("ipt", "exp_avg_ipt", "exp_avg_unc")


def hidden_state(model: nn.Module) -> dict[str, Any]:
    """AdaLoRA's scores and chosen ranks, SHiRA's random positions, and PVeRA's generators."""
    state = {name: holder[key] for name, holder, key in _hidden(model)}
    return state | {name: generator.get_state() for name, generator in _generators(model)}


def load_hidden_state(model: nn.Module, state: Mapping[str, Any], *, resumed: bool) -> None:
    """A new run takes SHiRA's positions, which belong to the weights, and scores ranks afresh."""
    for name, holder, key in _hidden(model):
        if isinstance(value := state.get(name, holder[key]), Tensor):
            holder[key] = value.to(holder[key].device)
        elif resumed and key in _ALLOCATOR:
            tuner = model.get_submodule(name.partition(":")[0])
            devices = {n: param.device for n, param in tuner.named_parameters()}
            holder[key] = {n: t.to(devices.get(f"model.{n}", t.device)) for n, t in value.items()}
        elif resumed:
            holder[key] = value
    for name, generator in _generators(model):
        if resumed and name in state:
            generator.set_state(state[name])


def _hidden(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, module in model.named_modules():
        if (allocator := vars(module).get("rankallocator")) is not None:
            yield from ((f"{path}:{key}", vars(allocator), key) for key in _ALLOCATOR)
            yield f"{path}:rank_pattern", vars(allocator.peft_config), "rank_pattern"
        indices = vars(module).get("shira_indices", {})
        yield from ((f"{path}:shira_indices.{name}", indices, name) for name in indices)


def _generators(model: nn.Module) -> Iterator[tuple[str, Generator]]:
    """With `generator_seed`, each of PVeRA's layers samples from a generator of its own."""
    for path, module in model.named_modules():
        for adapter, generator in vars(module).get("pvera_generator", {}).items():
            if generator is not None:
                yield f"{path}:pvera_generator.{adapter}", generator


def merged_layer(layer: Any) -> Any:
    """The plain layer that `merge_and_unload` puts in place of one of PEFT's. `layer` is spent."""
    if hasattr(layer, "unload_and_optionally_merge_module"):  # PEFT's own test; it has no type
        options = {"merge": True, "safe_merge": False, "adapter_names": None}
        return layer.unload_and_optionally_merge_module(**options)
    layer.merge()
    return layer.get_base_layer()
