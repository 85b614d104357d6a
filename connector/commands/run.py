"""`walferry run`: runs sessions one after another, until a signal, `--until` or a Fatal error."""

import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

from connector.commands.reload.reloader import Reloader
from connector.config import ConfigFile, Settings
from connector.config.current import CurrentSettings
from connector.errors import (
    Fatal,
    Gap,
    MayPass,
    OnlyStandby,
    OutdatedConfig,
    Problems,
    Reconnect,
    Reload,
    ServerIsStandby,
    StandbysAreMissing,
    Stopped,
    Transient,
    Undeliverable,
)
from connector.events.transcoder import COMPILED
from connector.kafka.status import StatusWriter
from connector.monitoring import last_stop
from connector.monitoring.metrics import ProcessMetrics
from connector.monitoring.monitor import Monitor
from connector.postgres.probe import Prober
from connector.runtime import memory
from connector.runtime.connections import Connections
from connector.runtime.session import ProcessState, RunOptions, Session
from connector.runtime.write_guard import WriteGuard

log = logging.getLogger(__name__)

BACKOFF_S_MIN = 0.1
BACKOFF_S_MAX = 5.0
HEALTHY_SESSION_S = 30.0
SWITCH_S = 0.0005  # the worker and the writer need the interpreter often and briefly, and servers idle meanwhile
SIGNAL_POLL_S = 0.2
STOP_DEADLINE_S = 3.5


def serve(config: ConfigFile, options: RunOptions, process: ProcessState) -> None:
    """Threads may still wait for a server when this returns, so the process must then leave without them."""
    settings = CurrentSettings(config)
    if COMPILED:
        log.info("Starting %s with the compiled transcoder", settings.value.name)
    else:
        log.warning("The compiled transcoder is missing, so encoding is far slower. Install again with a C compiler")
    gc.freeze()
    memory.limit_arenas()
    sys.setswitchinterval(SWITCH_S)
    metrics = ProcessMetrics()
    monitor = Monitor(settings, metrics, Prober(), StatusWriter())
    if settings.value.postgres.manage_publication:
        WriteGuard(settings, metrics).start()
    reloader = Reloader(settings, process, metrics)
    reloader.start()
    signal.signal(signal.SIGHUP, lambda *_: reloader.requested.set())
    try:
        reached_until = _until_signalled(
            lambda: _run_sessions(settings, options, process, metrics, reloader), options.stop, settings
        )
        metrics.enter("stopped")
    except Exception as error:
        if isinstance(error, Undeliverable):
            metrics.stop = last_stop.of(error, settings.value)
        reason = str(error) if isinstance(error, Fatal) else f"A bug: {type(error).__name__}. The log has more"
        metrics.enter("gap" if getattr(error, "exit_code", 1) == Gap.exit_code else "failed", reason)
        raise
    finally:
        monitor.publish_final_status()
    if options.until is not None and not reached_until:
        raise Fatal("Stopped before --until was reached.", "run it again. It goes on from its checkpoint.")
    log.info("Everything before --until is delivered" if reached_until else "Stopped")


def _until_signalled(run_sessions: Callable[[], bool], stop: threading.Event, settings: CurrentSettings) -> bool:
    """True at `--until`, and False after a signal."""
    outcome: Future[bool] = Future()
    signalled: list[int] = []

    def work() -> None:
        try:
            outcome.set_result(run_sessions())
        except BaseException as error:  # noqa: BLE001 - raised again in the main thread
            outcome.set_exception(error)

    # Python runs a signal's handler only in the main thread, and not while that is inside a library.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signalled.append(received))
    thread = threading.Thread(target=work, name="session", daemon=True)
    thread.start()
    while not signalled and thread.is_alive():
        thread.join(SIGNAL_POLL_S)
    stop.set()
    try:
        return outcome.result(STOP_DEADLINE_S)
    except Fatal as error:
        raise settings.file.located(error) from None
    except TimeoutError:
        log.warning("A server does not answer. The next start finishes or aborts the open Kafka transaction")
        return False


def _run_sessions(
    settings: CurrentSettings, options: RunOptions, process: ProcessState, metrics: ProcessMetrics, reloader: Reloader
) -> bool:
    """True at `--until`, and False after a stop."""
    backoff_s = BACKOFF_S_MIN
    while True:
        reloader.switch()
        began = time.monotonic()
        commits = metrics.phase.earlier_commits
        try:
            with closing(Connections(settings.value)) as connections:
                Session(settings.value, connections, options, process, metrics).run()
            return True
        except Stopped:
            return False
        except Reconnect as error:
            log.log(logging.INFO if type(error) in (Reconnect, Reload) else logging.WARNING, "%s", error)
            metrics.enter("starting", str(error))
            backoff_s = BACKOFF_S_MIN
        except Fatal as error:
            if isinstance(error, OutdatedConfig) and reloader.catch_up():
                log.info("Another instance has run with the file's new config, so this one loads it too")
            elif settings.refresh():
                log.warning("%s A secret has changed meanwhile, so starting again", error.problem)
            elif not reloader.go_back(error):
                raise (error if process.has_started else _with_all_others(error, settings.value)) from None
        except Transient as error:
            if isinstance(error, OnlyStandby) and not process.has_started:
                raise ServerIsStandby from None
            is_at_start = not (process.has_started or process.has_stood_by or isinstance(error, StandbysAreMissing))
            if isinstance(error, MayPass) and is_at_start and not settings.refresh():
                raise _with_all_others(error.as_mistake, settings.value) from None
            process.end_lock_reservation()  # another instance may fare better
            metrics.restarts += 1
            metrics.enter("retrying", str(error))
            made_progress = metrics.phase.earlier_commits > commits + 1  # each start commits once
            if made_progress or time.monotonic() - began > HEALTHY_SESSION_S:
                backoff_s = BACKOFF_S_MIN
            fix = f"\n  If it lasts: {error.fix}" if isinstance(error, MayPass) else ""
            log.warning("%s. Starting again in %g s%s", str(error).rstrip(".?"), backoff_s, fix)
        gc.collect()  # an error's cycles hold the session's clients, with their threads and sockets
        if options.stop.wait(backoff_s):
            return False
        backoff_s = min(2 * backoff_s, BACKOFF_S_MAX)
        settings.refresh()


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
