"""`walferry init`: a first config for a database, with the tables that can be captured as they are."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

from pydantic import SecretStr

from connector.config.settings import NAME, PostgresSettings
from connector.config.writing import name_part, scalar
from connector.errors import BadSetting, BadUsage, Fatal, collecting
from connector.model.tables import Table
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect, without_password
from connector.tables import eligibility, keys, selection

LISTED_MAX = 8  # in one schema; more get a pattern


def first_config(dsn: str, name: str | None, brokers: str, registry: str) -> str:
    if not dsn.strip():
        raise BadUsage("The DSN is empty.", "write it as postgresql://user@host:5432/database.")
    if name is not None and not re.fullmatch(NAME, name):
        raise BadUsage(
            f"--name: {name!r} is not allowed.", "use up to 63 letters, digits, dots, hyphens and underscores."
        )
    settings = PostgresSettings(dsn=SecretStr(dsn))
    try:
        public_dsn, has_password = without_password(settings)
    except BadSetting as error:
        raise BadUsage(
            f"The DSN {error.problem}", "write postgresql://user@host:5432/database, and set PGPASSWORD."
        ) from None
    with closing(connect(settings, pooler_safe=True)) as connection:
        catalog, database = Catalog(connection), connection.info.dbname
        roots = [info.oid for info in catalog.listing() if info.is_table and not info.ancestors]
        tables = list(catalog.tables(roots[: selection.TABLES_MAX], with_partitions=True).values())
        may_create = connection.value("SELECT has_database_privilege(current_database(), 'CREATE')")
    unfit = {table.oid: problem for table in tables if (problem := _problem(table))}
    name = name or re.sub(r"[^A-Za-z0-9_-]", "_", database).lstrip("_-") or "walferry"
    claims = selection.TopicClaims(name, ())
    for table in tables:
        try:
            if table.oid not in unfit:
                claims.claim(selection.default_topic(name, table.name), table.name)
        except Fatal as collision:
            unfit[table.oid] = collision
    fit = [table for table in tables if table.oid not in unfit]
    lines = [
        "# Try it with `walferry check`, and then `walferry run`.",
        f"name: {scalar(name)}  # names the slot, the publication and the topics; unique in the Kafka cluster",
        "postgres:",
        f"  dsn: {scalar(public_dsn)}",
        *["  password: ${PGPASSWORD}  # or ${file:/run/secrets/postgres}"] * has_password,
    ]
    if "sslpassword" in dsn:
        lines.append("  # Add the key's password to the DSN again, as sslpassword=${SSL_PASSWORD}")
    manages = may_create and all(table.may_publish for table in fit)
    if not manages:
        lines.append("  manage_publication: false  # this role cannot make it: `walferry check` prints the SQL")
    return "\n".join(
        [
            *lines,
            *_table_lines(tables, unfit, manages=manages),
            "# sequences: [owned]",
            "kafka:",
            f"  bootstrap_servers: {scalar(brokers)}",
            "schema_registry:",
            f"  url: {scalar(registry)}",
        ]
    )


def _problem(table: Table) -> Fatal | None:
    problems: list[Fatal] = []
    with collecting(problems):
        eligibility.check_publishable(table, {})
        key = keys.key_columns(table, None)
        keys.check_key(table, key)
        if weak := eligibility.narrow_partition(table, [column.name for column in key], filtered=False):
            raise weak
        if table.may_publish:  # for the others, an administrator has to act anyway
            eligibility.check_readable(table)
    return problems[0] if problems else None


def _table_lines(tables: Sequence[Table], unfit: dict[int, Fatal], *, manages: bool) -> Iterator[str]:
    later = "those that are made later" if manages else "later ones once they are added to the publication"
    yield "tables:"
    for schema, group in groupby(tables, lambda table: table.name.schema):
        fit = [table for table in group if table.oid not in unfit]
        if len(fit) > LISTED_MAX:
            yield f"  - {scalar(f'{name_part(schema)}.*')}  # {len(fit)} tables, and {later}"
        else:
            yield from (f"  - {_entry(table)}" for table in fit)
    if len(unfit) == len(tables):
        yield f"  - public.*  # all tables, and {later}"
    if unfit:
        yield "exclude_tables:  # these cannot be captured as they are"
    for table in tables:
        if problem := unfit.get(table.oid):
            yield f"  - {_entry(table)}  # {json.dumps(problem.problem)[1:-1]}"


def _entry(table: Table) -> str:
    return scalar(".".join(map(name_part, table.name)))
