"""`walferry create-slot`: makes the publication and the slot for a takeover from another plug-in, and writes no record.

If we die here: another run makes what is missing, and waits again.

Shown by tests/slow/takeover/test_other_plugin.py.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing

from connector.commands.exclusive import lock_or_refuse
from connector.config import Settings
from connector.delivery.slot_checks import check_features, check_free
from connector.errors import BadSetting, Fatal
from connector.model.wal import Lsn
from connector.runtime import slot_creation
from connector.runtime.connections import Connections
from connector.runtime.waiting import Waiter
from connector.runtime.wiring import discoverer
from connector.tables.discovered import Purpose
from connector.tables.provisioning import Provisioner
from connector.takeover import other_plugin
from connector.takeover.adopt import TopicAdopter

POLL_S = 0.5


def create_slot(settings: Settings, say: Callable[[str], None]) -> None:
    if not (their_name := settings.postgres.debezium_slot):
        raise BadSetting(
            ("postgres",),
            "has no `debezium_slot`, and this command is for a takeover from decoderbufs or wal2json.",
            "add it. In any other case, `walferry run` makes the slot.",
        )
    with closing(Connections(settings)) as connections:
        registry, postgres, kafka = connections.registry(), connections.postgres(), connections.kafka()
        server = postgres.server
        server.check()
        lock_or_refuse(postgres, settings.name)
        identity = postgres.identify()
        check_features(settings, identity)
        if kafka.store.checkpoint(to_log_end=False):
            raise Fatal(f"The connector {settings.name} has taken over already.", "start it with `walferry run`.")
        other_plugin.checked(their_name, server.slot(their_name), identity.database)
        if slot := server.slot(settings.slot):
            check_free(settings.slot, slot, identity)
        else:
            discovery = discoverer(settings, postgres, kafka, registry).discover({}, Purpose.RECOVERY)
            TopicAdopter(settings, server, kafka.topics, kafka.reader, registry).adopt(discovery)
            discovery.raise_problems()
            server.check_room_for_slot()
            if Provisioner(settings, postgres.publication, kafka.topics, registry).publish(discovery, long_wait=True):
                raise Fatal("A table is locked, and could not be published.", "run `walferry create-slot` again.")
            discovery.raise_problems()
            slot_creation.create_slot(settings, postgres.stream, server, identity, 0, Waiter(threading.Event()))
        ours = server.slot(settings.slot)
        assert ours
        say(f"The slot {settings.slot} begins at {Lsn(ours.confirmed_lsn)}, and keeps WAL from now on.")
        say("Waiting until Debezium confirms that position. It needs a change to send, and up to a minute after it.")
        while not other_plugin.has_passed(
            other_plugin.checked(their_name, server.slot(their_name), identity.database), ours
        ):
            time.sleep(POLL_S)
        say("Done. Stop Debezium, and run `walferry recover --keep-slot --no-backfill`.")
