"""A log's rows as the arrays that are drawn."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = Sequence[Mapping[str, Any]]
Values = NDArray[np.float64]

_NORM = "grad_norm/"
_MOST_LAYERS, _MOST_COLUMNS = 40, 400


def series(rows: Rows, key: str) -> tuple[Values, Values]:
    """The steps at which `key` is finite, and its values there."""
    pairs = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
    steps, values = np.array(pairs, dtype=np.float64).reshape(-1, 2).T
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def smoothed(values: Values, points: int | None) -> Values:
    """A centred running mean. It narrows at the start, where a loss falls steeply."""
    places = np.arange(len(values))
    reaches = np.minimum((points or len(values) // 50) // 2, places)
    starts, stops = places - reaches, np.minimum(places + reaches + 1, len(values))
    sums = np.concatenate([[0], values.cumsum()])
    means: Values = (sums[stops] - sums[starts]) / (stops - starts)
    return means


class LayerMap(NamedTuple):
    layers: list[str]
    edges: Values
    """The steps between the columns."""
    ratios: Values
    """A row for each layer: its gradient norm over its median. Infinite if it was not finite."""
    layer_of: Callable[[str], str]


def layer_map(rows: Rows) -> LayerMap | None:
    """None if the run has logged no norms for each parameter."""
    logged = [row for row in rows if any(key.startswith(_NORM) for key in row)]
    keys = [key for key in dict.fromkeys(k for row in logged for k in row) if key.startswith(_NORM)]
    if len(logged) < 2:
        return None
    names = [key.removeprefix(_NORM) for key in keys]
    layer_of = next((f for f in (_module, _block) if len({*map(f, names)}) <= _MOST_LAYERS), _block)
    layers = {layer: row for row, layer in enumerate(dict.fromkeys(map(layer_of, names)))}
    norms = np.array([[row.get(key, 0) for row in logged] for key in keys], dtype=np.float64)
    squares = np.zeros((len(layers), len(logged)))
    with np.errstate(over="ignore"):
        np.add.at(squares, [layers[layer_of(name)] for name in names], norms**2)
    ratios = np.sqrt(np.where(usable := np.isfinite(squares) & (squares > 0), squares, np.nan))
    for row, known in zip(ratios, usable, strict=True):
        row /= np.median(row[known]) if known.any() else 1
    ratios[~np.isfinite(squares)] = np.inf

    # A column of a long run shows the highest of its steps, so that no spike falls between pixels.
    steps = np.array([row["step"] for row in logged], dtype=np.float64)
    bins = (steps - steps[0]) * _MOST_COLUMNS // (steps[-1] - steps[0] + 1)
    firsts = np.unique(bins, return_index=True)[1]
    middles = (steps[firsts[1:] - 1] + steps[firsts[1:]]) / 2
    edges = np.concatenate([[steps[0] - 0.5], middles, [steps[-1] + 0.5]])
    return LayerMap(list(layers), edges, np.fmax.reduceat(ratios, firsts, axis=1), layer_of)


def _module(name: str) -> str:
    return re.sub(r"\.(weight|bias)$", "", name)


def _block(name: str) -> str:
    """`model.layers.3` for all of that block's parameters."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else _module(name)
