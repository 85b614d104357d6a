"""Whole tables are made, written, renamed, copied, swapped and dropped."""

from tests.migrations.application import Refused
from tests.migrations.moves.columns import NAMES_BESIDE_SECRETS, PLAIN_NAMES, TYPES
from tests.migrations.moves.partitions import make_partition
from tests.migrations.schema import PATTERN_FAMILIES, PATTERN_SCHEMA

PLAIN_KINDS = ("keyed", "keyed", "full", "keyless")
PARTITIONED_KINDS = ("partitioned", "partitioned_full", "partitioned_keyless", "partitioned_leaf_keys")


def make_table(app, name, kind, *, secrets=False):
    names = NAMES_BESIDE_SECRETS[:3] if secrets else PLAIN_NAMES[:4]
    columns = [f"{names[0]} text", *(f"{other} {app.pick(TYPES)}" for other in names[1:])]
    if secrets:
        columns += ["ssn text DEFAULT excluded_value()", "email text DEFAULT masked_value()"]
    app.random.shuffle(columns)
    partitioned = kind.startswith("partitioned")
    if not kind.endswith(("keyless", "leaf_keys")):
        columns.append("PRIMARY KEY (id, zone)" if partitioned else "PRIMARY KEY (id)")
    definition = f"(id int NOT NULL, zone int NOT NULL, {', '.join(columns)})"
    table = app.create(name, f"{definition} PARTITION BY LIST (zone)" if partitioned else definition)
    if kind.endswith(("full", "keyless")):
        app.alter(table, "REPLICA IDENTITY FULL")
    for _ in range(2 if partitioned else 0):
        make_partition(app, table)
    app.insert(table)


def _plain_table(app):
    return app.pick(table for table in app.schema.main_tables if not table.partitioned and not table.suffix)


def _copy(app, table, name):
    if name in app.schema.by_name:
        app.ddl(f"DROP TABLE {name} CASCADE")
    table = app.now(table)
    copy = app.create(name, f"(LIKE {table.name} INCLUDING ALL)", like=table)
    if table.identity == "f":
        app.alter(copy, "REPLICA IDENTITY FULL")
    names = ", ".join(column.name for column in table.columns if not column.generated)
    rows = f"{table.own_rows} WHERE {table.id} % 4 <> {app.random.randrange(6)}"
    app.dml(copy, f"INSERT INTO {name} ({names}) SELECT {names} FROM {rows}")
    return copy


def _check_swap(app, table):
    if any(app.history.is_disguise(table.family, name, secret) for name, secret in table.secrets.items()):
        raise Refused


def _rename_all(app, renames):
    def rename():
        for table, name in renames:
            app.alter(table, f"RENAME TO {name}")

    if app.chance(0.7):
        with app.transaction():
            rename()
    else:
        rename()


def write_rows(app):
    app.write(
        app.pick(t for t in app.schema.tables if not t.is_partition and not (t.partitioned and t.suffix[:1] == "p"))
    )


def truncate(app):
    table = app.pick(app.schema.main_tables)
    app.maybe_write(table)
    app.dml(table, f"TRUNCATE {app.pick([table.name, table.own_rows])}")
    app.maybe_write(table)


def rename_table(app):
    table = app.pick(app.schema.main_tables)
    for _ in range(app.random.randint(1, 2)):
        name = table.family if app.now(table).suffix else f"{table.family}_moved"
        if f"{table.schema}.{name}" not in app.schema.by_name:
            app.alter(table, f"RENAME TO {name}")
        app.maybe_write(table)


def copy_and_swap(app):
    table = _plain_table(app)
    _check_swap(app, table)
    app.maybe_write(table)
    copy = _copy(app, table, table.relative("new"))
    if table.relative("old") in app.schema.by_name:
        app.ddl(f"DROP TABLE {table.relative('old')} CASCADE")
    app.history.note_swap(copy)
    _rename_all(app, [(table, f"{table.family}_old"), (copy, table.family)])
    app.maybe_write(copy)
    if app.chance(0.4):
        app.ddl(f"DROP TABLE {table.relative('old')} CASCADE")
    elif app.chance(0.4):
        _swap_back(app, app.now(copy), app.now(table))


def _swap_back(app, table, retired):
    _check_swap(app, retired)
    if set(retired.secrets.values()) - set(table.secrets.values()):
        raise Refused  # the secret was dropped, so a fix may have taken it out of the config
    if table.relative("new") in app.schema.by_name:
        app.ddl(f"DROP TABLE {table.relative('new')}")
    app.history.note_swap(retired)
    family = table.family
    _rename_all(app, [(table, f"{family}_new"), (retired, family), (table, f"{family}_old")])
    app.maybe_write(retired)


def swap_back(app):
    table = _plain_table(app)
    _swap_back(app, table, app.pick(each for each in app.schema.tables if each.name == table.relative("old")))


def exchange_tables(app):
    """Two captured tables take each other's names."""
    tables = [t for t in app.schema.main_tables if t.schema == PATTERN_SCHEMA and not (t.suffix or t.children)]
    one = app.pick(tables)
    other = app.pick(table for table in tables if table is not one)
    app.history.touched.add(other.family)
    _rename_all(app, [(one, f"{one.family}_passing"), (other, one.family), (one, other.family)])
    app.maybe_write(one)


def back_up_hidden(app):
    """A copy of a table with secrets lands where the pattern matches it."""
    table = app.pick(table for table in app.schema.main_tables if table.secrets and not table.suffix)
    lately = {name for (family, name), uses in app.history.uses.items() if family == table.family and uses - {None}}
    if lately != table.secrets.keys():
        raise Refused  # the connector may never learn the names that the secrets have in the copy
    _copy(app, table, f"{PATTERN_SCHEMA}.{table.family}_bak")


def create_table(app):
    families = {table.family for table in app.schema.main_tables}
    family = app.pick(family for family in PATTERN_FAMILIES if family not in families)
    make_table(app, f"{PATTERN_SCHEMA}.{family}", app.pick(PLAIN_KINDS))


def drop_table(app):
    table = app.pick(t for t in app.schema.tables if t.schema == PATTERN_SCHEMA and not t.parent_oid)
    if table.family not in app.history.touched:
        app.history.dropped_as_judged.add(table.oid)
    app.ddl(f"DROP TABLE {table.name} CASCADE")


def drop_and_create(app):
    table = app.pick(table for table in app.schema.main_tables if table.name == "public.orders")
    app.maybe_write(table)
    app.ddl(f"DROP TABLE {table.name} CASCADE")
    make_table(app, table.name, app.pick(PLAIN_KINDS))


def index_tables(app):
    """One transaction locks every table, some of which the connector may be about to publish."""
    tables = [table for table in app.schema.tables if not table.is_partition]
    app.random.shuffle(tables)
    with app.transaction(commit=False):
        for table in tables:
            app.ddl(f"CREATE INDEX ON {table.name} (zone)")


def rewrite_storage(app):
    table = app.pick(table for table in app.schema.main_tables if table.primary_key and not table.partitioned)
    app.ddl(f"CLUSTER {table.name} USING {table.primary_key}")
    app.maybe_write(table)


WEIGHTS = {
    write_rows: 10,
    truncate: 2,
    rename_table: 2,
    copy_and_swap: 5,
    swap_back: 2,
    exchange_tables: 1,
    back_up_hidden: 1,
    create_table: 2,
    drop_table: 2,
    drop_and_create: 1,
    index_tables: 2,
    rewrite_storage: 1,
}
