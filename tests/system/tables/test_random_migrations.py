"""A short game of random migrations, and proof that its judge can fail. `python -m tests.migrations` plays more."""

from contextlib import closing, contextmanager

import pytest
from confluent_kafka import Producer

from tests.migrations.application import Failure
from tests.migrations.game import Game
from tests.migrations.schema import MARKER


@contextmanager
def game_of(rig, seed, without=()):
    with closing(Game(rig, seed, without)) as game:
        try:
            yield game
        finally:
            print(game.report())


def test_topics_follow_their_tables_through_random_migrations(rig):
    # This seed has rounds of each kind: the connector down, running and interrupted, and left running.
    with game_of(rig, seed=24) as game:
        game.play(rounds=8)
    assert game.counts["statements"] > 50
    assert game.counts["pauses"] > 0
    assert game.judge.comparisons >= 20


def test_the_judge_finds_a_wrong_topic_a_hidden_value_and_a_failed_statement(rig):
    with game_of(rig, seed=1, without=["row_filter"]) as game:
        game.set_up()
        app = game.app

        def findings():
            app.refresh()
            return "\n".join(game.judge.findings(app.schema))

        # The connector is down, so nothing mends what follows.
        assert findings() == ""
        rig.sql("INSERT INTO orders (id, zone) VALUES (-1, 0)")
        assert "public.orders differs" in findings()
        rig.sql("DELETE FROM orders WHERE id = -1")
        assert findings() == ""

        rig.sql("UPDATE people SET note = 'another'")
        assert "public.people differs" in findings()
        rig.sql("TRUNCATE auto.one")
        assert "auto.one differs" in findings()
        rig.sql("CREATE TABLE auto.two (id int PRIMARY KEY, zone int)")
        assert "auto.two does not flow" in findings()
        rig.sql("ALTER TABLE orders REPLICA IDENTITY NOTHING")
        assert "still cannot update public.orders" in findings()

        producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address})
        producer.produce(f"{rig.name}.journal", MARKER)
        assert producer.flush(60) == 0
        assert f"A hidden value is in {rig.name}.journal" in findings()

        app.ddl("SET lock_timeout = '10ms'")
        with rig.connection.transaction():
            rig.sql("LOCK people")
            with pytest.raises(Failure, match="lock timeout"):
                app.ddl("TRUNCATE people")
