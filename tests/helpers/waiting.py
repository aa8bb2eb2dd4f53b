import time


def wait_until(get_value, timeout_seconds=120):
    """Poll `get_value` until it returns a true value, and return that."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value
