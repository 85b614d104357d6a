"""Someone edits the connector's publication."""

from tests.migrations.application import Refused


def _edit(app, action):
    app.ddl(f"ALTER PUBLICATION {app.publication} {action}")


def _table(app):
    return app.pick(table for table in app.schema.main_tables if table.has_identity)


def unpublish(app):
    table = _table(app)
    _edit(app, f"DROP TABLE ONLY {table.name}")
    app.write(table)
    if app.chance(0.7):
        _edit(app, f"ADD TABLE ONLY {table.name}")
        app.maybe_write(table)


def filter_rows(app):
    table = _table(app)
    if app.version < 15:
        raise Refused
    _edit(app, f"DROP TABLE ONLY {table.name}")
    _edit(app, f"ADD TABLE ONLY {table.name} WHERE ({table.id} % 2 = 0)")
    app.write(table)
    if app.chance(0.5):
        _edit(app, f"DROP TABLE ONLY {table.name}")
        _edit(app, f"ADD TABLE ONLY {table.name}")


def publish_less(app):
    table = _table(app)
    _edit(app, f"SET (publish = '{app.pick(['insert', 'insert, update', 'update, delete'])}')")
    app.write(table)
    if app.chance(0.7):
        _edit(app, "SET (publish = 'insert, update, delete, truncate')")


def unlog_table(app):
    table = app.pick(table for table in app.schema.main_tables if table.has_identity and not table.partitioned)
    if app.chance(0.8):
        with app.unless_refused():
            _edit(app, f"DROP TABLE ONLY {table.name}")
    app.alter(table, "SET UNLOGGED")
    app.write(table)
    app.alter(table, "SET LOGGED")


WEIGHTS = {unpublish: 2, filter_rows: 1, publish_less: 1, unlog_table: 1}
