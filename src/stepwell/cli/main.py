"""The command's entry point, and how its errors and warnings reach the user."""

import io
import sys
import warnings

import typer

from stepwell import StepwellError, StepwellWarning, __version__
from stepwell.cli.checkpoints import export, inspect, prune, verify
from stepwell.cli.console import console, say
from stepwell.cli.plan.command import plan
from stepwell.cli.plot.command import plot
from stepwell.cli.train.command import train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (train, plan, plot, inspect, verify, export, prune):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Everything between the loss and a safe checkpoint."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold what the locale cannot print
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", StepwellWarning)
        warnings.showwarning = _show_warning
        try:
            app(prog_name="stepwell")
        except StepwellError as error:
            console.quiet = False  # on any rank
            say(f"error: {error}", "red")
            sys.exit(1)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    say(f"warning: {message}", "yellow")
