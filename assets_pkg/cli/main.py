"""The `lora-atlas` program."""

import gc
import sys
from typing import Annotated

import typer

from assets_pkg import __version__
from assets_pkg.cli import build_commands, catalog_commands, merge_command, steer_command, weight_commands
from assets_pkg.cli.log_handler import log_to_stderr, logger
from assets_pkg.expected_errors import EXPECTED_ERRORS, format_error

app = typer.Typer(
    help=f"lora-atlas {__version__}: the exact Gram, PCA and factor analysis of a zoo of LoRA adapters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_module in (build_commands, catalog_commands, weight_commands, merge_command, steer_command):
    for command_name, function in command_module.COMMANDS.items():
        app.command(command_name)(function)


def print_version(is_requested: bool) -> None:
    """Handle `--version`."""
    if is_requested:
        print(f"lora-atlas {__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Typer reads the options that precede a command from this signature."""


def main() -> None:
    """Run the command in `sys.argv`. An expected error gets one message and the exit code 1."""
    # Importing Dagster allocates so many objects that the default threshold spends a tenth of a rebuild on them.
    gc.set_threshold(100_000)
    with log_to_stderr():
        try:
            app()
        except EXPECTED_ERRORS as error:
            logger.error(format_error(error))
            sys.exit(1)
        finally:
            # This skips the final collection at exit, without which torch's extensions report leaked objects.
            if "torch" not in sys.modules:
                gc.freeze()
