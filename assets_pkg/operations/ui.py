"""The command that serves the Dagster UI for a home."""

import os
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

from assets_pkg.config import NO_SOURCE_MESSAGE, Settings
from assets_pkg.errors import InputError
from assets_pkg.home import HOME_VARIABLE, Home

HOST = "127.0.0.1"


@dataclass(frozen=True)
class UiCommand:
    """Run it as `subprocess.Popen(arguments, cwd=working_directory, env=environment)`, and then open `url`."""

    arguments: list[str]
    working_directory: Path
    url: str
    environment: dict[str, str] = field(repr=False)  # it may hold secrets


def build_ui_command(home: Home, settings: Settings, port: int) -> UiCommand:
    """Return the command. Raise InputError if the home has no source, or `port` cannot be bound."""
    if not settings.source:
        raise InputError(NO_SOURCE_MESSAGE)
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used ({reason}). Choose another with --port.") from None
    options = ["--host", HOST, "--port", str(port), "--log-level", "warning"]
    variables = {HOME_VARIABLE: str(home.directory), "PYTHONWARNINGS": "ignore"}
    return UiCommand(
        arguments=[sys.executable, "-P", "-m", "assets_pkg.assets.ui_server", *options],
        # Outside the home, since a relative entry in $PYTHONPATH imports from the working directory despite -P.
        working_directory=Path(home.directory.anchor),
        environment=os.environ | variables,
        url=f"http://{HOST}:{port}",
    )
