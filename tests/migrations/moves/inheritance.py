"""Tables that inherit from a captured one."""

from tests.migrations.schema import PUBLISHED


def _heirs(app):
    return [table for table in app.schema.tables if table.parent_oid and not table.is_partition]


def create_heir(app):
    main = app.pick(table for table in app.schema.main_tables if not table.partitioned)
    parent = app.pick([main, main, *main.children])
    taken = set(app.schema.by_name)
    if main.secrets:
        taken |= app.history.configured  # an earlier heir's entry hides the names that the secrets had then
    name = app.pick(name for name in map(main.relative, ("c1", "c2")) if name not in taken)
    own = f"own{name[-1]} int" if app.chance(0.5) else ""
    heir = app.create(name, f"({own}) INHERITS ({parent.name})", like=parent)
    app.insert(heir)
    if app.chance(0.85):
        app.alter(heir, app.pick([f"ADD PRIMARY KEY ({main.id})", "REPLICA IDENTITY FULL"]))
    app.maybe_write(heir)


def disinherit(app):
    heir = app.pick(_heirs(app))
    parent = app.schema.by_oid[heir.parent_oid]
    app.alter(heir, f"NO INHERIT {parent.name}")
    app.maybe_write(heir)
    if app.chance(0.5):
        app.alter(heir, f"INHERIT {parent.name}")
        app.maybe_write(heir)


def inherit(app):
    def fits(table, parent):
        wanted = {(column.name, column.type, column.generated) for column in parent.columns}
        has = {(column.name, column.type, column.generated) for column in table.columns}
        from_secret = {column.name for column in table.columns if column.from_secret or column.name == PUBLISHED}
        same_secrets = table.secrets == parent.secrets and from_secret <= {column.name for column in parent.columns}
        return table.family == parent.family and not parent.partitioned and wanted <= has and same_secrets

    orphans = [table for table in app.schema.tables if table.suffix.startswith("c") and not table.parent_oid]
    table, parent = app.pick((t, parent) for t in orphans for parent in app.schema.main_tables if fits(t, parent))
    app.alter(table, f"INHERIT {parent.name}")
    app.history.note_copy(parent, table)
    app.maybe_write(table)


def drop_heir(app):
    heir = app.pick(table for table in app.schema.tables if table.suffix.startswith("c"))
    app.maybe_write(heir)
    app.ddl(f"DROP TABLE {heir.name} CASCADE")


WEIGHTS = {create_heir: 3, disinherit: 2, inherit: 2, drop_heir: 2}
