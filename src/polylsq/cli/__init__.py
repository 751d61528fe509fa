"""The command line. Heavy libraries are imported lazily, so that help is quick."""

import importlib
import os
import signal
import sys

import click

from polylsq import __version__
from polylsq.cli.command import GroupedCommand
from polylsq.cli.pipe import get_termination_signals

# Each command is the function of its name in one of this package's modules.
_COMMAND_MODULES = {
    "fit": "fit",
    "predict": "predict",
    "smooth": "sequence",
    "track": "track",
    "approximate": "export",
    "export": "export",
}


class _LazyGroup(click.Group):
    """Imports and builds only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _COMMAND_MODULES else _COMMAND_MODULES:
            if name not in self.commands:  # an unknown name loads all, for Click to suggest one
                module = importlib.import_module(f"{__name__}.{_COMMAND_MODULES[name]}")
                self.add_command(GroupedCommand(getattr(module, name)))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)  # Click would print "Aborted!" and exit with 1


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="polylsq %(version)s")
def app() -> None:
    """Exact, fast polynomial least squares: a fitted curve and its uncertainty."""


def _replace_closed_streams() -> None:
    """Use the null device for each stream that is None, as `print(file=None)` writes to stdout."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def _discard_unwritable_output() -> None:
    """Discard output that cannot be flushed: a retry at exit would set the exit status to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    _replace_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Unwind as after Ctrl-C, so that temporary output files are removed.
    for signal_number in get_termination_signals():
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="polylsq")
    finally:
        _discard_unwritable_output()
