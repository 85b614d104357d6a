"""What the catalog forgets: the names that tables and columns have had."""

from collections import defaultdict

from tests.migrations.schema import PATTERN_FAMILIES


class History:
    def __init__(self):
        self.column_names = defaultdict(set)  # by (oid, attnum), with those of what it was copied or computed from
        self.table_names = {}  # the oid that last had each name
        self.hidden_names = defaultdict(set)  # by family: those that the config has hidden at some time
        self.configured = set()  # the names of the tables that have had an entry
        self.filtered = set()  # the families whose entries have a `where`
        self.forget_recent()

    def forget_recent(self):
        """The connector has seen the schema as it is now. These record what happens from here on."""
        self.holders = defaultdict(set)  # oids by table name
        self.uses = defaultdict(set)  # by (family, column name): the kinds of secret under it, and None for others
        self.swapped = set()  # families
        self.touched = set()  # families
        self.dropped_as_judged = set()  # oids

    def note(self, schema):
        for table in schema.tables:
            self.table_names[table.name] = table.oid
            self.holders[table.name].add(table.oid)
            for column in table.columns:
                names = self.column_names[table.oid, column.number]
                names.add(column.name)
                for source in filter(column.reads, table.columns):
                    names |= self.column_names[table.oid, source.number]
                if not table.suffix.startswith(("old", "bak")):
                    self.uses[table.family, column.name].add(column.secret)

    def note_copy(self, source, copy):
        numbers = {column.name: column.number for column in source.columns}
        for column in copy.columns:
            if column.name in numbers:
                self.column_names[copy.oid, column.number] |= self.column_names[source.oid, numbers[column.name]]

    def note_swap(self, incoming):
        """A column of the new table that has a secret's last known name is rightly taken for it."""
        self.swapped.add(incoming.family)
        for column in incoming.columns:
            if self.uses[incoming.family, column.name] - {None, column.secret}:
                self.column_names[incoming.oid, column.number] |= self.hidden_names[incoming.family]

    def is_disguise(self, family, name, secret):
        """Whether a secret under this name would pass for another column.

        Across a swap only names connect two tables' columns, so no connector could see through that.
        """
        return bool(secret and self.uses[family, name] - {secret})

    def may_be_hidden(self, table, column):
        names = self.column_names[table.oid, column.number]
        if column.secret == "masked":
            names = names - {"email"}
        families = PATTERN_FAMILIES if table.family in PATTERN_FAMILIES else [table.family]  # they exchange names
        return any(names & self.hidden_names[family] for family in families)
