import time

DEADLINE_S = 120


def wait_for(condition, what, deadline_s=DEADLINE_S):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + deadline_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return result


def holds_for(seconds, check):
    """For a promise about a span of time: runs `check` again and again throughout it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        check()
        time.sleep(0.1)
