"""Standard error, where progress and messages go."""

from rich.console import Console

# Paths and patterns are the user's text: never markup, and never broken across lines.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str, style: str | None = None) -> None:
    console.print(message, style=style, soft_wrap=True)
