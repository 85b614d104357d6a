import pytest

from connector.config import Settings
from connector.core import selection
from connector.errors import BadSetting
from connector.model import Listed, TableName


def test_more_tables_than_the_limit_are_refused():
    servers = {"kafka": {"bootstrap_servers": "k:1"}, "schema_registry": {"url": "http://r"}, "postgres": {"dsn": "x"}}
    settings = Settings(name="n", tables=["public.*"], **servers)
    listing = [Listed(n, TableName("public", f"t{n}"), "r", True, ()) for n in range(10_001)]
    assert len(selection.choose(settings, listing[1:], [])) == 10_000
    with pytest.raises(BadSetting, match="matches 10,001 tables"):
        selection.choose(settings, listing, [])
