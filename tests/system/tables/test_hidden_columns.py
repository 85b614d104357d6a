"""Where it is not certain that a value may be published, it is not."""

import json

import pytest

from tests.support.scenarios import Scenario, applicable, play, set_up

PEOPLE = "CREATE TABLE @ (id int PRIMARY KEY, a text, b text, ssn text); INSERT INTO @ VALUES (1, 'a', 'b', 'SECRET');"
INSERT = "INSERT INTO @ VALUES (2, 'a', 'b', 'SECRET')"
SWAP = """
    CREATE TABLE @_new (LIKE @ INCLUDING ALL); INSERT INTO @_new TABLE @;
    ALTER TABLE @ RENAME TO @_old; ALTER TABLE @_new RENAME TO @
"""
TRADE = "ALTER TABLE @ RENAME b TO x; ALTER TABLE @ RENAME ssn TO b; ALTER TABLE @ RENAME x TO ssn"
DERIVE = "ALTER TABLE @ ADD g text GENERATED ALWAYS AS (ssn || '!') STORED"

# After these, the topic has each row's `a`.
MENDED = {
    "names_reused": Scenario(
        "CREATE TABLE @ (id int PRIMARY KEY, x text, b text, ssn text, a text)",
        [
            "ALTER TABLE @ DROP b; ALTER TABLE @ RENAME ssn TO old",
            "INSERT INTO @ VALUES (2, 'x', 'SECRET', 'a')",
            "ALTER TABLE @ RENAME old TO older; ALTER TABLE @ RENAME x TO old",
        ],
    ),
    "same_names_on_other_columns": Scenario(
        PEOPLE,
        [
            "ALTER TABLE @ DROP b; ALTER TABLE @ RENAME ssn TO b; ALTER TABLE @ ADD ssn text",
            "INSERT INTO @ VALUES (2, 'a', 'SECRET')",
        ],
    ),
    "traded_behind_a_gap": Scenario(
        "CREATE TABLE @ (id int PRIMARY KEY, gone int, a text, b text, ssn text); ALTER TABLE @ DROP gone",
        [TRADE, INSERT, TRADE],
    ),
    "derived_and_dropped": Scenario(PEOPLE, [DERIVE, INSERT, "ALTER TABLE @ DROP g"]),
    "expression_dropped": Scenario(PEOPLE + DERIVE, ["ALTER TABLE @ ALTER g DROP EXPRESSION", "UPDATE @ SET a = a"]),
    "expression_changed": Scenario(PEOPLE + DERIVE, [INSERT, "ALTER TABLE @ ALTER g SET EXPRESSION AS (a)"], since=17),
    "derived_in_one_partition": Scenario(
        """CREATE TABLE @ (id int PRIMARY KEY, a text, b text, ssn text, g text GENERATED ALWAYS AS (a) STORED)
           PARTITION BY LIST (id)""",
        ["CREATE TABLE @_1 PARTITION OF @ (g GENERATED ALWAYS AS (ssn) STORED) DEFAULT", INSERT],
        since=16,
    ),
    "made_again_and_renamed": Scenario(
        PEOPLE, ["ALTER TABLE @ DROP ssn, ADD ssn text", INSERT, "ALTER TABLE @ RENAME ssn TO tax_id"]
    ),
    "added_and_renamed": Scenario(
        "CREATE TABLE @ (id int PRIMARY KEY, a text, b text)",
        ["ALTER TABLE @ ADD ssn text", INSERT, "ALTER TABLE @ RENAME ssn TO tax_id"],
    ),
    "swapped": Scenario(PEOPLE, [INSERT, SWAP]),
}
UNCERTAIN = {
    "renamed_and_swapped": Scenario(PEOPLE, ["ALTER TABLE @ RENAME ssn TO tax_id", INSERT, SWAP]),
    "renamed_swapped_and_dropped": Scenario(
        PEOPLE, ["ALTER TABLE @ RENAME ssn TO tax_id", INSERT, SWAP, "DROP TABLE @_old"]
    ),
    "traded_and_swapped": Scenario(PEOPLE, [TRADE, INSERT, SWAP]),
    "renamed_and_dropped": Scenario(PEOPLE, ["ALTER TABLE @ RENAME ssn TO tax_id", INSERT, "DROP TABLE @"]),
    "copied_with_its_derived": Scenario(
        PEOPLE + DERIVE,
        [
            "CREATE TABLE @_new AS TABLE @; ALTER TABLE @_new ADD PRIMARY KEY (id);"
            "DROP TABLE @; ALTER TABLE @_new RENAME TO @"
        ],
    ),
}


def topics_with_secrets(rig):
    def leaks(topic):
        return any(b"secret" in (message.value() or b"").lower() for message in rig.judge.messages(topic))

    return [topic for topic in rig.our_topics() if leaks(topic)]


