"""Show lora-atlas's log records on stderr, with a progress bar on a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from assets_pkg._utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

logger = logging.getLogger("lora_atlas")


class StderrHandler(logging.Handler):
    """Prints records of level INFO and above. On a terminal, it draws those from `track_progress` as a bar."""

    def __init__(self) -> None:
        super().__init__()
        self._progress_bar: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`, or update the bar."""
        if sys.stderr.isatty() and (progress := getattr(record, "progress", None)):
            label, fraction = progress
            self._update_progress_bar(escape_control_characters(label), fraction)
        elif record.levelno >= logging.INFO:
            prefix = {logging.WARNING: "Caution: ", logging.ERROR: "Error: "}.get(record.levelno, "")
            message = prefix + record.getMessage()
            # Only an error has several lines of its own.
            lines = message.split("\n") if record.levelno >= logging.ERROR else [message]
            print("\n".join(map(escape_control_characters, lines)), file=sys.stderr, flush=True)

    def _update_progress_bar(self, label: str, fraction: float | None) -> None:
        from rich.console import Console
        from rich.progress import Progress

        if fraction is None:
            if self._progress_bar:
                self._progress_bar.stop()
            self._progress_bar = None
            return
        if self._progress_bar is None:
            self._progress_bar = Progress(console=Console(stderr=True), transient=True, speed_estimate_period=600)
            self._progress_bar.add_task(label, total=1)
            self._progress_bar.start()
        self._progress_bar.update(self._progress_bar.task_ids[0], description=label, completed=fraction)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Attach a `StderrHandler` to the logger `lora_atlas`."""
    handler = StderrHandler()
    original_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)
