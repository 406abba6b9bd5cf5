"""Messages on standard error, and the layout of results."""

from collections.abc import Sequence

from rich.console import Console

# Paths and patterns are the user's text: never markup, and never broken across lines.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str, style: str | None = None) -> None:
    console.print(message, style=style, soft_wrap=True)


def size(count: int | None) -> str:
    """A number of bytes."""
    if count is None:
        return "?"
    units = (unit for unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= unit[1])
    name, scale = next(units, ("kB", 1e3))
    return f"{count / scale:.2f} {name}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Plain aligned columns, the first row being their headings."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
