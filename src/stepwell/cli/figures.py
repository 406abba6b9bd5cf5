"""Curves, in the terminal or as a picture."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stepwell import StepwellError
from stepwell.cli.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Series = tuple[Sequence[float], Sequence[float]]
"""Steps, and the value at each."""

_EIGHTHS = " ▁▂▃▄▅▆▇█"


def chart(value_at: Callable[[int], float], steps: int, width: int = 64, height: int = 8) -> str:
    values = [value_at(round(column * (steps - 1) / (width - 1))) for column in range(width)]
    top = max(values) or 1.0
    eighths = [round(value / top * height * 8) for value in values]
    lines = []
    for row in reversed(range(height)):
        label = {height - 1: f"{max(values):.3g}", 0: "0"}.get(row, "")
        bars = "".join(_EIGHTHS[min(8, max(0, each - 8 * row))] for each in eighths)
        lines.append(f"{label:>9} |{bars}".rstrip())
    return "\n".join([*lines, f"{'':>9} +{'-' * width}", f"{'':>11}0{steps - 1:>{width - 1}}"])


def save_plot(path: Path, panels: Mapping[str, Mapping[str, Series]]) -> None:
    """A panel for each title, with a line for each of its series."""
    require("matplotlib", "a plot")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, lines) in zip(column, panels.items(), strict=True):
        for label, (steps, values) in lines.items():
            axes.plot(steps, values, label=label, marker="o" if len(steps) < 20 else "")
        axes.set_ylabel(title)
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend()
    column[-1].set_xlabel("update")
    save_figure(lambda: figure, path)


def save_figure(draw: Callable[[], "Figure"], path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False}):  # a $ in a run's name is only a $
        figure = draw()
        try:
            figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")
        except (OSError, ValueError) as cause:
            raise StepwellError(f"cannot write {path}: {cause}; choose another path") from cause
