"""`walferry schemas`: the Avro schemas that the config needs for the tables as they are. It asks only PostgreSQL.

Shown by tests/system/kafka/test_registries.py.
"""

import logging
from collections.abc import Iterator
from contextlib import closing

from connector.commands.offline import Offline
from connector.config import Settings
from connector.errors import BadSetting
from connector.events.formats import format_of
from connector.kafka.schema_registry import registration
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect
from connector.tables import schemas
from connector.tables.discovered import Purpose
from connector.tables.discovery import Discoverer

log = logging.getLogger(__name__)


def registrations(settings: Settings) -> Iterator[str]:
    """Each is a line of JSON."""
    if not settings.encoding.uses_registry:
        raise BadSetting(("encoding",), "is not Avro, so no schema is registered.", "leave this command out.")
    offline, format_ = Offline(), format_of(settings)
    with closing(connect(settings.postgres, pooler_safe=True)) as connection:
        discoverer = Discoverer(settings, offline, Catalog(connection), offline, offline, offline, offline)
        discovery = discoverer.discover({}, Purpose.RUNNING)
    for name, problems in discovery.skipped.items():
        if name in discovery.wanted_by_name:
            discovery.problems += problems
        else:
            log.warning("%s is left out. %s", name, problems[0].problem)
    discovery.raise_problems()
    for each in discovery.tables:
        assert each.mapping
        for subject, text in schemas.of_table(format_, each.match, each.mapping, each.key_schema).items():
            yield registration(subject, text)
    for subject, text in schemas.of_metadata(settings).items():
        yield registration(subject, text)
