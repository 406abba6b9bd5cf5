"""The parts that parameters play in a model, which some settings treat apart."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from stepwell.distributed.shards import shape_of
from stepwell.names import all_names, canonical, names_of, unwrap
from stepwell.recipe.depths import Named

_HEAD = re.compile(r"(\w+_)?heads?(_\w+)?|output|embed_out|classifier|score|qa_outputs")
_TABLE = re.compile(r"(^|_)(tokens?|embed(dings?)?|emb|table|pos|queries|latents)($|_)")
_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


@runtime_checkable
class _NamesItsOwn(Protocol):
    def no_weight_decay(self) -> Collection[str]: ...


@runtime_checkable
class _HasKeywords(Protocol):
    def no_weight_decay_keywords(self) -> Collection[str]: ...


def embeddings(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables}


def tables(model: nn.Module) -> set[Tensor]:
    """Values that are looked up or added, and never multiplied: embeddings, class tokens, position
    tables, scales or biases that are shaped to broadcast, and what the model has marked."""
    found = embeddings(model) | marked(model)
    for param, (name, *_) in all_names(model).items():
        shape = shape_of(param)
        is_spread = len(shape) > 2 and (shape[0] == 1 or sum(size > 1 for size in shape) < 2)
        last = name.rpartition(".")[2]
        if len(shape) > 1 and (is_spread or last.endswith("bias") or _TABLE.search(last)):
            found.add(param)
    return found - convolutions(model)


def marked(model: nn.Module) -> set[Tensor]:
    """What the model itself exempts from weight decay, as timm's and Mamba's do."""
    names = all_names(model)
    found = {param for param in names if vars(param).get("_no_weight_decay")}
    for module in unwrap(model).modules():
        own = module.no_weight_decay() if isinstance(module, _NamesItsOwn) else ()
        words = module.no_weight_decay_keywords() if isinstance(module, _HasKeywords) else ()
        for name, param in module.named_parameters() if own or words else ():
            name = canonical(name)
            is_named = any(fnmatchcase(name, each) or name.startswith(f"{each}.") for each in own)
            if is_named or any(word in name for word in words):
                found.add(param)
    return found


def convolutions(model: nn.Module) -> set[Tensor]:
    """Their kernels, and whatever stands for a kernel under a parametrization or a weight norm."""
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
    layers = (module for module in model.modules() if isinstance(module, kinds | transposed))
    return {param for layer in layers for param in layer.parameters() if len(shape_of(param)) > 2}


def heads(model: nn.Module) -> set[Tensor]:
    """The linear layers that give a model's outputs.

    Those are the last in each module outside the numbered blocks that is named as a head is. The
    very last is one too if it has an output for each row of an embedding, or is a CNN's `fc`.
    """
    linear = [
        (canonical(name).split("."), module)
        for name, module in unwrap(model).named_modules()
        if isinstance(module, nn.Linear)
    ]
    last: dict[tuple[str, ...], Tensor] = {}
    for parts, module in linear:
        outside = list(takewhile(lambda part: not part.isdecimal(), parts))
        if at := max(
            (at for at, part in enumerate(outside, 1) if _HEAD.fullmatch(part)), default=0
        ):
            last[tuple(parts[:at])] = module.weight
    found = set(last.values())
    for parts, module in linear[-1:]:
        is_classifier = parts[-1] == "fc" and convolutions(model)
        if is_classifier or module.out_features in (shape_of(p)[0] for p in embeddings(model)):
            found.add(module.weight)
    return found


def of_kind(model: nn.Module, kind: str | None) -> set[Tensor]:
    match kind:
        case "linear":
            linear: set[Tensor] = {m.weight for m in model.modules() if isinstance(m, nn.Linear)}
            return linear - embeddings(model)  # a tied head is an embedding first
        case "embedding":
            return embeddings(model)
        case "head":
            return heads(model)
        case "matrix" | "vector":
            return {p for p in model.parameters() if (len(shape_of(p)) < 2) == (kind == "vector")}
    return set(model.parameters())


def not_decayed(model: nn.Module, rule: str) -> set[Tensor]:
    names = names_of(model)
    match rule:
        case "nothing":
            return set()
        case "biases_and_norms":  # transformers' rule
            norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm))
            exempt = {param for param, name in names.items() if _BIAS_OR_NORM.search(name)}
            exempt |= {param for norm in norms for param in norm.parameters()}
        case "vectors_and_biases":  # Megatron's
            exempt = of_kind(model, "vector") | {p for p in names if names[p].endswith(".bias")}
        case _:
            exempt = of_kind(model, "vector")
    return exempt | marked(model)


def in_order(model: nn.Module, stage: int) -> dict[Tensor, Named]:
    """The parameters, as `depths_of` takes them."""
    first = embeddings(model)
    return {p: Named(stage, name, p in first) for p, (name, *_) in all_names(model).items()}
