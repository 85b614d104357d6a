"""Columns come, go, and change their names and types. Few names are in use, so each is soon used again."""

from tests.migrations.application import Refused
from tests.migrations.schema import PUBLISHED

TYPES = (
    *("integer", "bigint", "text", "text", "numeric(12,2)", "date"),
    *("mood", "outer_mood", "inner_mood[]", "pair", "boxed_pair", "mood_range"),
)
PLAIN_NAMES = ("a", "b", "c", "d", "e", "f")
# Tables with secrets have names of their own, or any new table might look like a copy of one.
NAMES_BESIDE_SECRETS = ("note", "memo", "tag", "prior", "spare", "kept", "ssn", "email")
SECRET_FAMILIES = ("people", "cards")
_WIDER = {
    "integer": "bigint",
    "text": "varchar",
    "character varying": "text",
    "numeric(12,2)": "numeric(13,3)",
    "date": "timestamp",
    "mood": "outer_mood",
}


def _table(app):
    tables = app.schema.main_tables
    return app.pick([*tables, *(table for table in tables if table.secrets)])


def _free_name(app, table):
    names = NAMES_BESIDE_SECRETS if table.family in SECRET_FAMILIES else PLAIN_NAMES
    taken = {column.name for each in (app.now(table), *app.now(table).descendants) for column in each.columns}
    return app.pick(name for name in names if name not in taken)


def _add(app, table, name, type_):
    default = f" DEFAULT {app.literal(type_)}" if app.chance(0.5) else ""
    if type_ == "integer" and app.chance(0.2):
        default = " DEFAULT (random() * 1000)::int"  # a volatile one rewrites the table
    app.alter(table, f"ADD {name} {type_}{default}")
    if default:
        app.alter(table, f"ALTER {name} DROP DEFAULT")  # or it would stand in the way of a change of type


def _rename(app, table, old, new):
    secret = app.now(table).secrets.get(old)
    if table.family in app.history.swapped and app.history.is_disguise(table.family, new, secret):
        raise Refused
    app.alter(table, f"RENAME {old} TO {new}")


def add_column(app):
    table = _table(app)
    _add(app, table, _free_name(app, table), app.pick(TYPES))
    app.maybe_write(table)


def drop_column(app):
    table = _table(app)
    secrets_too = not table.children and app.chance(0.15)
    column = app.pick(column for column in table.columns[2:] if secrets_too or not column.secret)
    app.maybe_write(table)
    app.alter(table, f"DROP {column.name} CASCADE")
    app.maybe_write(table)
    if not column.generated and app.chance(0.5):
        _add(app, table, column.name, column.type if app.chance(0.8) else app.pick(TYPES))
        app.maybe_write(table)


def rename_column(app):
    table = _table(app)
    first = name = app.pick([*(column.name for column in table.payload), *table.secrets])
    for _ in range(app.random.randint(1, 2)):
        new = _free_name(app, table)
        _rename(app, table, name, new)
        name = new
        app.maybe_write(table)
    if name != first and app.chance(0.5):
        _rename(app, table, name, first)
        app.maybe_write(table)


def swap_column_names(app):
    table = _table(app)
    one = app.pick([*(column.name for column in table.payload), *table.secrets])
    other = app.pick(column.name for column in table.payload if column.name != one)
    for _ in range(app.random.randint(1, 2)):
        spare = _free_name(app, table)
        for old, new in ((one, spare), (other, one), (spare, other)):
            _rename(app, table, old, new)
            if app.chance(0.4):
                app.write(table)


def shift_hidden_column(app):
    """A secret moves to a neighbour's place, and then leaves its name to another."""
    table = app.pick(table for table in app.schema.main_tables if table.secrets)
    secret = app.pick(table.secrets)
    others = [column.name for column in table.payload if not column.secret]
    dropped = app.pick(others)
    app.alter(table, f"DROP {dropped} CASCADE")
    passing = _free_name(app, table)
    _rename(app, table, secret, passing)
    app.insert(table)
    _rename(app, table, passing, _free_name(app, table))
    if len(others) > 1:
        _rename(app, table, app.pick(name for name in others if name != dropped), passing)
    _add(app, table, _free_name(app, table), "text")
    app.maybe_write(table)


def change_type(app):
    table = _table(app)
    column = app.pick(column for column in table.payload if not any(other.reads(column) for other in table.columns))
    alter = f"ALTER {column.name} TYPE"
    app.maybe_write(table)
    if column.secret or (column.type in _WIDER and app.chance(0.6)):
        app.alter(table, f"{alter} {_WIDER[column.type]}")
    else:
        type_ = app.pick(TYPES)
        app.alter(table, f"{alter} {type_} USING {column.name if type_ == 'text' else app.literal(type_)}::{type_}")
    app.maybe_write(table)
    if not column.secret and app.chance(0.3):
        app.alter(table, f"{alter} {column.type} USING {app.literal(column.type)}::{column.type}")


def rewrite_column(app):
    table = _table(app)
    column = app.pick(column for column in table.payload if not any(other.reads(column) for other in table.columns))
    using = f"{column.name} || '+'" if column.secret else f"{app.literal(column.type)}::{column.type}"
    app.alter(table, f"ALTER {column.name} TYPE {column.type} USING {using}")
    app.maybe_write(table)


def _add_generated(app, table, prefix, source, kind):
    taken = {column.name for column in table.columns}
    name = app.pick(name for name in (f"{prefix}1", f"{prefix}2") if name not in taken)
    expression = app.pick([f"lower({source})", f"left({source}, 20) || '!'"])
    app.alter(table, f"ADD {name} text GENERATED ALWAYS AS ({expression}) {kind}")
    app.maybe_write(table)


def generate_from_hidden(app):
    table = app.pick(table for table in app.schema.main_tables if table.secrets)
    _add_generated(app, table, "derived", app.pick(table.secrets), "STORED")


def generate_and_publish(app):
    table = app.pick(table for table in app.schema.main_tables if table.secrets)
    app.alter(table, f"ADD {PUBLISHED} text GENERATED ALWAYS AS (md5({app.pick(table.secrets)})) STORED")
    app.maybe_write(table)


def generate_from_plain(app):
    table = _table(app)
    source = app.pick(column for column in table.payload if column.type == "text" and not column.secret)
    virtual = app.chance(0.15) and app.version >= 18 and table.identity != "f"
    _add_generated(app, table, "computed", source.name, "VIRTUAL" if virtual else "STORED")


def change_expression(app):
    table, column = app.pick(
        (table, column)
        for table in app.schema.main_tables
        for column in table.columns
        if column.generated == "s" and column.name.startswith("computed") and not table.children
    )
    action = app.pick(["DROP EXPRESSION", f"SET EXPRESSION AS (zone::text || '/{app.number()}')"])
    app.alter(table, f"ALTER {column.name} {action if app.version >= 17 else 'DROP EXPRESSION'}")
    app.maybe_write(table)


WEIGHTS = {
    add_column: 6,
    drop_column: 5,
    rename_column: 6,
    swap_column_names: 3,
    shift_hidden_column: 2,
    change_type: 3,
    rewrite_column: 2,
    generate_from_hidden: 2,
    generate_and_publish: 1,
    generate_from_plain: 2,
    change_expression: 1,
}
