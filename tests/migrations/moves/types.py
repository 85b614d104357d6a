"""Changes to the types that columns are made of, which alter how stored rows read."""

_LABELS = ("calm", "glad", "sad", "wary", "keen", "cross")
_ATTRIBUTES = ("n", "o", "p", "q")


def _write(app):
    for table in app.schema.main_tables:
        if any("mood" in column.type or "pair" in column.type for column in table.columns) and app.chance(0.4):
            app.write(table)


def _free(app, names, taken):
    return app.pick(name for name in names if name not in taken)


def rename_label(app):
    old = app.pick(app.schema.labels)
    new = _free(app, _LABELS, app.schema.labels)
    app.ddl(f"ALTER TYPE mood RENAME VALUE '{old}' TO '{new}'")
    _write(app)
    if app.chance(0.5):
        app.ddl(f"ALTER TYPE mood RENAME VALUE '{new}' TO '{old}'")


def add_label(app):
    if len(app.schema.labels) < len(_LABELS) - 1:
        place = f"AFTER '{app.pick(app.schema.labels)}'"
        # No writes follow, since a new label cannot be used in the transaction that adds it.
        app.ddl(f"ALTER TYPE mood ADD VALUE '{_free(app, _LABELS, app.schema.labels)}' {place}")


def add_attribute(app):
    name = _free(app, _ATTRIBUTES, app.schema.attributes)
    app.ddl(f"ALTER TYPE pair ADD ATTRIBUTE {name} int")
    _write(app)
    if app.chance(0.4):
        app.ddl(f"ALTER TYPE pair DROP ATTRIBUTE {name}")


def drop_attribute(app):
    name = app.pick(app.schema.attributes[1:])
    _write(app)
    app.ddl(f"ALTER TYPE pair DROP ATTRIBUTE {name}")
    if app.chance(0.4):
        app.ddl(f"ALTER TYPE pair ADD ATTRIBUTE {name} int")
    _write(app)


def rename_attribute(app):
    old = app.pick(app.schema.attributes[1:])
    app.ddl(f"ALTER TYPE pair RENAME ATTRIBUTE {old} TO {_free(app, _ATTRIBUTES, app.schema.attributes)}")
    _write(app)


def alter_type_harmlessly(app):
    """Forms that change no value."""
    change, undo = app.pick(
        [
            ("TYPE mood RENAME TO mood2", "TYPE mood2 RENAME TO mood"),
            ("DOMAIN inner_mood RENAME TO inner_mood2", "DOMAIN inner_mood2 RENAME TO inner_mood"),
            ("DOMAIN outer_mood SET SCHEMA auto", "DOMAIN auto.outer_mood SET SCHEMA public"),
            ("DOMAIN outer_mood ADD CONSTRAINT ok CHECK (true) NOT VALID", "DOMAIN outer_mood DROP CONSTRAINT ok"),
            (f"DOMAIN outer_mood SET DEFAULT '{app.schema.labels[0]}'", "DOMAIN outer_mood DROP DEFAULT"),
        ]
    )
    app.ddl(f"ALTER {change}")
    _write(app)
    app.ddl(f"ALTER {undo}")


WEIGHTS = {
    rename_label: 4,
    add_label: 1,
    add_attribute: 2,
    drop_attribute: 2,
    rename_attribute: 1,
    alter_type_harmlessly: 1,
}
