import gc
import os
import signal
import sys


def main() -> None:
    # Loading takes a moment, and as a container's first process we would ignore a SIGTERM meanwhile.
    exit_code = 0 if _runs_until_stopped(sys.argv[1:]) else 1
    signal.signal(signal.SIGTERM, lambda *_: os._exit(exit_code))
    # Imports and records make many objects and no cycles, so the collector would search them in vain.
    gc.set_threshold(100_000)
    from connector.cli import app

    app(prog_name="walferry")


def _runs_until_stopped(arguments: list[str]) -> bool:
    """Any other command has work to finish, and must not report success without it."""
    return arguments[:1] == ["run"] and not any(argument.startswith("--until") for argument in arguments)


if __name__ == "__main__":
    main()
