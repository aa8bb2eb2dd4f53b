"""Signal handling for the processes that tests start."""

import signal


def restore_sigint():
    """A `preexec_fn`. A shell's background job inherits SIG_IGN for SIGINT, and Dagster then ignores SIGTERM too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
