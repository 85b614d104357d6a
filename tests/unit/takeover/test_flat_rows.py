import pytest

from connector.config.table_settings import FlattenSettings
from connector.errors import Fatal
from connector.events.envelopes.flat import flattened
from connector.model.records import FetchedRecords
from connector.takeover import flat_rows
from tests.support import twins

ROW, MARKED = b'{"c0":1}', b'{"c0":1,"__deleted":"false"}'


@pytest.mark.parametrize(
    ("deletes", "values", "said"),
    [
        ("drop", [ROW], None),
        ("drop", [None, ROW], "has tombstones"),
        ("drop", [b"null", ROW], "JSON's null"),
        ("null-value", [ROW, b"null"], None),
        ("null-value", [ROW, None], "has tombstones"),
        ("null-value-with-tombstone", [b"null", None], None),
        ("tombstone", [ROW, None], None),
        ("tombstone", [MARKED], "rows with __deleted"),
        ("rewrite", [MARKED], None),
        ("rewrite", [ROW], "rows without __deleted"),
        ("rewrite-with-tombstone", [MARKED, None], None),
        ("tombstone", [b'{"before":null,"after":{},"source":{},"op":"c","ts_ms":1}'], "has envelopes"),
        ("tombstone", [b'{"schema":{},"payload":{"c0":1}}'], "not rows in the encoding json"),
        ("tombstone", [b"\0\0\0\0\1\2"], "not rows in the encoding json"),
    ],
)
def test_a_topic_is_taken_over_only_if_it_shows_deletes_as_configured(deletes, values, said):
    plan = twins.debezium_plan([], keyed=True, encoding="json")
    layout = flattened(plan.value, FlattenSettings(deletes=deletes), plan.table)
    ends = [FetchedRecords(0, range(len(values)), [b"key"] * len(values), values)]
    if said:
        with pytest.raises(Fatal, match=said):
            flat_rows.check("p.t", ends, layout, lambda _: None)
    else:
        assert flat_rows.check("p.t", ends, layout, lambda _: None) is None
