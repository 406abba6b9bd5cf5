"""The picture: panels over one axis of steps."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from stepwell import RunLog
from stepwell.cli.plot.series import LayerMap, Values, layer_map, series, smoothed

_INK, _ALARM = "#333333", "#d62728"
_COLOURS = [f"C{index}" for index in (0, 1, 2, 4, 5, 6, 9, 8, 7, 3)]  # red is for the skips
_HEIGHTS = {"loss": 2.6, "grad_norm": 1.5, "lr": 1.0}
_TITLES = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_RANGE = 10
"""The map's colours reach this multiple of a layer's median, and this fraction."""

_MARKS: dict[str, dict[str, Any]] = {
    "held-out loss": {"marker": "o", "markersize": 5, "markerfacecolor": "white", "linestyle": ""},
    "skip": {"marker": "x", "markersize": 6, "markeredgewidth": 1.5, "linestyle": ""},
    "save": {"marker": "^", "markersize": 5, "linestyle": ""},
    "resume": {"linestyle": "--", "linewidth": 1},
    "roll back": {"linestyle": ":", "linewidth": 1.6},
}


def draw(logs: Mapping[str, RunLog], smoothing: int | None) -> Figure:
    """A panel is left out if no run has logged its metric."""
    keys = [key for key in _HEIGHTS if any(len(series(log.rows, key)[0]) for log in logs.values())]
    keys = list(dict.fromkeys(["loss", *keys]))
    maps = {label: found for label, log in logs.items() if (found := layer_map(log.rows))}
    heights = [_HEIGHTS[key] for key in keys]
    heights += [min(5, max(1.2, 0.125 * len(each.layers))) for each in maps.values()]
    figure = Figure(figsize=(9.5, sum(heights) + 0.9), layout="constrained")
    column = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    panels, used = dict(zip(keys, column, strict=False)), set[str]()
    for log, colour in zip(logs.values(), _COLOURS, strict=False):
        used |= _draw_run(panels, log, colour, smoothing, alone=len(logs) == 1)
    for key, axes in panels.items():
        _style(axes, key)
    _zoom(panels["loss"], [series(log.rows, "loss")[1] for log in logs.values()])
    for axes, (label, layers) in zip(column[len(keys) :], maps.items(), strict=True):
        _draw_map(axes, layers, logs[label], f"{label}: " * (len(logs) > 1))
    last = max(log.rows[-1]["step"] for log in logs.values())
    first = min(log.rows[0]["step"] for log in logs.values())
    margin = max(1, (last - first) / 100)
    column[-1].set(xlabel="step", xlim=(first - margin, last + margin))
    column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    column[-1].xaxis.set_major_formatter("{x:,.0f}")

    handles = [Line2D([], [], color=colour) for colour in _COLOURS[: len(logs)]]
    marks = [name for name in _MARKS if name in used]
    for name in marks:
        colour = _ALARM if name == "skip" and len(logs) == 1 else _INK
        handles.append(Line2D([], [], color=colour, **_MARKS[name]))
    labels = [*logs, *marks]
    widths = [8 + len(label) for label in labels]  # in characters, of which a line takes 105
    columns = len(labels) if sum(widths) <= 105 else max(1, 105 // max(widths))
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _draw_run(
    panels: Mapping[str, Axes], log: RunLog, colour: str, smoothing: int | None, *, alone: bool
) -> set[str]:
    """Gives the names of the marks that it has used."""
    for key, axes in panels.items():
        steps, values = series(log.rows, key)
        if key == "loss" or (key == "grad_norm" and not alone):
            axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.7)
            values = smoothed(values, smoothing)
        width, marker = 0.9 if key == "grad_norm" else 1.6, "." * (len(steps) < 30)
        axes.plot(steps, values, color=colour, linewidth=width, marker=marker)

    loss, norm, ink = (
        panels["loss"],
        panels.get("grad_norm", panels["loss"]),
        _INK if alone else colour,
    )
    held_out = series(log.rows, "eval_loss")
    loss.plot(*held_out, color=ink, zorder=3, **_MARKS["held-out loss"])
    skips = [row["step"] for row in log.rows if row.get("skipped")]
    _mark_edge(norm, skips, 1, _ALARM if alone else colour, "skip")
    _mark_edge(loss, [each.step for each in log.events if each.kind == "save"], 0, ink, "save")
    kinds = [(event.kind.replace("_", " "), event.step) for event in log.events]
    for kind, step in kinds:
        for axes in panels.values() if kind != "save" else ():
            axes.axvline(step, color=ink, alpha=0.7, **_MARKS[kind])
    drawn = {"held-out loss": len(held_out[0]), "skip": len(skips)}
    return {kind for kind, _ in kinds} | {name for name, count in drawn.items() if count}


def _mark_edge(axes: Axes, steps: list[int], height: float, colour: str, mark: str) -> None:
    """On the panel's lower or upper edge, since a skipped step may have no finite value."""
    where: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    if steps:
        axes.plot(steps, [height] * len(steps), color=colour, **where, **_MARKS[mark])


def _style(axes: Axes, key: str) -> None:
    axes.set_ylabel(_TITLES[key])
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    low, high = axes.dataLim.intervaly
    if key == "lr":
        axes.set_ylim(bottom=0)
    elif low > 0 and high > 20 * low:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))


def _zoom(axes: Axes, losses: list[Values]) -> None:
    """A long run's first 2% may leave the panel, or its fall would flatten all that follows."""
    later = np.concatenate([values[len(values) // 50 :] for values in losses])
    if axes.get_yscale() == "linear" and len(later) and (low := axes.dataLim.y0) < later.max():
        held_out = [line.get_ydata() for line in axes.lines if line.get_marker() == "o"]
        high = np.concatenate([later, *held_out]).max()
        axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def _draw_map(axes: Axes, layers: LayerMap, log: RunLog, title: str) -> None:
    colours = colormaps["RdBu_r"].with_extremes(bad="#cccccc", over="black")
    ratios = np.where(np.isinf(layers.ratios), 2 * _RANGE, layers.ratios.clip(1 / _RANGE, _RANGE))
    rows = np.arange(len(layers.layers) + 1) - 0.5
    mesh = axes.pcolormesh(
        layers.edges, rows, ratios, cmap=colours, norm=LogNorm(1 / _RANGE, _RANGE * 1.001)
    )
    # A label keeps its last word, and a block's number keeps the word before it.
    parents = [re.sub(r"\.\d+$", "", name).split(".")[:-1] for name in layers.layers]
    shared = ".".join(os.path.commonprefix(parents))  # noqa: RUF071
    shown = range(0, len(layers.layers), -(-len(layers.layers) // 40))
    labels = [layers.layers[row].removeprefix(shared + ".")[-40:] for row in shown]
    axes.set_yticks(shown, labels, fontsize=7)
    axes.invert_yaxis()
    axes.set_title(f"{title}each layer's gradient norm, over its median", fontsize=10, loc="left")
    for row in log.rows:
        if (layer := layers.layer_of(str(row.get("culprit")))) in layers.layers:
            place = row["step"], layers.layers.index(layer)
            axes.plot(*place, "o", markersize=9, markerfacecolor="none", color=_INK)
    bar = axes.get_figure(root=True).colorbar(mesh, cax=axes.inset_axes((1.012, 0, 0.012, 1)))  # type: ignore[union-attr]
    bar.set_ticks([1 / _RANGE, 1, _RANGE], labels=[f"1/{_RANGE}", "1", f"{_RANGE}x"], fontsize=8)
    bar.minorticks_off()
