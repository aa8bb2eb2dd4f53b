"""Report the progress of a long computation through `logging`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_SECONDS = 5

logger = logging.getLogger("lora_atlas")


@contextmanager
def track_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds an amount to the completed work, of which there is `total`.

    Each call logs a record with the attribute `progress=(label, fraction)`, from which a handler can draw a progress
    bar. The level is INFO once per LOG_INTERVAL_SECONDS and otherwise DEBUG. The last record has `fraction=None`.
    """
    completed = 0.0
    last_info_time = time.monotonic()

    def advance_progress(amount: float) -> None:
        nonlocal completed, last_info_time
        completed += amount
        fraction = completed / total if total else 1.0
        level = logging.DEBUG
        if time.monotonic() - last_info_time > LOG_INTERVAL_SECONDS:
            level = logging.INFO
            last_info_time = time.monotonic()
        logger.log(level, "%s: %.0f%%", label, 100 * fraction, extra={"progress": (label, fraction)})

    advance_progress(0)
    try:
        yield advance_progress
    finally:
        logger.debug("%s: ended", label, extra={"progress": (label, None)})
