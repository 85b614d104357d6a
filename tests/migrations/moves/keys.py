"""Primary keys and replica identities."""


def _tables(app):
    return [*app.schema.main_tables, *(t for t in app.schema.tables if t.parent_oid and not t.is_partition)]


def _key(app, table):
    return f"({app.now(table).id}, zone)" if table.partitioned else f"({app.now(table).id})"


def set_identity(app, table, identity):
    """PostgreSQL does not pass an identity on to partitions."""
    table = app.now(table)
    for each in (table, *(table.descendants if table.partitioned else ())):
        app.alter(each, f"REPLICA IDENTITY {identity}")


def _drop_key(app, table):
    app.alter(table, f"DROP CONSTRAINT {table.primary_key}")


def drop_and_add_key(app):
    table = app.pick(table for table in _tables(app) if table.primary_key)
    _drop_key(app, table)
    app.dml(table, f"UPDATE {table.own_rows} SET zone = zone WHERE {table.id} % 3 = 0")
    if app.chance(0.85):
        app.alter(table, f"ADD PRIMARY KEY {_key(app, table) if app.chance(0.85) else f'({table.id}, zone)'}")
    app.maybe_write(table)


def duplicate_key(app):
    """For a while two rows have one key, and then one of them goes."""
    table = app.pick(table for table in _tables(app) if table.primary_key)
    if table.identity != "f":
        set_identity(app, table, "FULL")
    app.insert(table)
    _drop_key(app, table)
    rows, id_ = table.own_rows, table.id
    app.dml(table, f"INSERT INTO {table.name} ({id_}, zone) SELECT {id_}, zone FROM {rows} ORDER BY 1 LIMIT 2")
    _delete_duplicates(app, table)
    app.alter(table, f"ADD PRIMARY KEY {_key(app, table)}")


def _delete_duplicates(app, table):
    same = f"one.{table.id} = other.{table.id} AND one.ctid {app.pick('<>')} other.ctid"
    app.dml(table, f"DELETE FROM {table.own_rows} one USING {table.own_rows} other WHERE {same}")


def add_key(app):
    table = app.pick(t for t in _tables(app) if not t.primary_key and t.identity == "f" and not t.partitioned)
    _delete_duplicates(app, table)
    app.alter(table, f"ADD PRIMARY KEY {_key(app, table)}")
    app.maybe_write(table)


def change_identity(app):
    table = app.pick(table for table in _tables(app) if table.primary_key)
    for _ in range(app.random.randint(1, 2)):
        identity = app.pick(["FULL", "FULL", "DEFAULT", "DEFAULT", "NOTHING", f"USING INDEX {table.primary_key}"])
        if not (table.partitioned and identity.startswith("USING")):
            set_identity(app, table, identity)
        app.maybe_write(table)


def restore_identity(app):
    table = app.pick(table for table in _tables(app) if not table.has_identity)
    app.maybe_write(table)
    set_identity(app, table, "DEFAULT" if table.primary_key else "FULL")
    app.maybe_write(table)


def widen_key(app):
    table = app.pick(table for table in app.schema.main_tables if not any(c.partitioned for c in table.children))
    using = f" USING {table.id} + 100000" if app.chance(0.5) else ""
    app.alter(table, f"ALTER {table.id} TYPE {app.pick(['bigint', 'bigint', 'integer'])}{using}")
    app.maybe_write(table)


def rename_key(app):
    table = app.pick(table for table in app.schema.main_tables if table.family not in app.history.filtered)
    for _ in range(app.random.randint(1, 2)):
        old = app.now(table).id
        app.alter(table, f"RENAME {old} TO {app.pick(name for name in ('id', 'ident', 'pk') if name != old)}")
        app.maybe_write(table)


WEIGHTS = {
    drop_and_add_key: 2,
    duplicate_key: 2,
    add_key: 1,
    change_identity: 3,
    restore_identity: 8,
    widen_key: 2,
    rename_key: 1,
}
