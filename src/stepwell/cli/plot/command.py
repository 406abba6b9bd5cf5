"""The command's options, and where the picture goes."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepwell import StepwellError, read_log
from stepwell.cli.extras import require
from stepwell.cli.figures import save_figure

_DRAWN = "loss", "eval_loss", "lr", "grad_norm"
_MOST_RUNS = 10  # the colours that can be told apart


def plot(
    runs: Annotated[
        list[str],
        Argument(
            help="A run's folder or URL, the Trainer's too, or its log. Several are compared."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(help="The picture.  [default: metrics.png in one run's folder, or here]"),
    ] = None,
    smoothing: Annotated[
        int | None, Option(min=1, help="Points in the loss's running mean.  [default: 2% of them]")
    ] = None,
) -> None:
    """Draw the loss, the rate, the gradient norm, and a map of each layer's gradients."""
    if len(runs := list(dict.fromkeys(runs))) > _MOST_RUNS:
        raise StepwellError(f"one picture cannot show {len(runs)} runs; give {_MOST_RUNS} at most")
    logs = dict(zip(_labels(runs), map(read_log, runs), strict=True))
    for label, log in logs.items():
        if not any(row.get(key) is not None for row in log.rows for key in _DRAWN):
            raise StepwellError(
                f"{label} has logged none of loss, eval_loss, lr or grad_norm; use those names, "
                "or log the step's report"
            )
    require("matplotlib", "a plot")
    from stepwell.cli.plot.picture import draw

    save_figure(lambda: draw(logs, smoothing), out := out or _beside(runs))
    print(out)


def _labels(runs: list[str]) -> list[str]:
    """Each run's path, less the folders that all of them share."""
    paths = [Path(run).absolute() for run in runs]
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    labels = [str(path.relative_to(shared)) for path in paths]
    return labels if len(set(labels)) == len(runs) else runs


def _beside(runs: list[str]) -> Path:
    path = Path(runs[0]).expanduser()
    if len(runs) > 1 or not path.exists() or (path / "manifest.json").exists():
        return Path("metrics.png")  # never into a bucket or a checkpoint
    return path / "metrics.png" if path.is_dir() else path.with_suffix(".png")
