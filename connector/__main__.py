import gc
import os
import signal


def main() -> None:
    # Loading takes a moment, and as a container's first process we would ignore a SIGTERM meanwhile.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # Imports and records make many objects and no cycles, so the collector would search them in vain.
    gc.set_threshold(100_000)
    from connector.cli import app

    app(prog_name="walferry")


if __name__ == "__main__":
    main()
