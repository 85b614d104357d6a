"""The moves of a game. Each is a migration with writes between its steps, and many undo themselves."""

from tests.migrations.moves import columns, inheritance, keys, partitions, publication, tables, types

MOVES = {
    move.__name__: (move, weight)
    for module in (columns, inheritance, keys, partitions, publication, tables, types)
    for move, weight in module.WEIGHTS.items()
}
