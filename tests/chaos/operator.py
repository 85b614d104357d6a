"""What an operator does between faults. Nothing here waits for the connector, so the next fault strikes its work."""

import time

from tests.chaos import workload

BACKFILL_EVERY_S = 15
LARGE_ROW_BYTES, LARGE_ROW_STEP_BYTES = 1_100_000, 10_000  # the first is over Kafka's default limit


class Operator:
    def __init__(self, rig, chance):
        self._rig, self._chance = rig, chance
        self._commands = []
        self._end_hold = None
        self._large_row_bytes = LARGE_ROW_BYTES
        self._asked_at = time.monotonic()

    def step(self):
        chance = self._chance
        if self._end_hold and chance.random() < 0.4:
            self._end_hold()
            self._end_hold = None
        elif not self._end_hold and chance.random() < 0.4:
            self._end_hold = chance.choice([self._pause, self._write_large_row])()
        if chance.random() < 0.15:
            records = chance.choice([60, 150, 400])
            self._rig.configure(backfill={"workers": chance.randint(1, 4)}, kafka={"max_transaction_records": records})
        if time.monotonic() - self._asked_at > BACKFILL_EVERY_S:
            self._asked_at = time.monotonic()
            self._request("backfill", chance.choice([*workload.FILLED, "bag", "bag"]))

    def finish(self):
        """A request may have failed in an outage, or have overtaken another."""
        if self._end_hold:
            self._end_hold()
        for command in self._commands:
            command.wait(240)
        self._rig.spawn("*.*", command="resume").wait(240)

    def _pause(self):
        table = self._chance.choice([*workload.KEYED, "bag", "outbox"])
        self._request("pause", table)
        return lambda: self._request("resume", "*.*")

    def _write_large_row(self):
        """It holds its table until the topic's limit is raised."""
        rig, table = self._rig, self._chance.choice([*workload.KEYED, "bag"])
        size_bytes = self._large_row_bytes = self._large_row_bytes + 2 * LARGE_ROW_STEP_BYTES
        rig.sql(
            f"INSERT INTO {table} (id, large) VALUES (-1, repeat('x', {size_bytes})); DELETE FROM {table} WHERE id = -1"
        )
        topic = f"{rig.name}.orders" if table in workload.TENANTS else rig.topic(table)
        return lambda: rig.set_topic_config(topic, "max.message.bytes", size_bytes + LARGE_ROW_STEP_BYTES)

    def _request(self, command, table):
        self._commands.append(self._rig.spawn(table, command=command))
