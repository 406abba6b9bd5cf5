"""`stepwell plot`: a run's loss and rate."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stepwell import StepwellError
from stepwell.cli.figures import Series, save_plot
from stepwell.text import read_text


def plot(
    run: Annotated[Path, Argument(help="The folder of a `stepwell train`, or its metrics.jsonl.")],
    out: Annotated[
        Path | None, Option(help="The picture.  [default: metrics.png beside them]")
    ] = None,
) -> None:
    """Draw a run's loss and learning rate."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    rows = _rows(path)

    def series(key: str) -> Series:
        found = [row for row in rows if key in row]
        return [row["step"] for row in found], [row[key] for row in found]

    losses = {"training": series("loss"), "held out": series("eval_loss")}
    save_plot(
        out := out or path.with_suffix(".png"),
        {"loss": losses, "learning rate": {"": series("lr")}},
    )
    print(out)


def _rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(read_text(path, StepwellError).splitlines(keepends=True), 1):
        try:
            row = json.loads(line)
            step, drawn = int(row["step"]), ("loss", "eval_loss", "lr")
            rows.append(
                {k: float(row[k]) for k in drawn if row.get(k) is not None} | {"step": step}
            )
        except (ValueError, TypeError, KeyError):
            if line.endswith("\n") and line.strip():  # a live run may be writing the last one
                raise StepwellError(f"{path}, line {number}: this is no step's metrics") from None
    if not rows:
        raise StepwellError(f"{path} has no steps yet; train first")
    return rows
