"""Opens the replication connection: to the primary, or to the standby of `postgres.stream_dsn`.

With a standby, only the slot and the stream are there. The publication, the catalog, snapshots and TOAST values are
still the primary's, and LSNs are the same on both.

Shown by tests/system/postgres/test_standby.py.
"""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from connector.config.settings import PostgresSettings
from connector.model.server import ServerIdentity
from connector.postgres.connect import connect
from connector.postgres.replication import Replication
from connector.postgres.standby import FOR_THE_STREAM, StreamStandby, about_standby, check_follows, standby_settings


class StreamSource(NamedTuple):
    stream: Replication
    standby: StreamStandby | None
    primary: ServerIdentity  # as it was when the connections were opened
    primary_endpoint: dict[str, Any]


def open_stream(settings: PostgresSettings, opened: ExitStack) -> StreamSource:
    """`opened` closes the connections."""
    of_primary = opened.enter_context(closing(Replication(settings)))
    primary, endpoint = of_primary.identify(), of_primary.endpoint
    if not settings.stream_dsn:
        return StreamSource(of_primary, None, primary, endpoint)
    of_primary.close()
    server = standby_settings(settings, settings.stream_dsn, FOR_THE_STREAM)
    with about_standby(FOR_THE_STREAM):
        stream = opened.enter_context(closing(Replication(server)))
        check_follows(stream.connection, primary)
        if not stream.is_on_standby:  # a failover has made it the primary
            return StreamSource(stream, None, primary, endpoint)
        connection = opened.enter_context(closing(connect(server, replication=True, endpoint=stream.endpoint)))
    return StreamSource(stream, StreamStandby(connection, primary), primary, endpoint)
