"""Runs sessions one after another, until a signal, `--until` or a Fatal error."""

import gc
import logging
import signal
import sys
import threading
import time
from concurrent.futures import Future

from connector.config import ConfigFile, Settings
from connector.errors import (
    BadUsage,
    Fatal,
    Gap,
    OnlyStandby,
    Problems,
    Reconnect,
    ServerIsStandby,
    Stopped,
    Transient,
    Undeliverable,
)
from connector.events.transcoder import COMPILED
from connector.monitoring import last_stop
from connector.monitoring.monitor import Monitor
from connector.runtime.session import Errand, Session
from connector.runtime.write_guard import WriteGuard

log = logging.getLogger(__name__)

BACKOFF_S_MIN, BACKOFF_S_MAX = 0.1, 5.0
HEALTHY_SESSION_S = 30.0
SWITCH_S = 0.0005  # the reader and the writer need the interpreter often and briefly, and servers idle meanwhile
SIGNAL_POLL_S = 0.2
STOP_DEADLINE_S = 3.5


def serve(config: ConfigFile, errand: Errand) -> None:
    """Threads may still wait for a server when this returns, so the process must then leave without them."""
    settings = config.settings()
    if COMPILED:
        log.info("Starting %s with the compiled transcoder", settings.name)
    else:
        log.warning("The compiled transcoder is missing, so encoding is far slower. Install again with a C compiler")
    gc.freeze()
    sys.setswitchinterval(SWITCH_S)
    monitor = Monitor(settings, errand.metrics)
    if settings.postgres.manage_publication:
        WriteGuard(lambda: monitor.settings, errand.metrics).start()
    try:
        arrived = _supervise(config, errand, monitor)
        errand.metrics.enter("stopped")
    except Exception as error:
        if isinstance(error, Undeliverable):
            errand.metrics.stop = last_stop.of(error, monitor.settings)
        reason = str(error) if isinstance(error, Fatal) else f"A bug: {type(error).__name__}. The log has more"
        errand.metrics.enter("gap" if getattr(error, "exit_code", 1) == Gap.exit_code else "failed", reason)
        raise
    finally:
        monitor.publish_final_status()
    if errand.until is not None and not arrived:
        raise Fatal("Stopped before --until was reached.", "run it again. It goes on from its checkpoint.")
    log.info("Everything before --until is delivered" if arrived else "Stopped")


def _supervise(config: ConfigFile, errand: Errand, monitor: Monitor) -> bool:
    """True at `--until`, and False after a signal."""
    outcome: Future[bool] = Future()
    signalled: list[int] = []

    def work() -> None:
        try:
            outcome.set_result(_retry(config, errand, monitor))
        except BaseException as error:  # noqa: BLE001 - raised again in the main thread
            outcome.set_exception(error)

    # Python runs a signal's handler only in the main thread, and not while that is inside a library.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signalled.append(received))
    worker = threading.Thread(target=work, name="session", daemon=True)
    worker.start()
    while not signalled and worker.is_alive():
        worker.join(SIGNAL_POLL_S)
    errand.stop.set()
    arrived = False
    try:
        arrived = outcome.result(STOP_DEADLINE_S)
    except Fatal as error:
        raise config.located(error) from None
    except TimeoutError:
        log.warning("A server does not answer; the next start settles what is open")
    return arrived


def _retry(config: ConfigFile, errand: Errand, monitor: Monitor) -> bool:
    """True at `--until`, and False after a stop."""
    backoff_s = BACKOFF_S_MIN
    while True:
        began, commits = time.monotonic(), errand.metrics.phase.earlier_commits
        try:
            Session(monitor.settings, errand).run()
            return True
        except Stopped:
            return False
        except Reconnect as error:
            log.log(logging.INFO if type(error) is Reconnect else logging.WARNING, "%s", error)
            errand.metrics.enter("starting", str(error))
            backoff_s = BACKOFF_S_MIN
        except Fatal as error:
            if not _read_anew(config, monitor):
                raise (error if errand.started else _with_all_others(error, monitor.settings)) from None
            log.warning("%s A secret has changed meanwhile, so starting again", error.problem)
        except Transient as error:
            if isinstance(error, OnlyStandby) and not errand.started:
                raise ServerIsStandby from None
            errand.metrics.restarts += 1
            errand.metrics.enter("retrying", str(error))
            got_somewhere = errand.metrics.phase.earlier_commits > commits + 1  # each start commits once
            if got_somewhere or time.monotonic() - began > HEALTHY_SESSION_S:
                backoff_s = BACKOFF_S_MIN
            log.warning("%s. Starting again in %g s", str(error).rstrip(".?"), backoff_s)
        if errand.stop.wait(backoff_s):
            return False
        backoff_s = min(2 * backoff_s, BACKOFF_S_MAX)
        _read_anew(config, monitor)


def _read_anew(config: ConfigFile, monitor: Monitor) -> bool:
    """Whether a file that the settings refer to has changed."""
    earlier = monitor.settings
    try:
        monitor.settings = config.settings()
    except BadUsage as error:  # a secret's file can be away for a moment while it is rotated
        log.warning("Keeping the earlier settings: %s", error.problem)
    return monitor.settings != earlier


def _with_all_others(error: Fatal, settings: Settings) -> Fatal:
    """So that one round of fixes is enough."""
    if isinstance(error, Gap):
        return error
    from connector.commands.check import Check

    told = {each.fix for each in error.each} | {each.problem for each in error.each}
    others = [each for each in Check(settings).run().problems if not {each.problem, each.fix} & told]
    together = Problems([error, *others])
    together.exit_code = error.exit_code
    return together
