"""A progress bar on a terminal, and an occasional line anywhere else."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from stepwell.cli.console import console, say

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function to call with each step's row of metrics."""
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
    last_line = time.monotonic()
    live = console.is_interactive and done < total
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=not live) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(row: Mapping[str, Any]) -> None:
            nonlocal last_line
            status = (
                f"loss {row['loss']:.3f}  lr {row['lr']:.1e}  "
                f"{row['tokens_per_second']:,.0f} tokens/s"
            )
            bar.update(task, completed=row["step"], description=status)
            if "eval_loss" in row:
                status += f"  held-out loss {row['eval_loss']:.3f}"
            elif live or time.monotonic() - last_line < _SECONDS_BETWEEN_LINES:
                return
            last_line = time.monotonic()
            say(f"step {row['step']}/{total}  {status}")

        yield show
