"""Which parameters are embeddings and output heads, which some settings treat apart."""

from torch import Tensor, nn

from stepwell.names import canonical, unwrap

_HEAD_NAMES = frozenset({"lm_head", "head", "output", "embed_out", "classifier", "score"})


def embeddings(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {table.weight for table in tables}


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
    if linear and linear[-1][1].out_features in map(len, embeddings(model)):
        found.add(linear[-1][1].weight)
    return found
