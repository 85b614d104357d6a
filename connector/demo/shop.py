"""A small shop's database and traffic. A trigger notes each change in a ledger, in the change's own transaction."""

import random
import threading
from collections import Counter
from decimal import Decimal
from typing import Any

import psycopg

TABLES = ("customers", "orders")
PAUSE_S = 0.002
BREAKING_MIGRATION = "ALTER TABLE customers ALTER postcode TYPE text"

# table, id, op, revision
Change = tuple[str, int, str, int | None]

_SCHEMA = """
    CREATE TYPE order_status AS ENUM ('placed', 'paid', 'shipped');
    CREATE TABLE customers (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, city text, postcode int,
        revision int DEFAULT 1);
    CREATE TABLE orders (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, customer_id bigint REFERENCES customers, items text[],
        total numeric(10,2), status order_status DEFAULT 'placed', revision int DEFAULT 1);
    CREATE TABLE ledger (table_name text, id bigint, op text, revision int);

    CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF TG_OP = 'DELETE' THEN
            INSERT INTO ledger VALUES (TG_TABLE_NAME, OLD.id, 'd', NULL);
            RETURN OLD;
        END IF;
        NEW.revision := coalesce(OLD.revision, 0) + 1;
        INSERT INTO ledger VALUES (TG_TABLE_NAME, NEW.id, CASE TG_OP WHEN 'INSERT' THEN 'c' ELSE 'u' END, NEW.revision);
        RETURN NEW;
    END $$;
    CREATE TRIGGER note BEFORE INSERT OR UPDATE OR DELETE ON customers FOR EACH ROW EXECUTE FUNCTION note_change();
    CREATE TRIGGER note BEFORE INSERT OR UPDATE OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION note_change();
"""
_NAMES = ("Ada", "Björn", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Inés", "Jun")
_CITIES = ("Lagos", "Lima", "Oslo", "Osaka", "Porto", "Pune", "Zürich")
_PRICES = {"tea": Decimal("4.50"), "mug": Decimal("9.90"), "kettle": Decimal("39.00"), "honey": Decimal("7.25")}


class Shop:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._chance = random.Random(1)
        self._closing = threading.Event()
        self._traffic = threading.Thread(target=self._trade, daemon=True)
        connection.execute(_SCHEMA)

    def open(self) -> None:
        self._traffic.start()

    def close(self) -> None:
        self._closing.set()
        self._traffic.join()

    def migrate(self) -> None:
        self._connection.execute(BREAKING_MIGRATION)

    def change_count(self, table: str = "%") -> int:
        return int(
            self._connection.execute("SELECT count(*) FROM ledger WHERE table_name LIKE %s", [table]).fetchall()[0][0]
        )

    def changes(self) -> Counter[Change]:
        return Counter(self._connection.execute("SELECT * FROM ledger").fetchall())

    def rows(self, table: str) -> dict[int, dict[str, Any]]:
        cursor = self._connection.cursor(row_factory=psycopg.rows.dict_row)
        return {row["id"]: row for row in cursor.execute(f"SELECT * FROM {table}")}

    def _trade(self) -> None:
        chance, run = self._chance, self._connection.execute
        customers = orders = 0
        while not self._closing.wait(PAUSE_S):
            roll, recent = chance.random(), orders - chance.randrange(20)
            if roll < 0.12 or not customers:
                run(
                    "INSERT INTO customers (name, city, postcode) VALUES (%s, %s, %s)",
                    [chance.choice(_NAMES), chance.choice(_CITIES), chance.randrange(1000, 10_000)],
                )
                customers += 1
            elif roll < 0.5:
                items = chance.sample(sorted(_PRICES), chance.randint(1, 2))
                order = [chance.randint(1, customers), items, sum(_PRICES[item] for item in items)]
                run("INSERT INTO orders (customer_id, items, total) VALUES (%s, %s, %s)", order)
                orders += 1
            elif roll < 0.9:
                next_status = "CASE status WHEN 'placed' THEN 'paid' ELSE 'shipped' END::order_status"
                run(f"UPDATE orders SET status = {next_status} WHERE id = %s AND status <> 'shipped'", [recent])
            else:
                run("DELETE FROM orders WHERE id = %s AND status = 'placed'", [recent])
