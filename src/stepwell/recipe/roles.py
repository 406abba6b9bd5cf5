"""The parts that parameters play in a model, which some settings treat apart."""

import re

from torch import Tensor, nn

from stepwell.distributed.shards import shape_of
from stepwell.names import all_names, canonical, names_of, unwrap

_HEAD_NAMES = frozenset({"lm_head", "head", "output", "embed_out", "classifier", "score"})
_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.)")


def embeddings(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables}


def convolutions(model: nn.Module) -> set[Tensor]:
    """Their kernels, and whatever stands for a kernel under a parametrization or a weight norm."""
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
    layers = (module for module in model.modules() if isinstance(module, kinds | transposed))
    return {param for layer in layers for param in layer.parameters() if len(shape_of(param)) > 2}


def heads(model: nn.Module) -> set[Tensor]:
    """Linear layers outside the numbered blocks that are named as heads are, and the last linear
    layer if it has an output for each row of an embedding."""
    linear = [
        (canonical(name).split("."), module)
        for name, module in unwrap(model).named_modules()
        if isinstance(module, nn.Linear)
    ]
    found: set[Tensor] = {
        module.weight
        for parts, module in linear
        if parts[-1] in _HEAD_NAMES and not any(part.isdecimal() for part in parts)
    }
    if linear and linear[-1][1].out_features in (shape_of(p)[0] for p in embeddings(model)):
        found.add(linear[-1][1].weight)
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
            named = {param for param, name in names.items() if _BIAS_OR_NORM.search(name)}
            return named | {param for norm in norms for param in norm.parameters()}
        case "vectors_and_biases":  # Megatron's
            return of_kind(model, "vector") | {p for p in names if names[p].endswith(".bias")}
    return of_kind(model, "vector")


def depths(model: nn.Module) -> dict[Tensor, int]:
    """How many layers below the top each parameter is, as in BEiT's layer-wise decay.

    A layer is a numbered block. Embeddings and what precedes the first block are one more layer,
    and what follows the last block is the top.
    """
    tables, blocks, levels = embeddings(model), dict[str, int](), {}
    for param, (name, *_) in all_names(model).items():
        if block := _BLOCK.match(name):
            levels[param] = blocks.setdefault(block[0], len(blocks) + 1)
        else:
            levels[param] = 0 if param in tables or not blocks else len(blocks) + 1
    return {param: len(blocks) + 1 - level if blocks else 0 for param, level in levels.items()}
