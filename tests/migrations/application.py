"""Plays the application: runs its statements, and sorts out why one failed."""

from contextlib import contextmanager, nullcontext, suppress
from itertools import count

import psycopg
from psycopg.pq import TransactionStatus

from tests.migrations.history import History
from tests.migrations.refusals import is_excused, is_invalid
from tests.migrations.schema import MARKER, SETUP, Schema


class Failure(AssertionError):
    """The product is at fault."""


class Refused(Exception):
    """A statement failed for a reason that is no fault of the product, which ends its move."""


class Application:
    def __init__(self, rig, trace, counts):
        self.version = rig.version
        self.publication = rig.name
        self.history = History()
        self.random = None  # each round brings its own
        self.before_statement = None  # is told whether a transaction is open
        self._connection = rig.connect()
        self._trace = trace
        self._counts = counts
        self._numbers = count(1)
        self._connection.execute("SET lock_timeout = '10s'")
        self._connection.execute(SETUP)
        self.refresh()

    def refresh(self):
        self.schema = Schema(self._connection)
        self.history.note(self.schema)

    def now(self, table):
        return self.schema.by_oid[table.oid]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        """Ends the move if there is nothing to choose from."""
        if not (choices := list(choices)):
            raise Refused
        return self.random.choice(choices)

    def number(self):
        return next(self._numbers)

    # Statements

    def ddl(self, statement):
        self._execute(statement)
        self.refresh()

    def alter(self, table, action):
        self.history.touched.add(table.family)
        self.ddl(f"ALTER TABLE {self.now(table).name} {action}")

    def create(self, name, definition, *, like=None):
        self.ddl(f"CREATE TABLE {name} {definition}")
        table = self.schema.by_name[name]
        self.history.touched.add(table.family)
        if like:
            self.history.note_copy(self.now(like), table)
        return table

    def dml(self, table, statement):
        self.history.touched.add(table.family)
        with suppress(Refused):
            self._execute(statement, savepoint=self._in_transaction)

    @contextmanager
    def transaction(self, *, commit=True):
        if self._in_transaction:
            yield
            return
        self._execute("BEGIN")
        try:
            yield
        except Refused:
            commit = False
        self._execute("COMMIT" if commit else "ROLLBACK")
        self.refresh()

    def unless_refused(self):
        """Lets a move go on after a refusal, unless that has aborted its transaction."""
        return nullcontext() if self._in_transaction else suppress(Refused)

    @property
    def _in_transaction(self):
        return self._connection.info.transaction_status != TransactionStatus.IDLE

    def _execute(self, statement, *, savepoint=False):
        if self.before_statement:
            self.before_statement(in_transaction=self._in_transaction)
        self._trace(f"{statement};")
        self._counts["statements"] += 1
        try:
            self._connection.execute(f"SAVEPOINT s; {statement}; RELEASE s" if savepoint else statement, prepare=False)
        except psycopg.Error as error:
            reason = f"{error.sqlstate} {error.diag.message_primary}"
            if is_excused(error, self.schema):
                self._counts["excused refusals"] += 1
            elif is_invalid(error):
                self._counts["invalid statements"] += 1
            else:
                raise Failure(f"The application's statement failed: {error.sqlstate} {error}") from None
            self._trace(f"-- refused: {reason}")
            if savepoint:
                self._connection.execute("ROLLBACK TO s; RELEASE s")
            raise Refused from None

    # Rows

    def value(self, column):
        number = self.number()
        if self.chance(0.1):
            return "NULL"
        if column.secret or column.type in ("text", "character varying"):
            text = f"'{MARKER}-{number}'" if column.secret else f"'text {number}'"
            return f"{text} || large({number})" if self.chance(0.2) else text
        return self.literal(column.type)

    def literal(self, type_):
        number = self.number()
        labels = self.schema.labels
        label = self.pick(labels)
        pair = ",".join([label, *[str(number)] * (len(self.schema.attributes) - 1)])
        if type_.endswith("[]"):
            return f"'{{{label},{labels[0]}}}'"
        if "range" in type_:
            return f"'[{labels[0]},{label}]'"
        if "mood" in type_:
            return f"'{label}'"
        if "pair" in type_:
            return f"'({pair})'"
        if type_.startswith(("date", "timestamp")):
            return f"'{2000 + number % 90}-01-{1 + number % 28:02}'"
        return f"'{number}.25'" if type_.startswith("numeric") else f"'{number}'"

    def insert(self, table, *, zone=None):
        table = self.now(table)
        if not table.zones:
            return

        def row():
            key = [self.number(), self.pick(table.zones) if zone is None else zone]
            return f"({', '.join(map(str, [*key, *map(self.value, table.payload)]))})"

        names = ", ".join(column.name for column in table.columns if not column.generated)
        rows = [row() for _ in range(self.random.randint(1, 3))]
        if table.identity == "f" and not any(leaf.primary_key for leaf in table.leaves) and self.chance(0.3):
            rows.append(rows[0])
        self.dml(table, f"INSERT INTO {table.name} ({names}) VALUES {', '.join(rows)}")

    def write(self, table):
        """An insert, an update, a delete, or some of them."""
        table = self.now(table)
        target = self.pick([table.name, table.own_rows])

        def some_rows():
            return f"WHERE {table.id} % 3 = {self.random.randrange(3)}"

        if self.chance(0.7):
            self.insert(table)
        if table.payload and self.chance(0.5):
            column = self.pick(table.payload)
            self.dml(table, f"UPDATE {target} SET {column.name} = {self.value(column)} {some_rows()}")
        if self.chance(0.1):
            self.dml(table, f"UPDATE {target} SET {table.id} = {table.id} + 100000 {some_rows()}")
        if table.zones and self.chance(0.1):
            self.dml(table, f"UPDATE {table.own_rows} SET zone = {self.pick(table.zones)} {some_rows()}")
        if self.chance(0.3):
            self.dml(table, f"DELETE FROM {target} {some_rows()}")

    def maybe_write(self, table):
        if self.chance(0.75):
            self.write(table)
