"""Partitions, by the list of `zone`, and on a second level by the hash of `id`."""

_ZONES = range(5)


def _root(app):
    return app.pick(table for table in app.schema.main_tables if table.partitioned)


def _give_identity(app, root, table):
    """What a careful application does for each new partition."""
    root, table = app.now(root), app.now(table)
    if root.identity == "f":
        app.alter(table, "REPLICA IDENTITY FULL")
    elif not (root.primary_key or table.partitioned or table.primary_key):
        app.alter(table, f"ADD PRIMARY KEY ({root.id}, zone)")


def _free_zone(app, root):
    zone = app.pick(zone for zone in _ZONES if zone not in app.now(root).zones)
    if (name := root.relative(f"p{zone}")) in app.schema.by_name:
        app.ddl(f"DROP TABLE {name}")
    return zone, name


def make_partition(app, root):
    zone, name = _free_zone(app, root)
    nested = app.chance(0.25)
    below = f" PARTITION BY HASH ({app.now(root).id})" if nested else ""
    partition = app.create(name, f"PARTITION OF {root.name} FOR VALUES IN ({zone}){below}", like=root)
    _give_identity(app, root, partition)
    for half in range(2 if nested else 0):
        bound = f"FOR VALUES WITH (MODULUS 2, REMAINDER {half})"
        _give_identity(app, root, app.create(f"{name}h{half}", f"PARTITION OF {name} {bound}", like=root))
    app.insert(root, zone=zone)
    return app.now(partition)


def _remove(app, root, partition):
    how = app.pick(["TRUNCATE", "DROP TABLE", "DETACH"])
    app.history.touched.add(root.family)
    if how == "DETACH":
        app.alter(root, f"DETACH PARTITION {partition.name}")
        app.history.note_copy(app.now(root), app.now(partition))
    else:
        app.ddl(f"{how} {partition.name}")


def create_partition(app):
    root = _root(app)
    make_partition(app, root)
    app.maybe_write(root)


def passing_partition(app):
    root = _root(app)
    partition = make_partition(app, root)
    app.maybe_write(root)
    _remove(app, root, partition)


def remove_partition(app):
    root = _root(app)
    app.maybe_write(root)
    _remove(app, root, app.pick(root.children))
    app.maybe_write(root)


def truncate_leaf(app):
    root = _root(app)
    app.dml(root, f"TRUNCATE {app.pick(root.leaves).name}")
    app.maybe_write(root)


def detach_and_attach(app):
    root = _root(app)
    partition = app.pick(root.descendants)
    parent = app.schema.by_oid[partition.parent_oid]
    app.alter(parent, f"DETACH PARTITION {partition.name}")
    app.history.note_copy(root, partition)
    app.dml(partition, f"DELETE FROM {partition.name} WHERE {root.id} % 2 = 0")
    if parent is root and not partition.partitioned:
        app.insert(partition)
    app.alter(parent, f"ATTACH PARTITION {partition.name} {partition.bound}")
    app.maybe_write(root)


def attach_table(app):
    """Its columns have other numbers than the root's."""
    root = _root(app)
    zone, name = _free_zone(app, root)
    with app.transaction():
        table = app.create(name, f"(filler int, LIKE {root.name} INCLUDING ALL)", like=root)
        app.alter(table, "DROP filler")
        _give_identity(app, root, table)
    table = app.pick(each for each in app.schema.tables if each.name == name)
    app.insert(table)
    app.alter(root, f"ATTACH PARTITION {name} FOR VALUES IN ({zone})")
    app.maybe_write(root)


def unlog_partition(app):
    root = _root(app)
    leaf = app.pick(root.leaves)
    app.alter(leaf, "SET UNLOGGED")
    app.write(root)
    app.alter(leaf, "SET LOGGED")


WEIGHTS = {
    create_partition: 4,
    passing_partition: 3,
    remove_partition: 3,
    truncate_leaf: 1,
    detach_and_attach: 2,
    attach_table: 2,
    unlog_partition: 1,
}
