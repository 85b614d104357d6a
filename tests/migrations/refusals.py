"""The only errors that a statement of the application may get. Any other, such as a deadlock, is the product's."""

# What PostgreSQL refuses under any publication of the table, whoever made it: the SQLSTATE, and part of the text.
_EXCUSED = (
    ("55000", "does not have a replica identity"),
    ("55000", "to unlogged because it is part of a publication"),
    ("42P10", "Column used in the publication WHERE expression is not part of the replica identity"),
    ("0A000", "cannot alter type of a column used by a publication WHERE clause"),
)
# No publication can send a virtual column. For a stored one, this refusal would be due to the publication's options.
_EXCUSED_WITH_VIRTUAL_COLUMN = ("42P10", "Replica identity must not contain unpublished generated columns")

# The statement does not fit the present schema or rows, with or without a connector.
_INVALID = {
    "0A000": "a generated column or another type depends on it",
    "23505": "a duplicate key",
    "23514": "no partition for the row",
    "42701": "an heir has a column of that name",
    "42704": "the table is not in the publication",
    "42710": "the table is in the publication already",
    "42804": "the columns of two tables differ",
    "42P16": "the column is in a partition key",
}


def is_excused(error, schema):
    excused = list(_EXCUSED)
    if any(table.has_virtual_column for table in schema.tables):
        excused.append(_EXCUSED_WITH_VIRTUAL_COLUMN)
    return any(error.sqlstate == code and words in str(error) for code, words in excused)


def is_invalid(error):
    return error.sqlstate in _INVALID
