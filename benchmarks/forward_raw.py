"""A yardstick: pgoutput's row messages go to Kafka undecoded, in transactions, until it is killed.

A delete is sent twice, in place of its tombstone, so that the counts of records match.
"""

import sys
import time

import psycopg
from confluent_kafka import Producer

COMMIT_INTERVAL_S = 0.1


def forward(dsn: str, brokers: str, name: str, topic: str) -> None:
    producer = Producer(
        {"bootstrap.servers": brokers, "transactional.id": name, "compression.type": "lz4", "linger.ms": 20}
    )
    producer.init_transactions()
    connection = psycopg.connect(dsn, replication="database", autocommit=True, options="-c wal_sender_timeout=0")
    stream = connection.pgconn
    stream.exec_(f"START_REPLICATION SLOT {name} LOGICAL 0/0 (proto_version '1', publication_names '{name}')".encode())
    while True:
        producer.begin_transaction()
        deadline = time.monotonic() + COMMIT_INTERVAL_S
        while time.monotonic() < deadline:
            stream.consume_input()
            size, data = stream.get_copy_data(1)
            if size <= 0:
                time.sleep(0.002)
            while size > 0:
                if size > 25 and (tag := data[25]) in b"IUD":
                    producer.produce(topic, bytes(data))
                    if tag in b"D":
                        producer.produce(topic, bytes(data))
                size, data = stream.get_copy_data(1)
        producer.commit_transaction()


if __name__ == "__main__":
    forward(*sys.argv[1:])
