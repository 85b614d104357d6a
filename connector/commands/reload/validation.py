"""Whether a running connector may go on with another config. It only reads, and asks only about what has changed."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

from connector.config import Settings
from connector.delivery import resume
from connector.errors import BadSetting, SettingPath, collecting, raise_all
from connector.kafka.cluster import open_kafka
from connector.kafka.optional_registry import open_registry
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect
from connector.postgres.publication import Publication
from connector.postgres.sequences import SequenceReader
from connector.postgres.server import ServerQueries
from connector.postgres.standby import FOR_THE_STREAM, check_dsns
from connector.postgres.stream_source import open_stream
from connector.sequences.publisher import published_values
from connector.sequences.selection import SequenceSelection
from connector.state.tables import CaptureState
from connector.state.topics import internal_topics
from connector.tables import losses, problem_groups, schemas, selection
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.discovery import Discoverer
from connector.tempfiles import check_directory

# The chart restarts its pods for the same settings.
NEED_A_RESTART: dict[SettingPath, Callable[[Settings], object]] = {
    ("name",): lambda settings: settings.name,
    ("format",): lambda settings: settings.format,
    ("encoding",): lambda settings: settings.encoding,
    ("http",): lambda settings: settings.http.listen,
    ("kafka", "topic_prefix"): lambda settings: settings.topic_prefix,
    ("postgres", "slot"): lambda settings: settings.slot,
    ("postgres", "publication"): lambda settings: settings.publication,
    ("postgres", "manage_publication"): lambda settings: settings.postgres.manage_publication,
    ("postgres", "stream_dsn"): lambda settings: bool(settings.postgres.stream_dsn),
    ("postgres", "two_phase"): lambda settings: settings.postgres.two_phase,
}


def validate(new: Settings, old: Settings, *, has_started: bool) -> None:
    """Raises if the connector would stop under the new config, or if a table that it changes would not flow."""
    changed = [path for path, value in NEED_A_RESTART.items() if value(new) != value(old)]
    raise_all([BadSetting(path, "cannot change by a reload.", "set it back, or restart.") for path in changed])
    check_dsns(new)
    check_directory(new.spool.directory)
    with ExitStack() as opened:
        kafka = opened.enter_context(open_kafka(new))
        opened.callback(kafka.topics.close)
        registry = opened.enter_context(closing(open_registry(new)))
        connection = opened.enter_context(closing(connect(new.postgres, pooler_safe=True)))
        checkpoint = kafka.store.checkpoint(to_log_end=False)
        if has_started and not checkpoint:
            raise BadSetting(("kafka",), "names a cluster that lacks this connector's checkpoint.", "set it back.")
        states = kafka.store.states(to_log_end=False) if checkpoint else {}
        if checkpoint:
            resume.check_settings(checkpoint, new)
        if checkpoint and new.postgres != old.postgres:
            with ExitStack() as replicating:
                source = open_stream(new.postgres, replicating)
                resume.assess(checkpoint, new, source.primary).raise_first()
                if source.standby:
                    source.standby.check()
                    if not ServerQueries(connection, source.standby).slot(new.slot):
                        raise BadSetting(FOR_THE_STREAM, "names a standby that lacks the slot.", "set it back.")
        if new.schema_registry != old.schema_registry:
            registry.reach()
            for lost in losses.in_registry_at_start(states.values(), registry, thorough=False):
                raise BadSetting(("schema_registry",), f"is another registry. {lost}.", "set it back, or restart.")
        if schemas.of_metadata(new) != schemas.of_metadata(old) or new.schema_registry != old.schema_registry:
            schemas.check_metadata(new, registry)

        catalog = Catalog(connection)
        discoverer = Discoverer(
            new, ServerQueries(connection), catalog, Publication(connection, new), kafka.topics, kafka.reader, registry
        )
        discovery = discoverer.discover(states, Purpose.RUNNING if checkpoint else Purpose.FIRST_START)
        problems = list(discovery.problems)
        affected = _affected(discovery, new, old, catalog, states)
        for each in affected:
            own = [*each.problems]
            with collecting(own):
                discoverer.check_next_change(each)
            problems += problem_groups.about(each.match.name, own)
        with collecting(problems):
            kafka.topics.check(
                [*internal_topics(new), *(t for each in affected if each.mapping for t in each.wanted_topics)]
            )
        if new.sequences and new.sequences != old.sequences:
            reader = opened.enter_context(closing(SequenceReader(new.postgres, {}, pooler_safe=True)))
            published = published_values(new, kafka.store.sequences(to_log_end=False))
            tables = [each.table for each in discovery.tables if each.table]
            with collecting(problems):
                SequenceSelection(new.sequences, reader).check(tables, published, strictly=True)
    raise_all(problem_groups.grouped(problems))


def _affected(
    discovery: Discovery, new: Settings, old: Settings, catalog: Catalog, states: Mapping[str, CaptureState]
) -> list[DiscoveredTable]:
    """The tables whose settings are new, but not those that do not flow anyway, or that a pattern may leave out."""
    entries = {
        match.destination: match.entry for match in selection.match_tables(old, catalog.listing(), states.values())
    }
    named = [each for each in discovery.refused if each.match.is_named]

    def is_affected(each: DiscoveredTable) -> bool:
        if each.state and (each.state.phase == "held" or each.state.absence):
            return False
        return entries.get(each.match.destination) != each.match.entry or new.debezium != old.debezium

    return list(filter(is_affected, (*discovery.tables, *named)))