def hide_ssn(rig, tables, how):
    entry = {"exclude": ["ssn"]} if how == "excluded" else {"columns": {"ssn": {"mask": "hash"}}}
    rig.configure(tables=[*({"table": table, **entry} for table in tables), "public.*"], mask_secret="pepper")


@pytest.mark.parametrize(("how", "connector_is"), [("excluded", "running"), ("masked", "down")])
def test_no_migration_lets_a_hidden_value_out(rig, how, connector_is):
    mended = applicable(rig, MENDED)
    set_up(rig, mended | UNCERTAIN)
    hide_ssn(rig, mended | UNCERTAIN, how)
    connector = rig.start()
    if connector_is == "down":
        rig.stop(connector)
    play(rig, mended | UNCERTAIN)
    if connector_is == "running":
        rig.stop(connector)
    rig.run()
    assert topics_with_secrets(rig) == []
    for table in mended:
        assert [row["a"] for row in rig.replay(table)] == ["a"] * len(rig.rows(table)), table


@pytest.mark.any_postgres
def test_a_column_that_may_be_the_hidden_one_is_named_until_the_config_settles_it(rig):
    scenario = {"t": UNCERTAIN["renamed_swapped_and_dropped"]}
    set_up(rig, scenario)
    hide_ssn(rig, ["t"], "excluded")
    rig.run()
    play(rig, scenario)
    rig.run()
    assert any('holds the hidden "ssn", so "tax_id" is left out' in warning for warning in rig.status()["warnings"])
    rig.configure(tables=[{"table": "t", "exclude": ["tax_id"]}])
    rig.run()
    assert (rig.replay("t"), rig.status()["warnings"]) == ([{"id": n, "a": "a", "b": "b"} for n in (1, 2)], [])
    assert topics_with_secrets(rig) == []


def test_a_column_that_only_a_partition_computes_from_a_hidden_one_is_left_out(rig):
    in_root = "" if rig.version < 16 else "GENERATED ALWAYS AS ('') STORED"
    rig.sql(f"""
        CREATE TABLE t (id int PRIMARY KEY, ssn text, up text {in_root}) PARTITION BY LIST (id);
        CREATE TABLE t1 (id int PRIMARY KEY, ssn text, up text GENERATED ALWAYS AS (upper(ssn)) STORED);
        INSERT INTO t1 VALUES (1, 'secret'); ALTER TABLE t ATTACH PARTITION t1 DEFAULT
    """)
    hide_ssn(rig, ["t"], "excluded")
    rig.run()
    assert rig.replay("t") == [{"id": 1}]


@pytest.mark.postgres_since(18)
def test_a_column_computed_from_a_hidden_one_is_published_only_on_request(rig):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, ssn text, email text,
            search tsvector GENERATED ALWAYS AS (to_tsvector('simple', ssn)) STORED,
            lowered text GENERATED ALWAYS AS (lower(email)) STORED,
            letters int GENERATED ALWAYS AS (length(email)) STORED, twice int GENERATED ALWAYS AS (2 * id) STORED);
        INSERT INTO t VALUES (1, 'SECRET', 'SECRET')
    """)
    columns = {"email": {"mask": "hash"}, "letters": {"publish": True}}
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"], "columns": columns}], mask_secret="pepper")
    rig.run()
    rig.sql("INSERT INTO t VALUES (2, 'SECRET', 'SECRET')")
    rig.run()
    assert [(set(row), row["letters"]) for row in rig.replay("t")] == [({"id", "email", "letters", "twice"}, 6)] * 2
    assert topics_with_secrets(rig) == []
    status = rig.status()
    assert (status["table_problem_counts"], status["warnings"]) == ({"withheld": 2}, [])
    assert any('"lowered"' in note for note in json.loads(rig.command("check", "--json"))["notes"])


def test_hidden_values_stay_hidden_under_another_captured_tables_name(rig):
    for table in ("t", "named", "matched"):
        rig.sql(PEOPLE.replace("@", table).replace("SECRET", "SECRET" if table == "t" else "x"))
    rig.sql("ALTER TABLE matched RENAME ssn TO code")
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"]}, "named", "public.*"])
    rig.run()
    rig.sql("DROP TABLE matched; CREATE TABLE matched (LIKE t INCLUDING ALL); INSERT INTO matched TABLE t")
    rig.sql("ALTER TABLE t RENAME TO x; ALTER TABLE named RENAME TO t; ALTER TABLE x RENAME TO named")
    rig.sql(INSERT.replace("@", "named"))
    rig.run()
    rig.sql("ALTER TABLE matched RENAME ssn TO code")
    assert "public.matched looks like a copy" in rig.run()
    assert (topics_with_secrets(rig), len(rig.replay("named"))) == ([], 2)
